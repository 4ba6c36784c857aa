"""The backward pass, against the graph that JAX traces for the whole gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import meshwright as mw
from meshwright.cost.activations import loss_residuals
from meshwright.cost.rules import flops, matmul_flops
from meshwright.ir.extract import prune
from meshwright.ir.trace import trace
from meshwright.models.attention import Places
from meshwright.models.gpt2 import Block, GPT2Config
from meshwright.task import traced

DOTS = jax.checkpoint_policies.dots_saveable


def layer(w, x):
    return x + jax.nn.gelu(jnp.tanh(x @ w[0]) @ w[1])


def attention(w, x):
    # From JAX 0.12 on, `softmax` has a rule of its own, and is counted without it.
    return jnp.exp(jax.nn.log_softmax((x @ w[0]) @ (x @ w[1]).T)) @ x


MODELS = {
    "plain": lambda w, x: layer(w, layer(w, x)),
    "attention": attention,
    "stopped": lambda w, x: lax.stop_gradient(layer(w, x)) @ w[1],
    "recomputed": lambda w, x: jax.checkpoint(layer)(w, layer(w, x)),
    "policy": lambda w, x: jax.checkpoint(layer, policy=DOTS)(w, x),
    "nested": jax.checkpoint(lambda w, x: layer(w, jax.checkpoint(layer)(w, x))),
    "scan": lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0],
    "recomputed steps": lambda w, x: lax.scan(
        jax.checkpoint(lambda x, _: (layer(w, x), None)), x, length=3
    )[0],
    "custom": lambda w, x: jax.nn.relu(jax.nn.softplus(x @ w[0]) @ w[1]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_backward_pass_is_that_of_the_whole_gradient(name):
    model, w, x = MODELS[name], np.zeros((2, 16, 16), "float32"), np.zeros((8, 16), "float32")

    def both(w, x, cotangent):
        y, pull = jax.vjp(lambda w: model(w, x), w)
        return [y, *pull(cotangent)]

    ops = prune(trace(both, [w, x, x])).ops
    cost = mw.analyze(lambda: w, x, call=model)
    assert cost.matmul_flops + cost.backward.matmul_flops == sum(map(matmul_flops, ops))
    assert cost.flops + cost.backward.flops == sum(map(flops, ops))


def kept(fn, rows="b"):
    cost = mw.analyze(lambda: jnp.zeros((2, 16, 16)), mw.Spec((rows, 16)), call=fn)
    return cost.at(b=1).activation_bytes / (4 * 16)


@pytest.mark.parametrize(
    ("fn", "arrays"),
    [
        (lambda w, x: x @ w[0], 1),
        (lambda w, x: x @ w[0] + x.reshape(-1, 16) @ w[1], 1),
        (lambda w, x: jax.nn.gelu(x @ w[0]) @ w[1], 3),
        (lambda w, x: jax.nn.gelu(x @ w[0], approximate=False) @ w[1], 3),
        (lambda w, x: jax.nn.relu(x @ w[0]) @ w[1], 2.25),
        (jax.checkpoint(layer), 1),
        (MODELS["policy"], 3),
        (MODELS["scan"], 4),
        (MODELS["recomputed steps"], 3),
    ],
)
def test_what_is_kept(fn, arrays):
    assert kept(fn) == arrays


@pytest.mark.parametrize(("s", "h", "a"), [(2048, 12288, 96), (128, 1024, 16), (4096, 768, 12)])
def test_the_layer_of_korthikanti_et_al(s, h, a):
    def init():
        block = Block(GPT2Config(width=h, heads=a, dropout=0.1), rngs=nnx.Rngs(0))
        weights = nnx.state(block, nnx.Param)
        nnx.update(block, jax.tree.map(lambda w: w.astype("bfloat16"), weights))
        return block

    def call(block, x):
        return block(x, Places(jnp.arange(x.shape[1])), 0)

    cost = mw.analyze(init, mw.Spec(("b", "s", h), "bfloat16"), call=call).at(b=4, s=s)
    assert cost.activation_bytes == pytest.approx(s * 4 * h * (34 + 5 * a * s / h), rel=0.01)


def test_the_same_layer_written_by_hand():
    h, heads, s = 1024, 16, 128

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def drop(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape) / 0.9

    def block(w, x):
        qkv = (norm(x) * w["scale"]) @ w["qkv"]
        q, k, v = (t.reshape(s, heads, -1).swapaxes(0, 1) for t in jnp.split(qkv, 3, -1))
        mixed = drop(jax.nn.softmax(q @ k.mT / 8)) @ v
        x = x + drop(mixed.swapaxes(0, 1).reshape(s, h) @ w["out"])
        return x + drop(jax.nn.gelu((norm(x) * w["scale"]) @ w["up"], False) @ w["down"])

    shapes = {"scale": h, "qkv": (h, 3 * h), "out": (h, h), "up": (h, 4 * h), "down": (4 * h, h)}
    cost = mw.analyze(
        lambda: {name: jnp.zeros(shape, "bfloat16") for name, shape in shapes.items()},
        mw.Spec((s, h), "bfloat16"),
        call=block,
    )
    assert cost.activation_bytes == pytest.approx(s * h * (34 + 5 * heads * s / h), rel=0.01)


def test_a_task_keeps_activations_and_no_casts_of_weights():
    def loss(w, x):
        return (jnp.tanh(x @ w[0]) @ w[1]).sum()

    batch = mw.Spec((8, 16))
    task = mw.Task(
        lambda: jnp.ones((2, 16, 16)), loss, optax.sgd(1), batch, compute_dtype="bfloat16"
    )
    found = loss_residuals(traced(task).loss_graph(traced(task).example, True))
    assert [item.nbytes for item in found] == [2 * 8 * 16] * 2
