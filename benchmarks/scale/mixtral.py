"""Mixtral, with its mixture of experts in each of the four ways that people write one."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import optax
from jax import lax

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import DRAWS, LLAMA_3_8B, Job

EXPERTS, TOP = 8, 2
MIXTRAL_8X7B = dataclasses.replace(LLAMA_3_8B, vocabulary=32000, tokens=4096)
SMALL = Job(
    vocabulary=2048,
    width=256,
    mlp_width=896,
    layers=4,
    heads=4,
    key_heads=2,
    tied_head=False,
    tokens=128,
    rows=16,
    dtype="float32",
)


def weights(job, matrix, ones):
    """A Llama's, with a stack of experts and a router in place of each MLP."""
    model = job.weights(lambda *given: functools.partial(matrix, *given), ones)
    for number, layer in enumerate(model["layers"]):
        for name in ("gate", "up", "down"):
            offset, shape = layer[name].args
            layer[name] = functools.partial(matrix, offset, (EXPERTS, *shape))
        layer["router"] = functools.partial(matrix, 31 * number, (job.width, EXPERTS))
    return jax.tree.map(lambda x: x() if isinstance(x, functools.partial) else x, model)


def init(job):
    draws = jnp.asarray(DRAWS)

    def matrix(offset, shape):
        return draws[(offset + jnp.arange(math.prod(shape))) % len(DRAWS)].reshape(shape)

    return weights(job, matrix, jnp.ones)


def route(w, x):
    gates, ids = lax.top_k(jax.nn.softmax((x @ w["router"]).astype(jnp.float32)), TOP)
    return (gates / gates.sum(-1, keepdims=True)).astype(x.dtype), ids


def dense(w, x):
    gates, ids = route(w, x)
    gate, up = (jnp.einsum("bsd,edf->bsef", x, w[name]) for name in ("gate", "up"))
    each = jnp.einsum("bsef,efd->bsed", jax.nn.silu(gate) * up, w["down"])
    weights = (jax.nn.one_hot(ids, EXPERTS, dtype=x.dtype) * gates[..., None]).sum(2)
    return jnp.einsum("bse,bsed->bsd", weights, each)


def one_hot(w, x):
    (rows, tokens, _), (gates, ids) = x.shape, route(w, x)
    chosen = jax.nn.one_hot(ids, EXPERTS, dtype=jnp.int32)
    places = jnp.cumsum(chosen.reshape(rows, -1, EXPERTS), 1).reshape(chosen.shape) * chosen - 1
    slots = jax.nn.one_hot(places, int(1.25 * tokens * TOP / EXPERTS), dtype=x.dtype)
    sent = jnp.einsum("bskec,bsd->becd", slots, x)
    gate, up = (jnp.einsum("becd,edf->becf", sent, w[name]) for name in ("gate", "up"))
    each = jnp.einsum("becf,efd->becd", jax.nn.silu(gate) * up, w["down"])
    return jnp.einsum("bsec,becd->bsd", jnp.einsum("bskec,bsk->bsec", slots, gates), each)


def ragged(w, x):
    tokens = x.reshape(-1, x.shape[-1])
    gates, ids = route(w, tokens)
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=EXPERTS)
    rows = tokens[order // TOP]
    gate, up = (lax.ragged_dot(rows, w[name], sizes) for name in ("gate", "up"))
    each = lax.ragged_dot(jax.nn.silu(gate) * up, w["down"], sizes)[jnp.argsort(order)]
    return jnp.einsum("tk,tkd->td", gates, each.reshape(*ids.shape, -1)).reshape(x.shape)


def picked(w, x):
    gates, ids = route(w, x)
    gate, up = (jnp.einsum("bsd,bskdf->bskf", x, w[name][ids]) for name in ("gate", "up"))
    each = jnp.einsum("bskf,bskfd->bskd", jax.nn.silu(gate) * up, w["down"][ids])
    return jnp.einsum("bsk,bskd->bsd", gates, each)


FORMS = {form.__name__: form for form in (dense, one_hot, ragged, picked)}


def task(job, form):
    dtype = None if job.dtype == "float32" else job.dtype
    loss = functools.partial(plain.loss, job, mlp=form)
    return mw.Task(lambda: init(job), loss, plain.OPTIMIZER, job.batch(), compute_dtype=dtype)


def plain_step(job, form):
    """A function that takes a step in plain JAX, and returns its loss."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model, slots, batch):
        loss, gradients = jax.value_and_grad(lambda m: plain.loss(job, m, batch, form))(model)
        updates, slots = plain.OPTIMIZER.update(gradients, slots, model)
        return optax.apply_updates(model, updates), slots, loss

    model, batch = init(job), job.batch()
    state = model, plain.OPTIMIZER.init(model)

    def run():
        nonlocal state
        *state, loss = jax.block_until_ready(step(*state, batch))
        return float(loss)

    return run
