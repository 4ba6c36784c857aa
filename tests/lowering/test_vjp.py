import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.ir.interpreter import Interpreter
from meshwright.ir.trace import differentiate, trace
from meshwright.lowering.loops import with_lean_loops
from meshwright.lowering.vjp import Passes

ROWS, WIDTH, HIDDEN = 5, 4, 16
RANDOM = np.random.default_rng(0)
ARGS = [
    RANDOM.normal(size=shape).astype(np.float32)
    for shape in ((WIDTH, HIDDEN), (HIDDEN, WIDTH), (ROWS, WIDTH))
]
MIDDLES = {
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "standardize": jax.nn.standardize,
    "softmax": jax.nn.softmax,
    "maximum": lambda h: h - (h * 0.5 + 0.1).max(-1, keepdims=True),
    "rounded": lambda h: h * jnp.floor(h * 0.3 + 0.1),
}


def passes_of(middle):
    def layer(up, down, x):
        return [middle(x @ up) @ down]

    return layer, Passes(*differentiate(layer, ARGS, [2, 0, 1]), outputs=1, fixed=2, early=1)


@pytest.mark.parametrize("name", MIDDLES)
def test_the_backward_pass_and_its_halves_give_the_gradients(name):
    (layer, passes), run = passes_of(MIDDLES[name]), Interpreter()
    (out,), pull = jax.vjp(layer, *ARGS)
    up, down, x = pull([out])
    given = [*ARGS[:2], *run(passes.forward, ARGS)[1:], out]
    early, *handed = run(passes.halves[0], given)
    for found in run(passes.backward, given), [early, *run(passes.halves[1], [*given, *handed])]:
        for pair in zip(found, (x, up, down), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["gelu", "silu", "standardize", "softmax"])
def test_one_wide_array_is_saved_and_no_matmul_runs_twice(name):
    _, passes = passes_of(MIDDLES[name])
    assert [value.shape for value in passes.forward.outputs].count((ROWS, HIDDEN)) == 1
    assert [op.name for op in passes.backward.ops].count("dot_general") == 4


@pytest.mark.parametrize(("name", "primitive"), [("maximum", "eq"), ("rounded", "floor")])
def test_what_magnifies_rounding_is_never_derived_again(name, primitive):
    _, passes = passes_of(MIDDLES[name])
    assert primitive in [op.name for op in passes.forward.ops]
    assert primitive not in [op.name for op in passes.backward.ops]


@pytest.mark.parametrize("name", MIDDLES)
def test_a_scan_stacks_few_wide_arrays_and_keeps_its_gradient(name):
    def stack(ups, downs, x):
        def step(x, weights):
            return x + MIDDLES[name](x @ weights[0]) @ weights[1] / HIDDEN, None

        return [jax.lax.scan(step, x, (ups, downs))[0].sum()]

    args = [np.stack([ARGS[0], -ARGS[0]]), np.stack([ARGS[1]] * 2), ARGS[2]]
    lean = Interpreter().function(with_lean_loops(trace(stack, args, differentiable=True)))
    forward, backward = differentiate(lean, args, [0, 1, 2])
    wide = [v for v in forward.outputs if (v.shape, v.dtype) == ((2, ROWS, HIDDEN), np.float32)]
    assert len(wide) == (2 if name == "rounded" else 1)
    assert not {"eq", "floor"} & {op.name for op in backward.walk()}
    found, expected = (jax.grad(lambda x, f=f: f(*x)[0])(args) for f in (lean, stack))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)


def test_a_residual_stream_is_kept_and_not_added_up_again():
    def layers(up, down, x):
        for _ in range(3):
            x = x + jnp.tanh(x @ up) @ down
        return [x]

    passes = Passes(*differentiate(layers, ARGS, [2, 0, 1]), outputs=1, fixed=2, early=1)
    made = passes.forward.producers()
    narrow = [v for v in passes.forward.outputs[1:] if v.shape == (ROWS, WIDTH) and v in made]
    assert [made[value].name for value in narrow] == ["add", "add"]
