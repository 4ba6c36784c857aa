import dataclasses
import functools
import re

import pytest

import meshwright as mw
from benchmarks.planning import gpt
from meshwright.text.figures import human_seconds

TASK = gpt.task(2048, 4, 16, 64, length=1024, dropout=0)
PLAIN = {"microbatches": 2, "remat": "none", "fuse": True}


@functools.cache
def best():
    return mw.plan(TASK, mw.Cluster("a100", 16))


def test_a_plan_counts_its_parameters_and_its_tokens():
    task = dataclasses.replace(TASK, frozen=["tokens/.*", "positions/.*"])
    plan = mw.plan(task, mw.Cluster("a100", 1), **PLAIN)
    trained = 4 * (12 * 2048**2 + 13 * 2048) + 2 * 2048
    assert dataclasses.astuple(plan.report.parameters) == (trained, (51200 + 1024) * 2048)
    assert "Parameters: 201M trained, 107M frozen" in str(plan)
    assert plan.estimate.tokens_per_second == 64 * 1024 / plan.estimate.step_seconds


@pytest.mark.parametrize(
    ("cluster", "pins", "line"),
    [
        (("a100", 16, 8), {"data": 4, "tensor": 4}, "data across hosts; tensor within a host"),
        (("a100", 16, 8), {"data": 8, "tensor": 1}, "stages across hosts; data within a host"),
        (
            ("tpu-v5e", 32, 16),
            {"data": 32, "shard": "weights", "shard_group": 16},
            "data across slices; shard_group within a slice",
        ),
    ],
)
def test_a_plan_says_which_axes_cross_hosts(cluster, pins, line):
    name, devices, host = cluster
    plan = mw.plan(TASK, mw.Cluster(name, devices, host_devices=host), **PLAIN, **pins)
    assert f"Devices: {line}\n" in str(plan)


def test_the_largest_parts_are_named_and_make_up_most_of_the_whole():
    estimate = best().estimate
    working, others = estimate.parts["working"], estimate.parts["other operations"]
    whole = max(estimate.memory, key=lambda stage: sum(stage.values()))["working"]
    assert 0.8 < sum(working.values()) / whole < 1.001
    assert 0.6 < sum(others.values()) / estimate.time["other operations"] < 1.001
    assert any(re.match(r"activation function at gpt\.py:\d+", name) for name in others)
    assert all(name in str(best()) for name in (*working, *others))


def test_why_it_lost_is_the_cause_that_grew_most():
    slower = [other for other in best().alternatives if "longer" in other.notes[0]]
    assert slower
    for other in slower:
        own, theirs = best().estimate.time, other.estimate.time
        cause = max(own, key=lambda cause: theirs[cause] - own[cause])
        assert f"longer: {human_seconds(theirs[cause])} for" in other.notes[0]


def test_a_plan_and_a_cost_show_in_a_notebook_and_style_only_themselves():
    cost = mw.analyze(TASK.init, mw.Spec((2, 8), "int32"))
    for html, text in [(best()._repr_html_(), "<svg"), (cost._repr_html_(), "blocks/0..3, each")]:
        assert text in html
        rules = re.search(r"(?s)<style>(.*?)</style>", html)[1].splitlines()
        assert all(rule.startswith(".meshwright ") for rule in rules)
    assert "data=2" in mw.Plan(data=2)._repr_html_()
    assert "blocks/1/qkv" in cost.layers["blocks/1"]._repr_html_()
