"""Low-rank adapters follow their base weights over the tensor axis."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, plan_for
from tensor_models import WIDTH, attend, function_task, signals, split_dims, text

import meshwright as mw

RANK = 8
MEGATRON = {"q": 1, "k": 1, "v": 1, "o": 0, "up": 1, "down": 0}
BASES = dict.fromkeys("qo", (WIDTH, WIDTH)) | dict.fromkeys("kv", (WIDTH, 8))
BASES |= {"up": (WIDTH, 32), "down": (32, WIDTH)}


def dropped(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape[1:]), x / 0.9, 0)


FORMS = {
    "none": lambda x, w, a, b: x @ w,
    "beside": lambda x, w, a, b: x @ w + (x @ a) @ b,
    "merged": lambda x, w, a, b: x @ (w + a @ b),
    "product": lambda x, w, a, b: x @ w + x @ (0.5 * a @ b),
    "first": lambda x, w, a, b: (0.5 * (dropped(x) @ a)) @ b + x @ w,
    "transposed": lambda x, w, a, b: x @ (w.T + 0.5 * b.T @ a.T).T,
}


def block(form, rank=RANK, frozen=()):
    def fn(w, x):
        def linear(x, name):
            return FORMS[form](x, w[name], w.get(f"{name}_a"), w.get(f"{name}_b"))

        x = x * w["scale"]
        x = x + linear(attend(*(linear(x, name) for name in "qkv"), 4), "o")
        return x + linear(jnp.tanh(linear(x, "up")), "down")

    shapes = {"scale": (WIDTH,), **BASES}
    for name, (inputs, outputs) in BASES.items() if form != "none" else ():
        shapes |= {f"{name}_a": (inputs, rank), f"{name}_b": (rank, outputs)}
    return dataclasses.replace(function_task(fn, **shapes), frozen=frozen)


def with_adapters(dims):
    return dims | {f"{name}_{'ab'[dim]}": dim for name, dim in dims.items()}


@pytest.mark.parametrize("form", [*FORMS][1:])
@pytest.mark.parametrize(("rank", "frozen"), [(RANK, ()), (RANK, [*BASES]), (1, ())])
def test_adapters_are_split_as_their_base_weights_are(form, rank, frozen):
    assert split_dims(block(form, rank, frozen)) == with_adapters(MEGATRON)


@pytest.mark.parametrize("form", ["beside", "merged"])
def test_adapters_of_a_base_weight_that_stays_whole_stay_whole(form):
    unshared = {name: dim for name, dim in MEGATRON.items() if name not in "kv"}
    assert split_dims(block(form), 4) == with_adapters(unshared)
    found = split_dims(block(form), pinned={"up|down": P()})
    assert found == with_adapters({name: MEGATRON[name] for name in "qkvo"})


def test_adapters_of_a_constant_stay_whole():
    base = np.ones((WIDTH, WIDTH), np.float32)
    shapes = {"a": (WIDTH, RANK), "b": (RANK, WIDTH)}
    assert split_dims(function_task(lambda w, x: x @ base + x @ w["a"] @ w["b"], **shapes)) == {}


def test_two_factors_with_no_base_weight_are_a_pair_of_their_own():
    shapes = {"a": (WIDTH, 32), "b": (32, WIDTH)}
    assert split_dims(function_task(lambda w, x: x @ w["a"] @ w["b"], **shapes)) == {"a": 1, "b": 0}


def test_an_embeddings_adapter_follows_its_table():
    def loss(w, batch):
        return jnp.square(w["table"][batch["inputs"]] + w["a"][batch["inputs"]] @ w["b"]).mean()

    shapes = {"table": (32, WIDTH), "a": (32, RANK), "b": (RANK, WIDTH)}
    task = mw.Task(lambda: {p: jnp.ones(s) for p, s in shapes.items()}, loss, optax.sgd(1), text())
    assert split_dims(task) == {"table": 0, "a": 0}


def test_flaxs_adapters_in_a_scan():
    def init():
        def pair(rngs):
            sizes = [(WIDTH, 32), (32, WIDTH)]
            return nnx.List([nnx.LoRALinear(*n, lora_rank=RANK, rngs=rngs) for n in sizes])

        return nnx.vmap(lambda key: pair(nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))

    def loss(model, batch):
        layers = nnx.scan(lambda x, pair: x + pair[1](nnx.gelu(pair[0](x))), out_axes=nnx.Carry)
        return layers(batch["x"], model).mean()

    expected = {"0/kernel": 2, "0/bias": 1, "0/lora/lora_b": 2, "1/kernel": 1, "1/lora/lora_a": 1}
    assert split_dims(mw.Task(init, loss, optax.sgd(1), signals())) == expected


@pytest.mark.parametrize("form", ["beside", "merged"])
@pytest.mark.parametrize("frozen", [(), [*BASES]])
def test_adapters_add_no_collective_to_the_compiled_step(form, frozen, compiled_step):
    def collectives(task):
        program = compiled_step(task, plan_for(task, tensor=2))
        return re.findall(r" (all-\w+|reduce-scatter|collective-permute)[\w-]*\(", program)

    assert collectives(block(form, frozen=frozen)) == collectives(block("none"))


@pytest.mark.parametrize(
    ("form", "pins"), [("beside", {"sequence_parallel": True}), ("merged", {"data": 2})]
)
def test_adapters_equal_one_device(form, pins):
    task = block(form)
    assert_matches(task, [task.batch], tensor=2, **pins)
