"""Plans with several stages, against one device."""

import dataclasses
import gc

import commands
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_matches, by_path, close, plan_for
from runtime import pipelined_processes
from toys import language_task, masked_mean, token_losses, tokens

import meshwright as mw
from meshwright.runtime.pipeline.prepared import Prepared

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


def penalised(model, batch):
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return masked_mean(model, batch)[0] + 0.01 * sum((w**2).sum() for w in weights)


@pytest.mark.parametrize("seed", range(8))
def test_any_pipeline_equals_one_device(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    schedule = SCHEDULES[seed % 4]
    stages = 2 if schedule == "interleaved" else pick(2, 3, 4)
    data, tensor = pick((1, 1), (2, 1), (1, 2), (2, 2 if stages == 2 else 1))
    shard, microbatches = pick("none", "optimizer", "weights"), pick(1, 2, 3, 5)
    task = language_task(pick(masked_mean, penalised), layers=3, scanned=seed >= 4)
    even = tokens(data * microbatches, 1)
    assert_matches(
        task,
        [even, even, tokens(pick(1, 7), 2, length=4)],
        stages=stages,
        schedule=schedule,
        chunks=2 if schedule == "interleaved" else 1,
        data=data,
        tensor=tensor,
        shard=shard,
        regather=shard == "weights" and pick(False, True),
        remat=(remat := pick("none", "selective", "full")),
        remat_layers=None if remat == "none" else pick(None, 1),
        microbatches=microbatches,
    )


@pytest.mark.parametrize("scanned", [False, True])
def test_dropout_draws_the_masks_of_one_device(scanned):
    task = language_task(lambda m, b: token_losses(m, b)[0].mean(), dropout=0.5, scanned=scanned)
    cuts = ["blocks[1]" if scanned else "blocks/1"]
    pins = {"stages": 2, "data": 2, "microbatches": 2, "loop_microbatches": 2, "cuts": cuts}
    assert_matches(task, [tokens(4, 1), tokens(4, 2)], **pins)


def chain(layers=3, width=4):
    weights = np.random.default_rng(0).normal(size=(layers, width, width)).astype(np.float32)
    return weights / np.float32(np.sqrt(width))


def rows(count, seed=0, width=4):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def unrolled(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def scanned(weights, x):
    return (jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights["w"])[0] ** 2).mean()


def chain_task(optimizer=None, layers=3, stacked=False, width=4):
    weights = chain(layers, width)
    init, loss = (lambda: {"w": weights}, scanned) if stacked else (lambda: list(weights), unrolled)
    return mw.Task(init, loss, optimizer or optax.sgd(0.1), rows(4, width=width))


CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.5, momentum=0.9))
OPTIMIZERS = {
    "clipped": CLIPPED,
    "adamw": optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.01, eps=1e-3)),
    "multi-steps": optax.MultiSteps(CLIPPED, 2),
    "if finite": optax.apply_if_finite(CLIPPED, 2),
    "with value": optax.polyak_sgd(),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "flattened": optax.flatten(CLIPPED),
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_works_across_stages(name, stacked, monkeypatch):
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: sent.append(x) or put(x, *a, **k))
    task = chain_task(OPTIMIZERS[name], stacked=stacked, width=8)
    assert_matches(task, [rows(2, i, 8) for i in range(3)], stages=3, microbatches=2)
    largest = max(array.size for array in jax.tree.leaves(sent))
    assert (largest >= 8 * 8) == (name == "flattened")


@pytest.mark.parametrize("stacked", [False, True])
def test_each_stage_holds_only_its_own_weights_and_slots(stacked):
    task = chain_task(optax.adam(0.1), layers=8, stacked=stacked, width=16)
    trainer = mw.Trainer(task, plan_for(task, stages=4, microbatches=4))
    trainer.step(rows(4, width=16))
    held = dict.fromkeys(jax.devices()[:4], 0)
    for array in (*trainer.variables.values(), *trainer.slots.values()):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    assert 3 * 2 * 16 * 16 * 4 == min(held.values()) >= max(held.values()) / 1.1


def test_weights_and_slots_of_one_shape_are_each_updated_in_their_own_memory():
    def addresses():
        arrays = [*trainer.variables.values(), *trainer.slots.values()]
        return [array.unsafe_buffer_pointer() for array in arrays if array.ndim]

    task = chain_task(OPTIMIZERS["adamw"], layers=4, width=16)
    trainer = mw.Trainer(task, plan_for(task, stages=2, microbatches=2))
    trainer.step(rows(4, width=16))
    before = addresses()
    trainer.step(rows(4, width=16))
    assert addresses() == before


@pytest.mark.parametrize(("schedule", "flat"), [("1f1b", True), ("gpipe", False)])
def test_1f1b_keeps_as_many_activations_for_more_microbatches(schedule, flat, monkeypatch):
    peaks, put = {}, jax.device_put

    def watched(*args, **options):
        live = [x for x in jax.live_arrays() if x.shape == (1, 3, 16)]
        peaks[count] = max(peaks.get(count, 0), len(live))
        return put(*args, **options)

    task = chain_task(layers=4, width=16)
    monkeypatch.setattr(jax, "device_put", watched)
    for count in (8, 24):
        gc.collect()
        plan = plan_for(task, stages=2, microbatches=count, schedule=schedule)
        mw.Trainer(task, plan).step(rows(3 * count, width=16))
    assert (0 < peaks[8] == peaks[24]) == flat


@pytest.mark.parametrize(
    ("stacked", "pins"),
    [
        (False, {"schedule": "zero-bubble", "tensor": 2}),
        (True, {"data": 2, "shard": "weights", "remat": "full"}),
        (False, {"data": 2, "shard": "weights", "regather": True, "remat": "selective"}),
    ],
)
def test_weights_are_cast_once_for_the_step_and_trained_in_float32(stacked, pins, monkeypatch):
    def in_bfloat16(weights):
        return task.loss(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), (weights, batch)))

    types, copy = [], Prepared._copy
    monkeypatch.setattr(Prepared, "_copy", lambda *args: types.append(args[2]) or copy(*args))
    task, batch = chain_task(optax.sgd(1.0), 4, stacked, width=8), rows(12, width=8)
    task = dataclasses.replace(task, batch=batch, compute_dtype="bfloat16")
    trainer = mw.Trainer(task, plan_for(task, stages=2, microbatches=3, **pins))
    trainer.step(batch)
    # With `regather`, each gather casts its own shard.
    casts = [] if pins.get("regather") else [{jnp.dtype(jnp.bfloat16)}] * 2
    assert [{dtype for _, dtype in each} for each in types] == casts
    trees = task.init(), trainer.model(), jax.grad(in_bfloat16)(jax.device_put(task.init()))
    for before, after, gradient in zip(*map(jax.tree.leaves, trees), strict=True):
        assert after.dtype == np.float32
        np.testing.assert_allclose(before - after, gradient, atol=np.abs(gradient).max() / 32)


@pytest.mark.parametrize("pins", [{}, {"stages": 2, "microbatches": 2}])
def test_custom_derivatives_in_a_scan_see_uneven_rows_and_large_constants(pins):
    table = np.linspace(0.5, 1.5, 4 * 80, dtype=np.float32).reshape(4, 80)
    damped = jax.custom_vjp(lambda x: x)
    damped.defvjp(lambda x: (x, None), lambda _, g: (jnp.tanh(g @ table) @ table.T / 80 + 0.01,))

    def loss(weights, x):
        x, _ = jax.lax.scan(lambda x, w: (jax.nn.softplus(damped(x @ w)), None), x, weights["w"])
        return (x**2).mean()

    task = dataclasses.replace(chain_task(stacked=True), loss=loss)
    assert_matches(task, [rows(4), rows(7, 1)], data=2, **pins)


def test_a_users_own_schedule_runs():
    forward = [[("forward", i, piece) for i in range(3)] for piece in range(2)]
    backward = [[("backward", i, piece) for i in (2, 0, 1)] for piece in range(2)]
    late = [("weights", 0, 1)]
    schedule = mw.schedules.Schedule([forward[0] + backward[0], forward[1] + backward[1] + late])
    assert_matches(chain_task(), [rows(7), rows(2)], stages=2, microbatches=3, schedule=schedule)


def v_schedule(microbatches, split):
    """Four pieces on the stages 0, 1, 1, 0, with each micro-batch one piece behind the last."""
    passes = [("forward", p) for p in range(4)] + [("backward", p) for p in (3, 2, 1, 0)]
    passes += [("weights", p) for p in range(4)] * split
    timed = sorted((t + i, k, i, p) for i in range(microbatches) for t, (k, p) in enumerate(passes))
    return mw.schedules.Schedule([[a[1:] for a in timed if a[3] in on] for on in ((0, 3), (1, 2))])


@pytest.mark.parametrize(
    ("scanned", "split", "pins"),
    [(False, True, {}), (True, False, {"data": 2, "shard": "weights", "regather": True})],
)
def test_pieces_that_are_placed_as_a_v_equal_one_device(scanned, split, pins):
    task = language_task(optimizer=CLIPPED, rows=6, layers=4, scanned=scanned)
    cuts = [f"blocks[{i}]" if scanned else f"blocks/{i}" for i in (1, 2, 3)]
    pins = {"schedule": v_schedule(3, split), "cuts": cuts, "chunks": 2, **pins}
    trainer = assert_matches(task, [tokens(6, 1), tokens(6, 2)], stages=2, microbatches=3, **pins)
    stages = [held.stages for held in trainer.plan.report.variables if "up/kernel" in held.path]
    assert stages == [(0,), (1,), (1,), (0,)]
    # Both ends of the V are on the first stage, so the tied embedding goes nowhere.
    assert trainer.variables["embed/embedding"].devices() == set(jax.devices()[: trainer.plan.data])
    assert not any("Several stages" in note for note in trainer.plan.notes)


def test_a_model_that_is_called_twice_is_cut_by_depth():
    def loss(weights, x):
        def encode(x):
            for w in weights:
                x = jnp.tanh(x @ w)
            return x

        return ((encode(x) - encode(x[:, ::-1])) ** 2).mean()

    task = mw.Task(lambda: list(chain(4)), loss, optax.sgd(0.1), rows(4))
    trainer = assert_matches(task, [rows(4)], stages=2, microbatches=2)
    assert not any("Several stages" in note for note in trainer.plan.notes)


def test_frozen_and_unused_weights_and_early_results():
    def loss(p, batch, key):
        first = jnp.tanh(batch["x"] @ p["a"])
        keys = jax.vmap(lambda row: jax.random.fold_in(key, row.argmax()))(first)
        out = jnp.tanh(first @ p["b"]) @ p["c"] + 0 * jax.vmap(jax.random.normal)(keys)[:, None]
        total = ((out - batch["y"]) ** 2).mean() * batch["scale"] + jnp.abs(first).mean()
        return total, {"first": first, "nothing": first[:, :0] + out[:, :0]}

    def init():
        return dict(zip("abcu", chain(4), strict=True))

    batch = {"x": rows(5), "y": rows(5, 1), "scale": 2.0}
    task = mw.Task(init, loss, optax.sgd(0.1), batch, frozen="a")
    trainer = mw.Trainer(task, plan_for(task, stages=3, microbatches=2))
    result = trainer.step(batch)
    (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(init(), batch, jax.random.key(0))
    jax.tree.map(close, (result.loss, result.aux), (value, aux))
    for path, weight in by_path(trainer.model()).items():
        close(weight, init()[path] - (path != "a") * 0.1 * grads[path], path)


class Counted(nnx.Module):
    """Sixteen convolutions with batch statistics, and a counter that each one advances."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))
        self.convs = nnx.List([nnx.Conv(2, 2, (3,), rngs=rngs) for _ in range(16)])

    def __call__(self, x):
        for i, conv in enumerate(self.convs):
            self.calls[...] += 1
            x = x + 0.2 * jnp.tanh(conv(x)) * (1 + self.calls[...] % 3)
            if i == 3:
                early = x.mean((1, 2))
        return x, early


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_deep_cnn_with_an_auxiliary_output(stages):
    def loss(model, x):
        out, early = model(x)
        return (out**2).mean() + 0.3 * (early**2).mean(), early

    batch = rows(16, width=10).reshape(16, 5, 2)
    task = mw.Task(Counted, loss, optax.sgd(0.01), batch)
    trainer = assert_matches(task, [batch], stages=stages, microbatches=8, loop_microbatches=8)
    assert trainer.variables["calls"] == 16 * 8
    assert trainer.plan.cuts == tuple(f"convs/{i}" for i in range(0, 16, 16 // stages))[1:]


def test_evaluate_and_verify_work_across_stages():
    task = language_task(dropout=0.5)
    plan = plan_for(task, stages=2, microbatches=2)
    trainer, model = mw.Trainer(task, plan), task.init()
    model.eval()
    result = trainer.evaluate(tokens(5))
    jax.tree.map(close, (result.loss, result.aux), masked_mean(model, tokens(5)))
    assert mw.verify(task, plan, tokens(4))


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_stages_on_several_processes_equal_one_device(processes):
    done = commands.run("launch", "-n", processes, pipelined_processes.__file__, processes)
    assert done.returncode == 0, done.stderr
    assert "process 0 agrees" in done.stdout


@pytest.mark.parametrize(
    ("scanned", "pins"),
    [
        (False, {"microbatches": 3, "tensor": 2}),
        (True, {"microbatches": 5, "data": 2, "shard": "weights", "regather": True}),
    ],
)
def test_chunks_placed_as_a_v(scanned, pins):
    task, batches = language_task(masked_mean, layers=4, scanned=scanned), [tokens(10), tokens(1)]
    trainer = assert_matches(task, batches, stages=2, schedule="zero-bubble-v", **pins)
    assert trainer.plan.chunks == 2
    assert not any(note.startswith("Several stages read") for note in trainer.plan.notes)
