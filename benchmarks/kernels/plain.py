"""The Llama as a researcher writes it: two einsums and a softmax, and a loss of the full logits."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

import meshwright as mw
from benchmarks.kernels.job import DRAWS, LEARNING_RATE, NORM_EPSILON, ROTARY_BASE, WEIGHT_DECAY

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def init(job):
    draws = jnp.asarray(DRAWS)

    def matrix(offset, shape):
        return draws[(offset + jnp.arange(math.prod(shape))) % len(DRAWS)].reshape(shape)

    return job.weights(matrix, jnp.ones)


def norm(x, scale):
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + NORM_EPSILON)
    return wide.astype(x.dtype) * scale.astype(x.dtype)


def rotate(x):
    _, tokens, _, size = x.shape
    frequencies = ROTARY_BASE ** -(jnp.arange(0, size, 2, dtype=jnp.float32) / size)
    angles = jnp.arange(tokens, dtype=jnp.float32)[:, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention(query, key, value):
    _, tokens, heads, size = query.shape
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) / math.sqrt(size)
    scores = jnp.where(jnp.tril(jnp.ones((tokens, tokens), bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value)


def swiglu(w, x):
    return (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def layer(job, w, x, attend=attention, mlp=swiglu):
    h = norm(x, w["attention_norm"])
    query, key, value = (
        (h @ w[name]).reshape(*x.shape[:2], -1, job.head_size) for name in ("query", "key", "value")
    )
    x += attend(rotate(query), rotate(key), value).reshape(x.shape) @ w["out"]
    return x + mlp(w, norm(x, w["mlp_norm"]))


def loss(job, model, batch, mlp=swiglu):
    inputs, targets = batch
    x = model["table"][inputs]
    for weights in model["layers"]:
        x = layer(job, weights, x, mlp=mlp)
    logits = norm(x, model["norm"]) @ model["table" if job.tied_head else "head"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)
    return losses.mean()


def task(job):
    own, dtype = functools.partial(loss, job), None if job.dtype == "float32" else job.dtype
    return mw.Task(lambda: init(job), own, OPTIMIZER, job.batch(), compute_dtype=dtype)
