"""Pins that are kept, pins that are refused, and the printed plan."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P
from oracle import plan_for
from toys import language_task, linear_task

import meshwright as mw

TASK = language_task(layers=3)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"data": 3}, "data=3.*3 devices.*8"),
        ({"data": 2, "tensor": 2, "stages": 1}, "4 devices.*8"),
        ({"microbatches": 0}, "microbatches=0 is too small"),
        ({"microbatches": 2, "microbatch_size": 1}, "Pin only one"),
        ({"shard": "all"}, "'none', 'optimizer', 'weights'"),
        ({"shards": "none"}, "nearest pins are 'shard'"),
        ({"layouts": {"embed/embedding": P("model")}}, "no axis 'model'"),
        ({"layouts": {"embed/embedding": P("data", "data")}}, "twice"),
        (
            {"tensor": 8, "layouts": {"embed/embedding": P("tensor")}},
            "'embed/embedding': axis 0 has size 12, which 8 devices do not divide",
        ),
        ({"layouts": {".*up/bias": P("data"), "blocks/0.*bias": P()}}, "disagree"),
        ({"stages": 8, "chunks": 4}, r"at most \d+ pieces"),
        ({"stages": 2, "schedule": "fast"}, "Unknown schedule 'fast'.*'1f1b'"),
        ({"stages": 2, "chunks": 2, "schedule": "gpipe"}, "interleaved"),
        ({"stages": 2, "cuts": ["blocks/7"]}, "names no parameter.*'blocks/"),
        ({"stages": 2, "cuts": ["blocks[1]"]}, "Try 'blocks/1'"),
        ({"stages": 2, "cuts": ["embed"]}, "first piece without parameters"),
        ({"stages": 4, "cuts": ["blocks/1"]}, "need 3 cuts, not 1"),
        ({"stages": 4, "cuts": ["blocks/0", "blocks/2", "blocks/1"]}, "out of order"),
        ({"schedule": mw.schedules.build("1f1b", 2, 4), "microbatches": 2}, "microbatches=4"),
    ],
)
def test_pins_that_cannot_be_met_are_refused(pins, message):
    with pytest.raises(mw.Error, match=message):
        mw.plan(TASK, **pins)


def test_pins_imply_other_settings():
    assert mw.plan(TASK, microbatch_size=3).microbatches == 3
    assert mw.plan(TASK, cuts=["blocks/1"]).stages == 2
    assert mw.plan(TASK, stages=2, chunks=2).schedule == "interleaved"


def test_every_plan_fuses_unless_pinned():
    free, pinned = mw.plan(TASK), mw.plan(TASK, fuse=False)
    assert {plan.fuse for plan in (mw.Plan(), free, *free.alternatives)} == {True}
    assert {plan.fuse for plan in (pinned, *pinned.alternatives)} == {False}
    assert "fuse=False" in str(pinned)
    with pytest.raises(TypeError, match="fuse must be True or False, not 'cudnn'"):
        mw.plan(TASK, fuse="cudnn")


def test_pins_that_work_badly_get_a_note():
    def notes(cluster=None, **pins):
        return " ".join(mw.plan(TASK, cluster, **pins).notes)

    assert "multiply a size for each replica by 8" in notes(data=8, microbatch_size=1)
    assert "does nothing with tensor=1" in notes(tensor=1, sequence_parallel=True)
    roomy = mw.Cluster("h100", 1)
    peak = mw.plan(TASK, roomy).estimate.peak_bytes
    assert "MEM_FRACTION" in notes(mw.Cluster("h100", 1, memory=peak), microbatches=1, remat="none")
    assert "call mw.initialize()" in notes(mw.Cluster("h100", 1, memory=peak / 0.8))
    assert "GPU's memory" not in notes(roomy)


def test_a_plan_is_frozen_and_equal_by_its_settings():
    plan = plan_for(TASK, data=2)
    assert plan == plan.with_report(notes=("other",)) != plan_for(TASK, data=4)
    assert len({plan, plan_for(TASK, data=2)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.data = 4


def test_a_plan_prints_each_variable_without_allocating_it():
    def init():
        return {"w": jnp.zeros((2**16, 2**15)), "odd": jnp.zeros(3)}

    task = mw.Task(init, lambda p, x: (x @ p["w"]).sum(), optax.adam(1), mw.Spec((512, 2**16)))
    live = len(jax.live_arrays())
    plan = mw.plan(task, mw.Cluster("h100", 512), data=512, shard="weights")
    assert len(jax.live_arrays()) <= live + 2
    row = next(line for line in str(plan).splitlines() if line.lstrip().startswith("w "))
    assert " ".join(row.split()) == "w (65536, 32768) float32 P('data', None) 16.0 MiB 32.0 MiB"
    assert any("leaves 'odd' whole" in note for note in plan.notes)


def test_a_trainer_refuses_a_plan_for_another_model_or_more_devices():
    with pytest.raises(mw.Error, match="another model"):
        mw.Trainer(linear_task(), plan_for(TASK))
    with pytest.raises(mw.Error, match="for 16 devices, and this job has 8"):
        mw.Trainer(TASK, mw.Plan(data=16))
