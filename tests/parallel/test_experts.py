"""Experts that tokens pick from a stack are split along their hidden width."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_matches, plan_for
from tensor_models import WIDTH, function_task, split_dims, text, traffic

import meshwright as mw

EXPERTS = 4


def indexed(w, x, ids):
    hidden = jnp.tanh(jnp.einsum("bsd,bsdh->bsh", x, w["up"][ids]) + w["bias"][ids])
    return jnp.einsum("bsh,bshd->bsd", hidden, w["down"][ids]) + w["shift"][ids]


def taken(w, x, ids):
    up, bias, down = (jnp.take(w[name], ids, axis=0) for name in ("up", "bias", "down"))
    hidden = jnp.tanh((x[..., None, :] @ up)[..., 0, :] + bias)
    return (down.mT @ hidden[..., None])[..., 0]


def one_token(w, x, i):
    return jnp.tanh(x @ w["up"][i] + w["bias"][i]) @ w["down"][i]


def mapped(w, x, ids):
    return jax.vmap(jax.vmap(lambda x, i: one_token(w, x, i)))(x, ids)


def looped(w, x, ids):
    tokens = x.reshape(-1, WIDTH), ids.reshape(-1)
    return jax.lax.map(lambda token: one_token(w, *token), tokens).reshape(x.shape)


def top_one(experts):
    def fn(w, x):
        scores = jax.nn.softmax(x @ w["router"])
        return x + scores.max(-1, keepdims=True) * experts(w, x, scores.argmax(-1))

    return fn


def top_two(w, x):
    gates, ids = jax.lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
    hidden = jnp.tanh(jnp.einsum("bsd,bskdh->bskh", x, w["up"][ids]) + w["bias"][ids])
    return jnp.einsum(
        "bsk,bskd->bsd", gates, jnp.einsum("bskh,bskhd->bskd", hidden, w["down"][ids])
    )


def shapes(hidden=24):
    stacks = {"up": (WIDTH, hidden), "bias": (hidden,), "down": (hidden, WIDTH), "shift": (WIDTH,)}
    return {"router": (WIDTH, EXPERTS), **{p: (EXPERTS, *shape) for p, shape in stacks.items()}}


@pytest.mark.parametrize("fn", [*map(top_one, [indexed, taken, mapped, looped]), top_two])
@pytest.mark.parametrize("hidden", [8, 24])
def test_experts_are_split_by_columns_and_then_rows(fn, hidden):
    assert split_dims(function_task(fn, **shapes(hidden))) == {"up": 2, "bias": 1, "down": 1}


def test_an_embedding_before_experts_is_still_one():
    def loss(w, batch):
        x = w["table"][batch["inputs"]]
        return jnp.square(x + indexed(w, x, batch["inputs"] % EXPERTS)).mean()

    sizes = {"table": (32, WIDTH), **shapes()}
    task = mw.Task(lambda: {p: jnp.ones(s) for p, s in sizes.items()}, loss, optax.sgd(1), text())
    assert split_dims(task) == {"table": 0, "up": 2, "bias": 1, "down": 1}


@pytest.mark.parametrize("experts", [indexed, mapped])
def test_picked_experts_send_only_their_summed_result(experts, compiled_step):
    """As written: a routed mixture sends inside a loop, whose trips the text does not tell."""
    task = function_task(lambda w, x: experts(w, x, (x @ w["router"]).argmax(-1)), **shapes())
    sent = traffic(compiled_step(task, plan_for(task, tensor=2, fuse=False)), 2)
    np.testing.assert_allclose(sent["all-reduce"], task.batch["x"].nbytes, rtol=0.02)
    assert set(sent) == {"all-reduce"}


@pytest.mark.parametrize(
    ("fn", "pins"),
    [
        (top_one(indexed), {"data": 2, "microbatches": 2, "remat": "full"}),
        (top_one(looped), {}),
        (top_two, {"sequence_parallel": True}),
        (top_one(mapped), {"data": 2, "shard": "weights", "regather": True}),
    ],
)
def test_split_experts_equal_one_device(fn, pins):
    task = function_task(fn, **shapes())
    trainer = assert_matches(task, [task.batch], tensor=2, **pins)
    assert trainer.variables["up"].addressable_shards[0].data.shape[2] == 12
