"""The counting rules, against figures worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from flax import nnx
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import meshwright as mw
from meshwright import Spec
from meshwright.cost.rules import flops, matmul_flops
from meshwright.ir.trace import trace

b, s, n = sympy.symbols("b s n")


def cost_of(fn, *shapes, **weights):
    """`fn(*weights, *inputs)`, with weights of these shapes."""
    return mw.analyze(
        lambda: {name: jnp.zeros(shape) for name, shape in weights.items()},
        *map(Spec, shapes),
        call=lambda model, *inputs: fn(*(model[name] for name in weights), *inputs),
    )


def scanned(stack, x):
    return lax.scan(lambda x, w: (x @ w, None), x, stack)[0]


def test_a_scan_counts_its_length():
    assert cost_of(scanned, (2, 4), w=(3, 4, 4)).matmul_flops == 192
    cost = mw.analyze(lambda n: jnp.zeros((n, 4, 4)), Spec((2, 4)), call=scanned)
    assert (cost.matmul_flops, cost.backward.matmul_flops) == (64 * n, 128 * n)


def test_concrete_callers_get_integers_and_one_step_of_a_while_loop():
    def loop(w, x):
        return [lax.while_loop(lambda x: x[0, 0] < 1, lambda x: jnp.tanh(scanned(w, x)), x)]

    (op,) = trace(loop, [Spec((3, 4, 4)), Spec((2, 4))]).ops
    assert (matmul_flops(op), flops(op)) == (192, 192 + 8 + 1)


def by_hand(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


@pytest.mark.parametrize("attention", [by_hand, jax.nn.dot_product_attention])
def test_attention(attention):
    cost = cost_of(attention, *[(1, "s", 2, 8)] * 3)
    assert [cost.at(s=length).matmul_flops for length in (4, 8)] == [1024, 4096]


def test_an_lstm_and_a_loop_over_its_cell():
    def loop(cell, x):
        carry = (jnp.zeros((1, 3)),) * 2
        for step in range(4):
            carry, _ = cell(carry, x[:, step])
        return carry

    def cell():
        return nnx.LSTMCell(2, 3, rngs=nnx.Rngs(0))

    assert mw.analyze(cell, Spec((1, 4, 2)), call=loop).matmul_flops == 480
    assert mw.analyze(lambda: nnx.RNN(cell()), Spec((1, 4, 2))).matmul_flops == 480


def test_a_tied_weight_counts_once():
    cost = mw.analyze(
        lambda: nnx.Embed(10, 4, rngs=nnx.Rngs(0)),
        Spec((3,), "int32"),
        call=lambda embed, ids: embed.attend(embed(ids)),
    )
    assert (cost.parameters, cost.matmul_flops) == (40, 240)


@pytest.mark.parametrize(
    ("layer", "channels", "options", "side", "expected"),
    [
        (nnx.ConvTranspose, (2, 1, (2, 2)), {"strides": 2}, 3, 144),
        (nnx.ConvTranspose, (2, 1, (3, 3)), {"padding": "VALID"}, 3, 324),
        (nnx.Conv, (4, 4, (3, 3)), {"feature_group_count": 4, "padding": "VALID"}, 5, 648),
        (nnx.Conv, (4, 6, (3, 3)), {"feature_group_count": 2, "strides": 2}, 5, 1944),
        (nnx.Conv, (1, 2, (3, 3)), {"kernel_dilation": 2, "padding": "VALID"}, 7, 324),
        (nnx.Conv, (1, 2, (3, 3)), {"strides": 2}, 2, 36),
    ],
)
def test_convolutions_and_their_gradients(layer, channels, options, side, expected):
    def init():
        return layer(*channels, **options, use_bias=False, rngs=nnx.Rngs(0))

    shape = (1, side, side, channels[0])
    cost = mw.analyze(init, Spec(shape))
    assert (cost.matmul_flops, cost.backward.matmul_flops) == (expected, expected)
    # The convolutions that JAX writes for the two gradients count the same.
    gradients = trace(
        lambda x: jax.tree.leaves(jax.grad(lambda m, x: m(x).sum(), (0, 1))(init(), x)),
        [Spec(shape)],
    )
    assert [*filter(None, map(matmul_flops, gradients.ops))] == [expected] * 3


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x.T.reshape(-1)[1:].astype("bfloat16"), 0),
        (lambda x: jnp.concatenate([x, jnp.pad(x, ((1, 1), (0, 0)))]), 0),
        (lambda x: jnp.exp(x) + 1, 16 * b),
        (lambda x: x.sum(0), 8 * b),
        (lambda x: lax.cumsum(x, 1), 8 * b),
        (lambda x: lax.sort(x), 24 * b),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 2), "VALID"), 8 * b),
        (lambda x: (x * 2, jnp.exp(x))[0], 8 * b),
    ],
)
def test_elements(fn, expected):
    cost = cost_of(fn, ("b", 8))
    assert (cost.matmul_flops, cost.flops, cost.notes) == (0, expected, ())


def test_grouped_matmuls():
    def experts(w, x):
        return lax.ragged_dot(x, w, jnp.array([2, 1, 3]))

    cost = cost_of(experts, (6, 4), w=(3, 4, 5))
    assert (cost.matmul_flops, cost.backward.matmul_flops, cost.notes) == (240, 240, ())


def test_a_cond_takes_the_dearer_branch():
    def either(w, x):
        return lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w @ w)

    cost = cost_of(either, ("b", 4), w=(4, 4))
    assert (cost.matmul_flops, cost.backward.matmul_flops) == (64 * b, 96 * b)


def test_the_dearer_branch_may_depend_on_the_sizes():
    def either(x):
        return lax.cond(x[0, 0] > 0, lambda: (x @ x.T).sum(), lambda: (x.T @ x).sum())

    cost = cost_of(either, ("b", "s"))
    assert cost.at(b=2, s=5).matmul_flops == cost.at(b=5, s=2).matmul_flops == 100


def test_a_while_loop_gets_a_symbol():
    def settle(w, x):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)

    cost = cost_of(settle, (2, 4), w=(4, 4))
    assert cost.matmul_flops == 64 * sympy.Symbol("trips")
    assert cost.at(trips=0).matmul_flops == 0
    assert "'trips'" in cost.notes[0]
    assert "test_rules.py" in cost.notes[0]


def test_a_custom_derivative_counts_its_own_rule():
    @jax.custom_vjp
    def product(w, x):
        return x @ w

    product.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g @ r[0] @ r[0], g))
    cost = cost_of(product, (2, 4), w=(4, 4))
    assert (cost.matmul_flops, cost.backward.matmul_flops) == (64, 64 + 2 * 128)
    assert cost.activation_bytes == 32


def test_shard_map_counts_all_its_devices():
    split = jax.shard_map(
        lambda w, x: lax.psum(x @ w, "data"),
        mesh=mw.mesh(data=4, tensor=2),
        in_specs=(P("data"), P(None, "data")),
        out_specs=P(),
        axis_names={"data"},
    )
    cost = cost_of(split, (2, 8), w=(8, 3))
    assert (cost.matmul_flops, cost.backward.matmul_flops, cost.notes) == (96, 96, ())


def test_a_kernel_gives_its_estimate_or_is_listed():
    def kernel(x, estimate=None):
        def body(x, out):
            out[...] = x[...] * 2

        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(body, out_shape=shape, cost_estimate=estimate, interpret=True)(x)

    estimate = pallas.CostEstimate(flops=77, transcendentals=0, bytes_accessed=0)
    known, unknown = cost_of(lambda x: kernel(x, estimate), (8,)), cost_of(kernel, (8,))
    assert (known.flops, known.notes) == (77, ())
    assert "'pallas_call'" in unknown.notes[0]


def test_what_cannot_be_counted_is_listed_for_both_passes():
    def outside(w, x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((2, 4), "float32"), x @ w)

    cost = cost_of(outside, (2, 4), w=(4, 4))
    assert ["'pure_callback'" in note for note in cost.notes] == [True, True]
    assert cost.backward.matmul_flops == 64
