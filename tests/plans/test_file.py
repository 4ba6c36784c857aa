import dataclasses
import json
import os
from pathlib import Path

import jax
import pytest
import toys
from jax.sharding import PartitionSpec as P

import meshwright as mw

FORMAT_1 = Path(__file__).parent / "fixtures" / "plan-format-1.json"
FORMAT_2 = FORMAT_1.with_name("plan-format-2.json")


@pytest.fixture
def edited(tmp_path):
    def load(change):
        data = json.loads(FORMAT_1.read_text())
        change(data)
        (tmp_path / "plan.json").write_text(json.dumps(data))
        return mw.Plan.load(tmp_path / "plan.json")

    return load


def test_a_plan_comes_back_with_all_that_it_prints(tmp_path):
    layouts = toys.TENSOR_LAYOUTS | {"embed/embedding": P(("data", "tensor"), None)}
    schedule = mw.schedules.Schedule(mw.schedules.build("zero-bubble", 2, 2).actions, name="é")
    cluster = mw.Cluster("h100", 8)
    plan = mw.plan(
        toys.language_task(), cluster, data=2, tensor=2, schedule=schedule, layouts=layouts
    )
    plan.save(tmp_path / "new" / "plan.json")
    loaded = mw.Plan.load(tmp_path / "new" / "plan.json")
    assert (loaded, str(loaded), loaded.estimate) == (plan, str(plan), plan.estimate)
    assert loaded.alternatives == plan.alternatives != ()
    assert loaded.notes == plan.notes != ()


def test_a_file_of_format_1_opens_and_trains():
    plan, task = mw.Plan.load(FORMAT_1), toys.language_task()
    assert (plan.data, plan.tensor, plan.stages, plan.cuts) == (2, 2, 2, ("blocks/1",))
    assert plan.layouts["blocks/0/up/kernel"] == P(None, "tensor")
    assert plan.estimate.memory[1]["weights"] > 0 < plan.alternatives[0].estimate.step_seconds
    trainer, batch = mw.Trainer(task, plan), toys.tokens(8)
    expected, _ = jax.jit(lambda: toys.masked_mean(toys.Language(), batch))()
    first, second = (float(trainer.step(batch).loss) for _ in range(2))
    assert second < first == pytest.approx(float(expected), rel=1e-5)
    with pytest.raises(mw.Error, match="another model"):
        mw.Trainer(toys.language_task(layers=3), plan)


ADDED = {"fuse": True, "context": 1, "shard_group": None, "expert": 1, "remat_layers": None}


def contains(new, old):
    if isinstance(old, dict):
        return all(contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def test_a_file_of_format_1_loses_nothing_and_fuses(tmp_path):
    mw.Plan.load(FORMAT_1).save(tmp_path / "plan.json")
    old, new = (json.loads(path.read_text()) for path in (FORMAT_1, tmp_path / "plan.json"))
    others = [other | ADDED for other in old["alternatives"]]
    assert contains(new, old | {"format_version": 2, **ADDED, "alternatives": others})


def test_a_file_of_format_2_loses_nothing(tmp_path):
    plan = mw.Plan.load(FORMAT_2)
    plan.save(tmp_path / "plan.json")
    assert contains(*(json.loads(path.read_text()) for path in (tmp_path / "plan.json", FORMAT_2)))
    assert (plan.fuse, plan.remat_layers, plan.estimate.links["tensor"]) == (
        False,
        1,
        "within a host",
    )


def test_a_whole_number_may_have_a_point(edited):
    assert edited(lambda d: d.update(data=4.0)).data == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_s_encoding_changes_nothing(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    assert mw.Plan.load(tmp_path / "plan.json") == mw.Plan.load(FORMAT_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format_version=3, new=1), "format version 3.*up to 2"),
        (lambda d: d.update(format_version=2), "lacks 'context'"),
        (lambda d: d.update(shard_group=3), "damaged. shard_group=3 does not divide"),
        (lambda d: d.update(alternatives=[3]), "'alternatives/0' must be an object"),
        (lambda d: d.pop("format_version"), "damaged.*format_version"),
        (lambda d: d.pop("stages"), "lacks 'stages'"),
        (lambda d: d.pop("fingerprint"), "lacks 'fingerprint'"),
        (lambda d: d.update(stage=2), "unknown key 'stage'.*'stages'"),
        (lambda d: d.update(data="2"), "'data' must be a whole number"),
        (lambda d: d.update(data=0), "data=0"),
        (lambda d: d.update(shard="all"), "shard='all'"),
        (lambda d: d.update(schedule={"name": "x"}), "schedule is damaged"),
        (lambda d: d.update(layouts={"w": [3]}), "'layouts/w/0' must be"),
        (lambda d: d["estimate"].update(mfu="high"), "'estimate/mfu' must be a number"),
        (lambda d: d["estimate"].update(mfu=-1), "'estimate/mfu' must be .* not negative"),
        (lambda d: d["estimate"].update(mfu=1e999), "'estimate/mfu' must be .* finite"),
        (lambda d: d["estimate"]["pieces"][0].update(weight=1), "'estimate/pieces/0'.*'weights'"),
        (lambda d: d.update(tensor=True), "'tensor' must be a whole number"),
        (lambda d: d.update(tensor=2.5), "'tensor' must be a whole number"),
        (lambda d: d.update(regather=0), "'regather' must be true or false"),
        (lambda d: d.update(cuts="blocks/1"), "'cuts' must be a list"),
        (lambda d: d["alternatives"][1].pop("remat"), "'alternatives/1' lacks 'remat'"),
        (lambda d: d["variables"][1].pop("shape"), "'variables/1' lacks 'shape'"),
        (lambda d: d["variables"][1].update(stages=[5]), "stage that the plan lacks"),
    ],
)
def test_a_fault_is_named_with_its_file(edited, change, message):
    with pytest.raises(mw.Error, match=rf"plan\.json.*{message}"):
        edited(change)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\x00\x80", b"[" * 10**5, b'{"data": 1, "data": 2}'], ids=len
)
def test_a_file_that_is_no_plan_is_refused(tmp_path, content):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(mw.Error, match=r"plan\.json' is damaged"):
        mw.Plan.load(tmp_path / "plan.json")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    plan = mw.Plan(data=2)
    plan.save(tmp_path / "plan.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(mw.Error, match=r"plan\.json.*No space"):
        dataclasses.replace(plan, data=4).save(tmp_path / "plan.json")
    assert os.listdir(tmp_path) == ["plan.json"]
    assert mw.Plan.load(tmp_path / "plan.json") == plan
