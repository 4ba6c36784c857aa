"""HSDP: state is sharded within groups of devices, and the groups are replicas."""

import dataclasses

import jax
import optax
import pytest
from context_forms import language_task
from expert_forms import dense, mixture_task
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, by_path, close, plan_for

import meshwright as mw
from meshwright.sharding.axes import CONTEXT, EXPERT, POOL, ROWS, STATE, axis_sizes

FSDP = {"shard": "weights", "regather": True}


@pytest.mark.parametrize(
    ("mixer", "pins"),
    [
        (None, {"data": 4, "microbatches": 2, **FSDP}),
        (None, {"data": 4, "stages": 2, "microbatches": 2, "shard": "optimizer"}),
        (None, {"data": 4, "tensor": 2, "shard": "weights", "layouts": {"positions": P("data")}}),
        ("batch norm", {"data": 4, **FSDP}),
    ],
)
def test_it_equals_one_device(mixer, pins):
    task, batches = language_task(8, 6, mixer=mixer)
    trainer = assert_matches(task, batches[:1], shard_group=2, **pins)
    positions = trainer.variables["positions"]
    assert positions.size // positions.addressable_shards[0].data.size >= 1 + (
        pins["shard"] == "weights"
    )


def test_gathers_stay_in_a_group_and_gradients_leave_it_once_in_shards():
    task, _ = language_task(16, 6)
    plan = plan_for(task, data=8, shard_group=4, microbatches=2, **FSDP)
    assert "HSDP" in str(plan)
    crossing = [x for x in mw.check(task, plan).collectives if "replica" in x.axis]
    weights = sum(x.nbytes for x in plan.report.variables)
    reduced = sum(x.nbytes for x in crossing if x.axis == "replica" and x.kind == "all-reduce")
    assert reduced == weights
    assert sum(x.nbytes for x in crossing) < 2 * weights


@pytest.mark.parametrize("degrees", [(3, 2, 3, 3), (2, 6, 4, 2), (8, 16, 8, 4), (6, 1, 2, 1)])
def test_any_degrees_that_divide_have_a_mesh(degrees):
    data, context, group, expert = degrees
    axes = axis_sizes(data, 1, context, group, expert)
    assert [role.size(axes) for role in (ROWS, CONTEXT, STATE, EXPERT)] == list(degrees)
    places = {(ROWS.index(axes, i), CONTEXT.index(axes, i)) for i in range(POOL.size(axes))}
    assert len(places) == data * context


def test_a_group_that_does_not_divide_says_what_would():
    task, _ = language_task()
    with pytest.raises(
        mw.Error, match=r"shard_group=4 does not divide .* 6. Use one of 1, 2, 3, 6"
    ):
        plan_for(task, data=6, shard_group=4)
    with pytest.raises(mw.Error, match="shard_group=3 does not divide"):
        mw.Trainer(task, mw.Plan(data=4, shard_group=3))


def test_a_run_and_its_plan_are_saved_and_go_on_under_any_other(tmp_path):
    task, batches = mixture_task(dense)
    task = dataclasses.replace(task, optimizer=optax.sgd(0.1, momentum=0.9))
    plan = plan_for(task, data=4, context=2, shard_group=4, expert=2, **FSDP)
    plan.save(tmp_path / "plan.json")
    assert mw.Plan.load(tmp_path / "plan.json") == plan
    first, second = mw.Trainer(task, plan), mw.Trainer(task, plan_for(task, fuse=False))
    for source, target, batch in ((first, second, batches[0]), (second, first, batches[1])):
        source.step(batch)
        source.save(tmp_path / "run")
        target.restore(tmp_path / "run")
    close(first.step(batches[0]).loss, second.step(batches[0]).loss)
    jax.tree.map(close, by_path(first.model()), by_path(second.model()))
