import dataclasses

import pytest

import meshwright as mw
from meshwright.plans.estimate import Estimate
from meshwright.plans.report import Holding
from meshwright.text.figures import human_seconds

GIB = 2**30
ESTIMATE = Estimate(
    step_seconds=2.0,
    peak_bytes=5 * GIB,
    mfu=0.4567,
    bubble=0.25,
    memory=({"weights": GIB, "slots": 4 * GIB}, *[{"weights": GIB, "slots": 2 * GIB}] * 3),
    time={"pipeline": 0.5, "products": 1.5, "dispatch": 0.0},
    pieces=(),
)


def words(plan):
    return [" ".join(line.split()) for line in str(plan).splitlines()]


def test_a_plan_shows_its_estimate_and_why_the_others_lost():
    slower = dataclasses.replace(ESTIMATE, step_seconds=2.5)
    other = mw.Plan(data=2, stages=2).with_report(estimate=slower, notes=("It waits.", "More."))
    plan = mw.Plan(stages=4, sequence_parallel=True)
    plan = plan.with_report(estimate=ESTIMATE, alternatives=(other.report,))
    assert {
        "Estimate: step time 2 s, MFU 45.7%, peak memory 5.0 GiB, bubble 25.0%",
        "stage weights optimizer state total",
        "0 1.0 GiB 4.0 GiB 5.0 GiB",
        "1-3 1.0 GiB 2.0 GiB 3.0 GiB",
        "matmuls 1.5 s 75.0%",
        "pipeline 500 ms 25.0%",
        "- data=2 stages=2 sequence_parallel=False: 2.5 s, 5.0 GiB. It waits.",
    } <= set(words(plan))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"data": 2, "shard": "optimizer"}, ["ZeRO-1"]),
        ({"data": 2, "shard": "weights", "regather": True}, ["FSDP (ZeRO-3)"]),
        ({"data": 2, "shard": "weights"}, []),
        (
            {"shard": "optimizer", "stages": 2, "schedule": "zero-bubble"},
            ["pipeline parallelism, ZB-H1"],
        ),
        ({"data": 2, "remat": "full"}, ["data parallelism, activation checkpointing"]),
        ({"tensor": 2, "sequence_parallel": True}, ["tensor parallelism, sequence parallelism"]),
    ],
)
def test_a_plan_says_what_the_field_calls_it(settings, names):
    found = [line for line in words(mw.Plan(**settings)) if line.startswith("Known as")]
    assert found == [f"Known as: {name}" for name in names]


def test_so_do_its_page_and_its_alternatives():
    fsdp = mw.Plan(data=2, shard="weights", regather=True)
    assert "Known as: FSDP (ZeRO-3)" in fsdp._repr_html_()
    plan = mw.Plan(data=2).with_report(alternatives=(fsdp.report,))
    assert "- shard=weights regather=True [FSDP (ZeRO-3)]: " in str(plan)


def test_a_deep_model_fits_a_screen_and_names_stay_text():
    held = [Holding(f"blocks/{n}/w1", (4,), "float32", "P()", 16, 32, (n // 2,)) for n in range(80)]
    held.append(Holding("\x1b[2J", (), "float32", "P()", 4, 0))
    cuts = [f"blocks/{n}" for n in range(2, 80, 2)]
    plan = mw.Plan(stages=40, cuts=cuts).with_report(notes=("\x1b[2J",), variables=held)
    assert "blocks/*/w1 (x80) (4,) float32 P() 0-39 16 B 32 B" in words(plan)
    assert len(words(plan)) < 20
    assert all(len(line) <= 100 and line.isprintable() for line in str(plan).splitlines())


@pytest.mark.parametrize(("seconds", "text"), [(0.9999, "1 s"), (1234, "1230 s"), (0, "0 us")])
def test_times_round_into_their_unit(seconds, text):
    assert human_seconds(seconds) == text
