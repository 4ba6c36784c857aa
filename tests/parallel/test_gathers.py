"""FSDP: what is gathered, when, and in which type."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_matches, plan_for
from tensor_models import language

import meshwright as mw
from meshwright.hardware.targets import Target
from meshwright.ir.trace import flatten
from meshwright.runtime.dry_run import dry_run
from meshwright.task import traced

LAYERS, WIDTH, HIDDEN = 3, 8, 12
FSDP = {"data": 2, "shard": "weights", "regather": True}


def layer(x, weights):
    return x + jnp.tanh(x @ weights["up"] + weights["bias"]) @ weights["down"]


def at(stack, i):
    return jax.tree.map(lambda x: x[i], stack)


def listed(model, x):
    for weights in model:
        x = layer(x, weights)
    return x


def indexed(model, x):
    return listed([at(model, i) for i in range(LAYERS)], x)


def partly_recomputed(x, weights):
    hidden = jax.checkpoint(lambda x: jnp.tanh(x @ weights["up"] + weights["bias"]))(x)
    return x + hidden @ weights["down"], None


MODELS = {
    "listed": listed,
    "indexed": indexed,
    "scanned": lambda model, x: jax.lax.scan(lambda *a: (layer(*a), None), x, model)[0],
    "looped": lambda model, x: jax.lax.fori_loop(0, LAYERS, lambda i, x: layer(x, at(model, i)), x),
    "checkpointed": lambda model, x: jax.lax.scan(partly_recomputed, x, model)[0],
}


def batch(rows=7):
    return np.random.default_rng(rows).normal(size=(rows, WIDTH)).astype(np.float32)


def task_of(name, rows=7, loss=lambda y: jnp.square(y).mean(), **options):
    def init(key):
        shapes = {"up": (WIDTH, HIDDEN), "bias": (HIDDEN,), "down": (HIDDEN, WIDTH)}
        stack = {
            path: jax.random.normal(jax.random.fold_in(key, i), (LAYERS, *shape)) / 4
            for i, (path, shape) in enumerate(shapes.items())
        }
        return [at(stack, i) for i in range(LAYERS)] if name == "listed" else stack

    forward = MODELS[name]
    return mw.Task(init, lambda m, x: loss(forward(m, x)), optax.sgd(0.1), batch(rows), **options)


def collectives(task, plan):
    """How often a step asks for each collective: by its name, and its whole array's type."""
    found = collections.Counter()

    def count(graph, times):
        for op in graph.ops:
            if op.name in ("all_gather", "reduce_scatter", "psum"):
                whole = (op.outputs if op.name == "all_gather" else op.inputs)[0]
                found[op.name, whole.size, str(whole.dtype)] += times
            for body in [flatten(op.params["jaxpr"])] if op.name == "shard_map" else op.bodies:
                count(body, times * op.params.get("length", 1))

    devices = jax.devices()[: plan.devices]
    for program in dry_run(traced(task), plan, devices, Target.of(devices)).programs:
        count(flatten(program.traced.jaxpr), program.calls)
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("remat", ["none", "selective", "full"])
def test_each_layer_is_gathered_narrow_for_each_pass_and_scattered_wide(name, remat):
    task = task_of(name, 8, compute_dtype="bfloat16")
    found = collectives(task, plan_for(task, microbatches=2, remat=remat, **FSDP))
    matrices, size = 2 * LAYERS * 2, WIDTH * HIDDEN
    assert found["reduce_scatter", size, "float32"] == matrices
    # The batch gets no gradient, so the backward pass may not need the very first matrix.
    assert 2 * matrices - 2 <= found["all_gather", size, "bfloat16"] <= 2 * matrices
    assert {key[1:] for key in found if key[1] > HIDDEN} == {(size, "float32"), (size, "bfloat16")}
    assert not found["all_gather", size, "float32"] + found["psum", size, "float32"]


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("listed", {"microbatches": 2}),
        ("indexed", {"remat": "full"}),
        ("looped", {"remat": "selective"}),
        ("checkpointed", {"tensor": 2}),
        ("listed", {"tensor": 2, "stages": 2, "microbatches": 2, "remat": "selective"}),
        ("scanned", {"stages": 2, "microbatches": 3, "schedule": "zero-bubble"}),
    ],
)
def test_it_equals_one_device(name, pins):
    task = task_of(name)
    assert_matches(task, [batch(), batch()], **FSDP | pins)


@pytest.mark.parametrize("name", ["listed", "scanned"])
def test_rows_that_interact_equal_one_device(name):
    task = task_of(name, 8, lambda y: jax.nn.logsumexp(y @ y.T))
    assert_matches(task, [batch(8)], tensor=2, **FSDP)


def test_frozen_weights_are_gathered_and_never_scattered():
    task = dataclasses.replace(task_of("listed", 8), frozen=".*/down")
    found = collectives(task, plan_for(task, microbatches=1, **FSDP))
    assert found["reduce_scatter", WIDTH * HIDDEN, "float32"] == LAYERS
    assert found["all_gather", WIDTH * HIDDEN, "float32"] == 4 * LAYERS - 1


def test_the_tensor_axis_keeps_its_collectives():
    task = language("GPT2")
    pins = {"tensor": 2, "sequence_parallel": True, "microbatches": 1, "remat": "none"}
    plans = (plan_for(task, **pins | each) for each in ({"data": 2, "shard": "none"}, FSDP))
    plain, sharded = (collectives(task, plan) for plan in plans)
    activations = {key: n for key, n in plain.items() if key[0] != "psum"}
    assert activations
    assert all(sharded[key] >= n for key, n in activations.items())
