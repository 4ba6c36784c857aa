import dataclasses
import functools
import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import plan_for
from toys import language_task

import meshwright as mw
from benchmarks.planning import gpt, runs
from meshwright.planner.estimate.pacing import Pipeline
from meshwright.plans.estimate import MEMORY_KINDS, TIME_CAUSES

PLAIN = {"shard": "none", "remat": "full", "schedule": "1f1b", "sequence_parallel": False}
PLAIN |= {"fuse": False}  # As the published runs and formulas are.
big = functools.cache(functools.partial(gpt.task, scanned=True))


def estimate(task, devices, device="a100", **pins):
    return mw.plan(task, mw.Cluster(device, devices, memory=1e15), **PLAIN | pins).estimate


def seconds(*args, **pins):
    return estimate(*args, **pins).step_seconds


def rising(figures):
    return figures == sorted(set(figures))


@pytest.mark.parametrize("run", runs.RECOMPUTATION[:4], ids=lambda run: run.name)
def test_published_steps(run):
    found = mw.plan(run.task(), mw.Cluster("a100", run.cluster.devices), **run.pins).estimate
    assert found.step_seconds == pytest.approx(run.seconds, rel=0.06)


@pytest.mark.parametrize("name", ["h100-pax-126m", "a100-mpt-7b-32768", "v4-22b-x4"])
def test_published_steps_with_fused_kernels(name):
    (run,) = (run for run in runs.TABLE if run.name == name)
    found = mw.plan(run.task(), run.cluster, **run.pins).estimate
    assert found.step_seconds == pytest.approx(run.seconds, rel=0.08)


def test_a_tensor_group_is_best_as_large_as_a_host():
    """Figure 13 of Narayanan et al. 2021."""
    task = big(20480, 32, 128, 32)
    times = [seconds(task, 64, data=1, tensor=t, microbatch_size=1) for t in (2, 4, 8, 16, 32)]
    assert rising(times[2::-1])
    assert rising(times[2:])


@pytest.mark.parametrize("axis", ["stages", "tensor"])
def test_replicas_beat_the_other_axes_on_a_model_that_fits(axis):
    """Figures 14 and 15 of the same paper."""
    task, pins = big(3840, 32, 32, 128), {"stages": 1, "tensor": 1}
    times = [seconds(task, 64, microbatch_size=64 // n, **pins | {axis: n}) for n in (2, 8, 32)]
    assert rising(times)


def test_the_best_size_of_a_micro_batch_is_neither_end():
    """Figure 16: small ones waste the device, and few of them leave a bubble."""
    task = big(12288, 48, 96, 512)
    times = {n: seconds(task, 64, tensor=8, stages=8, microbatch_size=n) for n in (1, 2, 4, 16)}
    assert min(times, key=times.get) in (2, 4)


def test_schedules_trade_the_bubble_against_memory():
    task, pins = big(12288, 96, 96, 64), {"tensor": 8, "stages": 8, "microbatch_size": 1}
    gpipe, plain, zero = (
        estimate(task, 64, schedule=name, **pins) for name in ("gpipe", "1f1b", "zero-bubble")
    )
    chunked = estimate(task, 64, schedule="interleaved", chunks=3, **pins)
    assert plain.bubble == pytest.approx(7 / (64 + 7), abs=0.025)
    assert chunked.bubble < 0.7 * plain.bubble
    f, b, w, _ = dataclasses.astuple(zero.pieces[1])
    idle = 7 * (f + b - w)  # Table 2 of Qi et al. 2024.
    assert zero.bubble == pytest.approx(idle / (64 * (f + b + w) + idle), abs=0.025)
    assert gpipe.memory[0]["activations"] == pytest.approx(8 * plain.memory[0]["activations"])
    assert chunked.memory[0]["activations"] > plain.memory[0]["activations"]


def test_activations_follow_the_published_formulas():
    """Korthikanti et al. 2022, for each layer and in units of sequence * rows * width."""
    task, unit = big(6144, 48, 64, 4), 48 * 2048 * 4 * 6144

    def kept(**pins):
        return estimate(task, 8, tensor=8, microbatches=1, **pins).memory[0]["activations"] / unit

    assert kept(remat="full") == pytest.approx(2, rel=0.1)
    # A scan keeps less than the formula, as it derives whatever is cheap again.
    layers = estimate(gpt.task(6144, 4, 64, 4), 8, tensor=8, microbatches=1, remat="none")
    written_out = layers.memory[0]["activations"] / (unit * 4 / 48)
    assert written_out == pytest.approx(10 + 24 / 8 + 5 * 64 * 2048 / 6144 / 8, rel=0.2)
    assert kept(remat="selective") < kept(remat="none") < written_out
    assert kept(remat="selective", sequence_parallel=True) < 34 / 8 < kept(remat="selective")


def test_a_stack_costs_what_its_layers_do():
    pins = {"tensor": 2, "stages": 2, "microbatches": 4, "remat": "selective"}
    stack, layers = (estimate(gpt.task(2048, 4, 16, 16, scanned=x), 8, **pins) for x in (1, 0))
    assert stack.step_seconds == pytest.approx(layers.step_seconds, rel=0.02)
    assert stack.peak_bytes == pytest.approx(layers.peak_bytes, rel=0.05)


def test_regathering_trades_traffic_for_memory():
    task = big(3840, 32, 32, 128, length=128)
    pins = {"data": 32, "microbatches": 4, "shard": "weights"}
    once, each = (estimate(task, 32, regather=regather, **pins) for regather in (False, True))
    assert each.time["data traffic"] > once.time["data traffic"]
    assert once.memory[0]["gradients"] == 32 * each.memory[0]["gradients"]


def test_the_parts_add_up_and_are_plain_data():
    task = big(3840, 32, 32, 128)
    found = estimate(task, 16, tensor=2, stages=4, microbatches=8)
    assert list(found.time) == list(TIME_CAUSES)
    idle = [cause for cause, seconds in found.time.items() if seconds <= 0]
    assert idle == ["context traffic", "expert traffic"]
    assert math.fsum(found.time.values()) == pytest.approx(found.step_seconds)
    assert [list(stage) for stage in found.memory] == [list(MEMORY_KINDS)] * 4
    assert max(sum(stage.values()) for stage in found.memory) == found.peak_bytes

    flops = 3 * 128 * 2048 * 3840 * (32 * (24 * 3840 + 4 * 2048) + 2 * 51200)
    assert found.mfu == pytest.approx(flops / (16 * 312e12 * found.step_seconds))
    *passes, transfers = zip(*map(dataclasses.astuple, found.pieces), strict=True)
    run = mw.schedules.simulate(mw.schedules.build("1f1b", 4, 8), *passes, transfers[:-1])
    assert found.bubble == pytest.approx(run.bubble)


def test_a_convolution_is_counted_like_a_matmul():
    def task(rows):
        images = mw.Spec((rows, 64, 64, 256))
        layer = functools.partial(nnx.Conv, 256, 256, (3, 3))
        init = lambda: nnx.Sequential(layer(rngs=nnx.Rngs(0)), nnx.relu, layer(rngs=nnx.Rngs(1)))  # noqa: E731
        return mw.Task(init, lambda model, x: model(x).mean(), optax.sgd(0.1), images)

    small, large = (estimate(task(rows), 1, remat="none", microbatches=1) for rows in (64, 128))
    flops = 5 * 2 * 64 * 64 * 64 * 256 * 256 * 9  # The images get no gradient.
    assert small.mfu * small.step_seconds == pytest.approx(flops / 156e12)
    assert 0.5 < small.mfu < large.mfu < 0.84


@pytest.mark.parametrize(
    ("name", "chunks"),
    [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1), ("zero-bubble-v", 2), ("interleaved", 3)],
)
def test_a_long_schedule_is_extrapolated_from_a_short_one(name, chunks):
    random, pieces = np.random.default_rng(0), 4 * chunks
    passes, sizes = random.uniform(0.9, 1.1, (3, pieces)), random.uniform(1, 2, pieces)
    transfers, pipeline = np.full(pieces - 1, 0.1), Pipeline(name, 4, 64, chunks)
    schedule = mw.schedules.build(name, 4, 64, chunks)
    whole = mw.schedules.simulate(schedule, *passes, transfers)
    makespan, held = pipeline.simulated(passes, transfers, sizes)
    assert makespan == pytest.approx(whole.makespan, rel=0.01)
    assert held == pytest.approx(schedule.steps.held(sizes))
    assert pipeline.rough_makespan(passes, transfers) == pytest.approx(makespan, rel=0.05)


FACTORED = optax.adafactor(0.1, min_dim_size_to_factor=2)
HELD = [
    ({}, optax.adam(0.1), {"data": 4, "shard": "optimizer"}),
    ({"dropout": 0.1}, optax.adam(0.1), {"data": 2, "tensor": 2, "stages": 2, "shard": "weights"}),
    ({"scanned": True, "layers": 4}, optax.adam(0.1), {"stages": 2, "cuts": ["blocks[3]"]}),
    ({}, FACTORED, {"data": 2, "shard": "weights", "layouts": {"embed/.*": P(None, "data")}}),
]


@pytest.mark.parametrize(("model", "optimizer", "pins"), HELD)
def test_the_bytes_of_weights_and_slots_are_those_on_the_devices(model, optimizer, pins):
    task = language_task(optimizer=optimizer, **model)
    plan = plan_for(task, **pins)
    if plan.stages == 1:
        trainer, device = mw.Trainer(task, plan), jax.devices()[0]
        for kind, arrays in {"weights": trainer.variables, "slots": trainer.slots}.items():
            shards = [s for x in arrays.values() for s in x.addressable_shards]
            held = sum(shard.data.nbytes for shard in shards if shard.device == device)
            assert plan.estimate.memory[0][kind] == held
    for stage, found in enumerate(plan.estimate.memory):
        assert found["weights"] == sum(x.nbytes for x in plan.report.variables if stage in x.stages)
        slots = sum(x.slot_bytes for x in plan.report.variables if x.stages[0] == stage)
        assert found["slots"] == slots + 4 * (stage == 0)  # The count of steps.
