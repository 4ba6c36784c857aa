"""Plans with one stage, against one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, close, plan_for
from toys import (
    TENSOR_LAYOUTS,
    language_task,
    linear_task,
    masked_mean,
    points,
    predict,
    squared_error,
    token_losses,
    tokens,
)

import meshwright as mw


def penalised(model, batch):
    losses, logits = token_losses(model, batch)
    penalty = (model.embed.embedding[...] ** 2).sum()
    return losses.mean(where=batch["mask"] > 0) + 0.1 * (logits**2).mean() + 0.01 * penalty


LOSSES = [
    masked_mean,
    penalised,
    lambda model, batch: token_losses(model, batch)[0].mean(),
    lambda model, batch: token_losses(model, batch)[0].sum() / 50,
]


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_equals_one_device(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    data, tensor = pick((1, 1), (2, 1), (8, 1), (2, 2), (4, 2), (1, 4))
    shard, microbatches = pick("none", "optimizer", "weights"), pick(1, 2, 3, 4)
    task = language_task(LOSSES[seed % len(LOSSES)], scanned=pick(False, True))
    even = data * microbatches * pick(1, 2)
    batches = [tokens(even, 1), tokens(even, 2), tokens(pick(1, 7, 19), 3, length=pick(3, 5))]
    layouts = TENSOR_LAYOUTS if tensor > 1 else {}
    if task.init().scanned:
        layouts = {pattern: P(None, *spec) for pattern, spec in layouts.items()}
    assert_matches(
        task,
        batches,
        data=data,
        tensor=tensor,
        layouts=layouts,
        shard=shard,
        regather=shard == "weights" and pick(False, True),
        remat=pick("none", "selective", "full"),
        microbatches=microbatches,
    )


@pytest.mark.parametrize(
    ("rows", "pins"),
    [
        (8, {"data": 2, "tensor": 2, "layouts": TENSOR_LAYOUTS, "microbatches": 1}),
        (8, {"data": 2, "microbatches": 4, "remat": "full"}),
        (7, {"data": 4, "microbatches": 2}),
    ],
)
def test_dropout_draws_the_masks_of_one_device(rows, pins):
    assert_matches(
        language_task(dropout=0.5),
        [tokens(rows, 1), tokens(rows, 2)],
        loop_microbatches=pins["microbatches"],
        weigh=lambda part: part["mask"].sum(),
        **pins,
    )


def test_scanned_layers_draw_the_masks_of_one_device():
    task = language_task(LOSSES[2], dropout=0.5, scanned=True)
    assert_matches(task, [tokens(8)] * 2, data=2, microbatches=2, loop_microbatches=2, remat="full")


@pytest.mark.parametrize(
    "noise",
    [
        lambda key, n: jax.random.normal(key, (n, 3)),
        lambda key, n: jax.random.uniform(key, (3, n), jnp.bfloat16).T,
        lambda key, n: jax.vmap(lambda k: jax.random.normal(k, (3,)))(jax.random.split(key, n)),
    ],
)
def test_the_loss_gets_the_key_of_its_step_and_microbatch(noise):
    def loss(params, batch, key, training):
        return ((predict(params, batch) + training * noise(key, len(batch["x"]))) ** 2).mean()

    task = linear_task(loss, seed=3)
    assert_matches(task, [points(8)] * 2, data=2, microbatches=2, loop_microbatches=2)


class Normalised(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_batch_normalisation_sees_all_replicas(microbatches):
    def loss(model, batch):
        return ((model.norm(model.linear(batch["x"])) - batch["y"]) ** 2).mean()

    task = mw.Task(Normalised, loss, optax.sgd(0.1), points(16))
    pins = {"microbatches": microbatches, "loop_microbatches": microbatches}
    assert_matches(task, [points(16), points(11)], data=4, remat="full", **pins)


def test_state_that_reads_rows_advances_without_making_a_mean_of_means():
    class Counting(nnx.Module):
        def __init__(self):
            self.w, self.rows, self.last = nnx.Param(1.0), nnx.Variable(0), nnx.Variable(0.0)

    def loss(model, batch):
        model.rows[...] += len(batch["x"])
        model.last[...] = batch["x"].mean()
        return (model.w * batch["x"][:, 0]).mean(where=batch["mask"])

    batch = points(7)
    task = mw.Task(Counting, loss, optax.sgd(0.1), batch)
    trainer = mw.Trainer(task, plan_for(task, data=2, microbatches=3))
    close(trainer.step(batch).loss, batch["x"][batch["mask"], 0].mean())
    assert trainer.variables["rows"] == 7
    close(trainer.variables["last"], batch["x"][2::3].mean())


def decays(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(1, 0, 4), 0.9)),
        optax.chain(optax.add_decayed_weights(0.1, decays), optax.sgd(0.1)),
        optax.multi_transform({True: optax.sgd(0.1), False: optax.set_to_zero()}, decays),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.polyak_sgd(),
        optax.contrib.schedule_free_sgd(0.1),
    ],
)
def test_optimizers_behave_as_on_one_device(optimizer):
    batches = [points(8, seed) for seed in range(3)]
    assert_matches(linear_task(optimizer=optimizer), batches, data=4, shard="weights")


@pytest.mark.parametrize("pins", [{}, {"microbatches": 2}, {"shard": "weights"}, {"tensor": 2}])
def test_complex_weights_train_whether_the_loss_reads_them_or_not(pins, default_emitters):
    def init():
        return {name: jnp.full(4, 0.3 + 0.2j) for name in ("read", "unread")}

    def loss(model, batch):
        return jnp.abs(batch * model["read"] + 1j).mean()

    batches = list(np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32"))
    assert_matches(mw.Task(init, loss, optax.sgd(0.1), batches[0]), batches, data=2, **pins)


def test_a_device_holds_its_share_of_weights_and_slots():
    task = language_task(optimizer=optax.adam(0.1))
    trainer = mw.Trainer(task, plan_for(task, data=8, shard="weights"))
    trainer.step(tokens(8))
    arrays = [*trainer.variables.values(), *trainer.slots.values()]
    held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
    assert held <= 1.1 * sum(array.nbytes for array in arrays) / 8


def test_a_step_reuses_the_memory_of_what_it_replaces():
    task = linear_task(optimizer=optax.adam(0.1), frozen="b")
    trainer = mw.Trainer(task, plan_for(task, data=2))
    variables, slots = trainer.variables, trainer.slots
    trainer.step(points(8))
    assert variables["w"].is_deleted()
    assert slots["0/mu/w"].is_deleted()
    assert trainer.variables["b"] is variables["b"]


@pytest.mark.parametrize("shard", ["none", "weights"])
def test_gradients_are_reduced_once_and_outside_the_loop(shard, compiled_step):
    task = language_task(rows=16)
    text = compiled_step(task, plan_for(task, data=4, microbatches=4, shard=shard))
    entry = text[text.index("ENTRY") :]
    collective = r" (all-reduce|reduce-scatter|all-gather)(-start)?\("
    assert " while(" in entry
    assert len(re.findall(collective, text)) == len(re.findall(collective, entry)) > 0


def through_own_shard_map(params, batch):
    mapped = jax.shard_map(jnp.tanh, mesh=mw.mesh(2, data=2, tensor=1), in_specs=P(), out_specs=P())
    return squared_error(params | {"w": mapped(params["w"])}, batch)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (squared_error, None),
        (through_own_shard_map, "a shard_map of its own"),
        (lambda params, batch: jnp.sort(predict(params, batch), 0)[0].sum(), "each other's rows"),
    ],
)
def test_a_note_says_why_gradients_are_reduced_for_each_microbatch(loss, cause):
    def notes(**pins):
        plan = plan_for(linear_task(loss, exact=False), **pins)
        return [note for note in plan.notes if "its own gradient" in note]

    assert [cause in note for note in notes(data=2, microbatches=2)] == [True] * bool(cause)
    assert notes(data=2) == notes(microbatches=2) == []


def test_a_loss_with_its_own_shard_map_equals_one_device():
    assert_matches(
        linear_task(through_own_shard_map), [points(8), points(7)], data=2, microbatches=2
    )


def test_only_full_recomputation_repeats_the_matmuls_by_weights(compiled_step):
    task = language_task(layers=4)
    matmuls = {
        remat: compiled_step(task, plan_for(task, remat=remat), optimised=False).count(
            "dot_general"
        )
        for remat in ("none", "selective", "full")
    }
    assert matmuls["none"] == matmuls["selective"] < matmuls["full"]


def test_an_array_that_the_loss_closes_over_is_not_compiled_in(compiled_step):
    table = np.random.default_rng(0).normal(size=(3, 20_000)).astype(np.float32)
    task = linear_task(lambda p, b: jnp.square(jax.jit(lambda y: y @ table)(predict(p, b))).mean())
    assert len(compiled_step(task, plan_for(task, data=2), optimised=False)) < table.nbytes / 4
    assert_matches(task, [points(8)], data=2, microbatches=2)
