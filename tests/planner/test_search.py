import functools
import gc
import itertools
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from oracle import close, plain_loop
from toys import TENSOR_LAYOUTS, language_task, linear_task, masked_mean, predict, tokens

import meshwright as mw
from benchmarks.planning import gpt
from meshwright.hardware import presets, probes
from meshwright.hardware.presets import Link
from meshwright.plans.settings import SETTINGS

toy = functools.cache(language_task)


@functools.cache
def medium(dropout=0.0, rows=32):
    return gpt.task(2048, 8, 16, rows, length=1024, dropout=dropout, scanned=True)


def a100(devices, gigabytes=80):
    return mw.Cluster("a100", devices, memory=gigabytes * 1e9)


def figure(error, pattern):
    return int(re.search(pattern, str(error.value))[1].replace(",", ""))


def test_a_toy_gets_plain_data_parallelism_and_nothing_is_timed(monkeypatch):
    monkeypatch.setattr(probes, "measure", lambda devices: pytest.fail("It measured."))
    cluster = mw.Cluster.local()
    assert mw.plan(toy(), cluster) == mw.plan(toy(), a100(8)) == mw.Plan(data=8)
    assert "speeds" not in vars(cluster)
    assert gc.isenabled()


def two_cores(flops=1.0, link=1.0, memory=1.0):
    rate, connection = 9e10 * flops, Link(4e9 * link, 1e-5)
    rates = {"flops": rate, "float32_flops": rate, "memory_bandwidth": 2e10 * memory}
    speeds = presets.Speeds(**rates, link=connection, network=connection, measured=True)
    return mw.Cluster(presets.Hardware("cpu", "cpu", 10**10, 2, speeds), 2)


def small(rows):
    return gpt.task(256, 2, 4, rows, vocabulary=512, length=64, dropout=0, compute_dtype=None)


def test_noise_in_the_speeds_does_not_change_a_small_model_s_plan():
    task = small(16)
    for noise in np.random.default_rng(0).uniform(0.9, 1.1, (4, 3)).tolist():
        assert mw.plan(task, two_cores(*noise)) == mw.Plan(data=2)


def test_a_near_tie_goes_to_the_simpler_plan():
    task, pins = medium(rows=512), {"data": 8, "microbatches": 4, "regather": False}
    plan, sharded = (mw.plan(task, a100(8), **pins, shard=x) for x in (None, "optimizer"))
    assert plan.shard == "none"
    assert sharded.estimate.step_seconds < plan.estimate.step_seconds


def test_a_cpu_takes_micro_batches_that_fit_its_cache():
    assert mw.plan(small(256), two_cores(), data=2).microbatches > 2


@pytest.mark.parametrize("gigabytes", [80, 4])
def test_no_pinned_plan_is_faster_by_more_than_a_tie(gigabytes):
    cluster = mw.Cluster("a100", 8, memory=gigabytes * 1e9, host_devices=4)
    roomy = mw.Cluster("a100", 8, memory=1e12, host_devices=4)
    best, times = mw.plan(medium(), cluster).estimate, []
    options = itertools.product((1, 4), (1, 2), (1, 4), ("optimizer", "weights"), ("none", "full"))
    for tensor, stages, count, shard, remat in list(options)[::3]:
        pins = {"microbatches": count, "shard": shard, "remat": remat, "sequence_parallel": False}
        found = mw.plan(medium(), roomy, tensor=tensor, stages=stages, schedule="1f1b", **pins)
        if found.estimate.peak_bytes <= cluster.memory:
            times.append(found.estimate.step_seconds)
    assert best.peak_bytes <= cluster.memory
    assert best.step_seconds <= 1.012 * min(times)


def test_less_memory_costs_time():
    found = [mw.plan(medium(), a100(8, gigabytes)).estimate for gigabytes in (80, 3, 1.6)]
    assert found[0].peak_bytes > 3e9 >= found[1].peak_bytes > 1.6e9 >= found[2].peak_bytes
    assert found[0].step_seconds < found[1].step_seconds < found[2].step_seconds


def test_alternatives_are_plans_that_say_why_they_lost():
    plan = mw.plan(medium(), a100(16), remat="none")
    assert len({plan, *plan.alternatives}) == 5
    for other in plan.alternatives:
        assert (other.devices, other.remat, other.alternatives) == (16, "none", ())
        assert other.estimate.step_seconds > 0.985 * plan.estimate.step_seconds
        assert re.search(r"longer: .* for '.*' against|simpler", other.notes[0])
        pins = {name: getattr(other, name) for name in SETTINGS}
        assert mw.plan(medium(), a100(16), **pins).estimate == other.estimate


def test_a_plan_that_memory_forces_trains_like_one_device():
    task, batch = language_task(optimizer=optax.adam(0.01)), tokens(8)
    roomy = mw.plan(task, mw.Cluster.local(4))
    plan = mw.plan(task, mw.Cluster.local(4, memory=0.45 * roomy.estimate.peak_bytes))
    assert plan != roomy
    ((loss, _, norm),), _ = plain_loop(task, [batch])
    result = mw.Trainer(task, plan).step(batch)
    close([result.loss, result.grad_norm], [loss, norm])


def test_the_loss_is_traced_twice():
    calls = []

    def loss(model, batch):
        calls.append(len(batch["ids"]))
        return masked_mean(model, batch)

    mw.plan(language_task(loss), mw.Cluster.local(memory=4000))
    assert calls == [8, 9]


def test_random_numbers_keep_the_batch_whole_unless_stages_or_memory_need_more():
    task = medium(0.1, rows=256)
    whole = mw.plan(task, a100(8))
    assert (whole.microbatches, whole.stages) == (1, 1)
    assert "the batch stays whole" in whole.notes[0]
    for plan, why in [
        (mw.plan(task, a100(8), stages=2), "The stages need"),
        (mw.plan(task, a100(8, 4)), "Memory forces"),
    ]:
        assert plan.microbatches > 1
        assert f"{why} microbatches={plan.microbatches}" in plan.notes[0]


def test_a_whole_batch_that_costs_time_names_the_pin_that_saves_it():
    planned = functools.partial(mw.plan, medium(0.1, rows=256), a100(8, 20), fuse=False)
    plan = planned()
    count, factor = re.search(r"microbatches=(\d+) pinned.* ([\d.]+) times", plan.notes[0]).groups()
    faster = planned(microbatches=int(count)).estimate
    assert plan.estimate.step_seconds / faster.step_seconds == pytest.approx(
        float(factor), abs=0.02
    )


def test_rows_that_interact_before_a_layer_stay_whole_even_if_they_do_not_fit():
    def attending(params, batch):
        mixed = predict(params, batch) @ batch["y"].T @ batch["x"]
        return jnp.square(predict(params, {"x": mixed})).mean()

    task = linear_task(attending, rows=256)
    peak = mw.plan(task, mw.Cluster.local(1)).estimate.peak_bytes
    with pytest.raises(mw.Error, match="stays whole unless you pin microbatches"):
        mw.plan(task, mw.Cluster.local(1, memory=peak / 8))
    assert mw.plan(task, mw.Cluster.local(1, memory=peak / 8), microbatches=64).microbatches == 64


def test_an_end_of_the_loss_that_does_not_fit_is_averaged_only_if_asked():
    def contrastive(params, batch):
        return jnp.square(predict(params, batch) @ batch["y"].T).mean()

    task = linear_task(contrastive, rows=256)
    small = mw.Cluster.local(1, memory=mw.plan(task, mw.Cluster.local(1)).estimate.peak_bytes / 8)
    with pytest.raises(mw.Error, match=r"needs all rows at once.*Task\(exact=False\)"):
        mw.plan(task, small)
    assert mw.plan(linear_task(contrastive, rows=256, exact=False), small).microbatches > 1


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({"layouts": TENSOR_LAYOUTS}, {"data": 4, "tensor": 2}),
        ({"layouts": TENSOR_LAYOUTS, "data": 8}, {"tensor": 1}),
        ({"data": 2}, {"tensor": 4, "stages": 1}),
        ({"data": 2, "tensor": 2}, {"stages": 2, "microbatches": 2}),
        ({"microbatch_size": 4}, {"data": 8, "microbatches": 2}),
        ({"regather": True}, {"shard": "weights"}),
        ({"shard": "weights"}, {"regather": False}),
        ({"schedule": "interleaved", "stages": 2}, {"chunks": 2}),
        ({"schedule": mw.schedules.build("zero-bubble", 2, 3)}, {"stages": 2, "microbatches": 3}),
        ({"cuts": ["blocks/1/up"]}, {"stages": 2, "cuts": ("blocks/1/up",)}),
        ({"stages": 8}, {"data": 1, "microbatches": 8}),
        ({"microbatches": 100}, {"microbatches": 100}),
    ],
)
def test_pins(pins, expected):
    plan = mw.plan(toy(), **pins)
    assert {name: getattr(plan, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"tensor": 3}, "multiple of 3 devices, and there are 8"),
        ({"stages": 8, "chunks": 4}, r"(?s)at most \d+ pieces.*cluster has 8"),
        ({"layouts": {"embed/.*": P("tensor")}, "tensor": 8}, r"'embed/\.\*'.* 12, which 8"),
        ({"layouts": {"embd": P()}}, "embed/embedding"),
        ({"cuts": ["blocks/7"]}, "names no parameter"),
    ],
)
def test_pins_that_cannot_be_met(pins, message):
    with pytest.raises(mw.Error, match=message):
        mw.plan(toy(), **pins)


def test_a_model_that_does_not_fit_names_the_memory_that_it_needs():
    task = mw.Task(
        lambda: jnp.ones(1000), lambda w, x: (w * x).mean(), optax.adam(0.1), mw.Spec((2, 1))
    )
    with pytest.raises(
        mw.Error, match=r"fits in memory on 2 devices.*each has 4,000 bytes"
    ) as error:
        mw.plan(task, mw.Cluster.local(2, memory=4000))
    least = figure(error, r"at least ([\d,]+) bytes")
    assert least >= 8000
    assert all(kind in str(error.value) for kind in ("weights", "gradients", "slots"))
    assert mw.plan(task, mw.Cluster.local(2, memory=least)).estimate.peak_bytes == least
    with pytest.raises(mw.Error, match="fits in memory"):
        mw.plan(task, mw.Cluster.local(2, memory=least - 1))


def test_the_smallest_cluster_that_would_do_does():
    with pytest.raises(mw.Error) as error:
        mw.plan(medium(), a100(1, 2))
    enough = figure(error, r"smallest cluster that would do has (\d+) devices")
    assert mw.plan(medium(), a100(enough, 2)).estimate.peak_bytes <= 2e9
    with pytest.raises(mw.Error, match="fits in memory"):
        mw.plan(medium(), a100(enough - 1, 2))


def test_pins_that_do_not_fit_name_a_plan_that_does():
    with pytest.raises(mw.Error, match=r"(?s)agrees with the pins.*With fewer pins it fits: data="):
        mw.plan(medium(), a100(8, 4), data=8, shard="none")


def test_no_stages_are_offered_that_would_share_part_of_a_host():
    from meshwright.hardware.targets import Target
    from meshwright.planner.choices import spaces
    from meshwright.planner.estimate.workload import Workload
    from meshwright.task import traced

    def loss(model, x):
        for weight in model:
            x = jnp.tanh(x @ weight)
        return x.mean()

    task = mw.Task(lambda: [jnp.eye(4)] * 8, loss, optax.sgd(1.0), mw.Spec((48, 4), "float32"))
    cluster = mw.Cluster("h100", 24)
    load = Workload(traced(task), Target.of_cluster(cluster), True)
    offered = {x[3] for space in spaces(load, {}, cluster, 24, 8) for x in space.degrees()}
    assert offered == {1, 3, 6}
