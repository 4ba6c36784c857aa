import dataclasses
import pickle
from pathlib import Path

import pytest
from jax.sharding import PartitionSpec as P

import meshwright as mw


@pytest.fixture
def plan():
    loaded = mw.Plan.load(Path(__file__).parent / "fixtures" / "plan-format-1.json")
    return loaded.with_report(pinned=frozenset({"data"}), device_ids=tuple(range(8)))


def test_a_changed_setting_is_pinned_and_drops_what_was_found_for_the_old_one(plan, tmp_path):
    changed = dataclasses.replace(plan, microbatches=4)
    assert (changed.estimate, changed.alternatives, changed.report.variables) == (None, (), ())
    assert " ".join(changed.notes).startswith("'microbatches' changed after planning")
    assert changed.report.pinned == {"data", "microbatches"}
    assert changed.report.device_ids == plan.report.device_ids
    changed.save(tmp_path / "plan.json")
    loaded = mw.Plan.load(tmp_path / "plan.json")
    assert (loaded.microbatches, loaded.report.fingerprint) == (4, "4f7ac1cc6bb2e6ee")


def test_a_copy_with_the_same_settings_keeps_its_report(plan):
    same = dataclasses.replace(plan, cuts=list(plan.cuts), layouts=dict(plan.layouts))
    for copy in (same, pickle.loads(pickle.dumps(plan))):
        assert (copy, hash(copy), str(copy)) == (plan, hash(plan), str(plan))


def test_layouts_are_checked_once_and_tell_plans_apart(plan):
    assert mw.Plan(layouts=plan.layouts).layouts is plan.layouts
    assert len({mw.Plan(layouts={"w": P(axis)}) for axis in ("data", "tensor", "data")}) == 2
