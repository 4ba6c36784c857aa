"""`mw.lora` against a plain loop that merges each adapter into its weight."""

import dataclasses
import functools

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import close, plan_for
from toys import language_task, tokens

import meshwright as mw
from meshwright.task import traced

RATE, RANDOM = 0.1, np.random.default_rng(0)
POINTS = {"x": RANDOM.normal(size=(8, 4)).astype("float32"), "y": np.ones((8, 2), "float32")}
FSDP = {"data": 2, "shard": "weights", "regather": True}


def task_of(init, call=lambda model, x: model(x), **options):
    def loss(model, batch):
        return jnp.square(call(model, batch["x"]) - batch["y"]).mean()

    return mw.Task(init, loss, optax.sgd(RATE), POINTS, **options)


def weights(**shapes):
    random = np.random.default_rng(1)
    return lambda: {k: jnp.asarray(random.normal(size=x) / 2, "float32") for k, x in shapes.items()}


def assert_adapts(task, batch, expected, targets=None, **pins):
    """One step from random factors. `expected` has the einsum that merges each weight's."""
    adapted = mw.lora(task, 2, targets, alpha=3)
    trainer, model = mw.Trainer(adapted, plan_for(adapted, **pins)), traced(task).base_model
    names = [f"{path}_lora_{x}" for path in expected for x in "ab"]
    assert sorted(trainer.variables.keys() - model.shapes.keys()) == sorted(names)
    factors = {
        k: RANDOM.normal(size=trainer.variables[k].shape).astype("float32") / 3 for k in names
    }
    trainer.assign(factors)
    base = {path: np.asarray(trainer.variables[path]) for path in model.shapes}

    def merged(own):
        each = ((p, x, own[f"{p}_lora_a"], own[f"{p}_lora_b"]) for p, x in expected.items())
        return base | {p: base[p] + 1.5 * jnp.einsum(x, a, b) for p, x, a, b in each}

    def loss(own):
        found, _ = model.frame.call(merged(own), lambda m: task.loss(m, batch), True, expected)
        return found[0] if isinstance(found, tuple) else found

    value, gradients = jax.jit(jax.value_and_grad(loss))(factors)
    close(trainer.step(batch).loss, value)
    stepped = {k: factors[k] - RATE * gradients[k] for k in names}
    for path, array in (base | stepped).items():
        close(trainer.variables[path], array, path)
    result = jax.tree.leaves(trainer.model()) if isinstance(trainer.model(), dict) else ()
    for found, array in zip(result, jax.tree.leaves(merged(stepped)), strict=False):
        close(found, array)


PLAIN, FLIPPED, STACKED = "ir,or->io", "ir,or->oi", "sir,sor->sio"


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = jnp.tanh(linen.DenseGeneral((2, 3))(x))
        return linen.Dense(2)(jnp.tanh(linen.DenseGeneral(5, (-2, -1))(x)))


def sequential():
    layers = [keras.Input((4,)), keras.layers.Dense(6, "tanh", name="a")]
    return keras.Sequential([*layers, keras.layers.Dense(2, name="b")], name="net")


def test_linen():
    task = task_of(lambda key: Linen().init(key, POINTS["x"]), Linen().apply)
    kernels = {"0": "ir,hkr->ihk", "1": "hkr,or->hko"}
    assert_adapts(task, POINTS, {f"params/DenseGeneral_{n}/kernel": x for n, x in kernels.items()})


def test_equinox():
    task = task_of(lambda key: eqx.nn.MLP(4, 2, 6, 2, key=key), lambda m, x: jax.vmap(m)(x))
    assert_adapts(task, POINTS, {f"layers/{n}/weight": FLIPPED for n in range(2)}, data=2)


def test_keras():
    task = task_of(sequential)
    (path,) = (p for p in traced(task).trained if p.endswith("a/kernel"))
    assert_adapts(task, POINTS, {path: PLAIN}, data=2, microbatches=2)


def views(w, x):
    first, second = jnp.split(w["joined"], 2, 1)
    x = jnp.tanh(x @ first) * (x @ second)
    x = jnp.einsum("bi,ihk->bhk", x, w["heads"].T.reshape(3, 2, 2)).reshape(len(x), 4)
    x = jax.lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ w["stack"][i]) @ w["shared"], x)
    x = jax.lax.cond(w["head"].sum() > 99, lambda: x, lambda: jnp.tanh(x @ w["stack"][2]))
    return x @ w["head"]


def test_weights_that_are_split_transposed_indexed_and_looped_over():
    init = weights(head=(4, 2), heads=(4, 3), joined=(4, 6), shared=(4, 4), stack=(3, 4, 4))
    expected = {"joined": PLAIN, "heads": FLIPPED, "stack": STACKED, "shared": PLAIN}
    assert_adapts(task_of(init, views), POINTS, expected)


@pytest.mark.parametrize(
    ("scanned", "pins"),
    [
        (False, {"data": 2, "tensor": 2, "remat": "full"}),
        (False, {"stages": 2, "microbatches": 2, "schedule": "zero-bubble"}),
        (True, FSDP | {"stages": 2, "microbatches": 2}),
    ],
)
def test_every_plan(scanned, pins):
    task = language_task(scanned=scanned, optimizer=optax.sgd(RATE))
    kernels = [p for p in traced(task).trained if p.startswith("blocks") and p.endswith("kernel")]
    assert_adapts(task, tokens(8), dict.fromkeys(kernels, STACKED if scanned else PLAIN), **pins)


def test_a_step_has_no_array_of_a_frozen_matrix_s_shape_but_the_matrix(compiled_step):
    task = mw.lora(task_of(weights(a=(4, 37), b=(37, 2)), lambda w, x: x @ w["a"] @ w["b"]), 3)
    text = compiled_step(task, plan_for(task), optimised=False)
    assert not [x for x in text.splitlines() if " = " in x and x.endswith("tensor<4x37xf32>")]
    assert "tensor<4x37xf32>" in text


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_frozen_matrix_is_held_in_the_compute_type_only_if_that_loses_nothing(stored, tmp_path):
    config = mw.models.LlamaConfig(vocabulary=16, width=8, mlp_width=8, layers=1, heads=2)
    mw.models.save(mw.models.Llama(config, rngs=nnx.Rngs(0)), tmp_path, stored)
    init, ids = functools.partial(mw.models.load, tmp_path), np.arange(8).reshape(2, 4)
    task = mw.Task(init, lambda m, x: m(x).mean(), optax.sgd(1), ids, compute_dtype="bfloat16")
    trainer = mw.Trainer(mw.lora(task, 2), mw.Plan())
    assert trainer.variables["blocks/0/mlp/up/kernel"].dtype == stored
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        *(nnx.state(x) for x in (trainer.model(), init())),
    )


def test_what_the_task_froze_gets_no_adapter_unless_it_is_named():
    task = dataclasses.replace(language_task(), frozen="blocks/0/.*")
    assert {path[:8] for path in mw.lora(task, 2).adapters.roles} == {"blocks/1"}
    assert {path[:8] for path in mw.lora(task, 2, "blocks/0/.*").adapters.roles} == {"blocks/0"}


def test_verify_compares_with_the_merged_model():
    task = mw.lora(language_task(), 2)
    assert mw.verify(task, plan_for(task, data=2), tokens(8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "rank=0"),
        ((2, "embed/.*"), "'embed/embedding' cannot have an adapter, because it is looked up"),
        ((2, ".*/bias"), "no matmul reads it"),
        ((2, "nothing"), "matches nothing"),
        ((2, None, 0), "alpha=0"),
    ],
)
def test_what_cannot_be_adapted_is_named(arguments, message):
    with pytest.raises(mw.Error, match=message):
        mw.lora(language_task(), *arguments)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w, x: jnp.tanh(x @ w / jnp.linalg.norm(w)).mean(), "it is read by div"),
        (lambda w, x: ((x @ w).mean(), {"shown": 2 * w}), "it is returned"),
    ],
)
def test_a_weight_that_is_needed_merged_gets_no_adapter(loss, message):
    task = mw.Task(weights(w=(4, 2)), lambda m, x: loss(m["w"], x), optax.sgd(1), POINTS["x"])
    with pytest.raises(mw.Error, match=message):
        mw.lora(task, 1, "w")
