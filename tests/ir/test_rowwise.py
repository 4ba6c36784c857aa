"""Opaque kernels: without a promise they keep the batch whole, and with one they are divided."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from oracle import assert_matches, close, plain_loop, plan_for
from toys import points

import meshwright as mw

pytestmark = pytest.mark.timeout(300)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@jax.custom_vjp
def on_host(x, gain):
    """Both passes are callbacks, and the backward one sums the weight's gradient over the rows."""
    return jax.pure_callback(
        lambda x, gain: np.sin(np.asarray(x)) * np.asarray(gain), like(x), x, gain
    )


def on_host_backward(saved, g):
    def gradients(*arrays):
        x, gain, g = map(np.asarray, arrays)
        return g * np.cos(x) * gain, (g * np.sin(x)).sum(0)

    return jax.pure_callback(gradients, tuple(map(like, saved)), *saved, g)


on_host.defvjp(lambda x, gain: (on_host(x, gain), (x, gain)), on_host_backward)


def in_blocks(fn, x):
    """A Pallas kernel whose grid is made from the row count, which must be a multiple of 4."""
    if len(x) % 4:
        raise ValueError("The rows must fill the blocks.")

    def kernel(source, target):
        target[...] = fn(source[...])

    block = pl.BlockSpec((4, x.shape[1]), lambda i: (i, 0))
    options = {"grid": (len(x) // 4,), "in_specs": [block], "out_specs": block, "interpret": True}
    return pl.pallas_call(kernel, like(x), **options)(x)


sine = jax.custom_vjp(lambda x: in_blocks(jnp.sin, x))
sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * in_blocks(jnp.cos, x),))

signs = Primitive("signs")
signs.def_abstract_eval(lambda x, shape: x.update(shape=shape))
mlir.register_lowering(signs, mlir.lower_fun(lambda x, shape: jnp.sign(x).reshape(shape), False))


def signed(x, gain):
    return x * gain * signs.bind(jax.lax.stop_gradient(x), shape=x.shape)


def pivots(x):
    """LAPACK's LU decomposition of each row, as a 2 by 2 matrix."""
    with jax.ensure_compile_time_eval():
        jax.lax.linalg.lu(np.eye(2))  # This loads the library.
    matrices = jax.lax.stop_gradient(x).reshape(-1, 2, 2)
    counts = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((len(x), 2), (len(x),)))
    _, found, _ = jax.ffi.ffi_call("lapack_sgetrf_ffi", (like(matrices), *counts))(matrices)
    return found[:, :1]


def two_layers(kernel, rows=8):
    def init():
        first, second = jax.random.normal(jax.random.key(0), (2, 4, 4)) / 2
        return {"a": {"w": first, "gain": jnp.linspace(1, 2, 4)}, "b": {"w": second}}

    def loss(p, b):
        x = kernel(b["x"] @ p["a"]["w"], p["a"]["gain"])
        return ((jnp.tanh(x @ p["b"]["w"])[:, :3] - b["y"]) ** 2).sum(-1).mean(where=b["mask"])

    return mw.Task(init, loss, optax.sgd(0.1), points(rows))


def assert_divided(task, batch, **pins):
    notes = assert_matches(task, [batch], **pins).plan.notes
    assert not [note for note in notes if "interact" in note]


KERNELS = {
    "callbacks": mw.rowwise(on_host),
    "pallas": lambda x, gain: mw.rowwise(sine)(x) * gain,
    "ffi": lambda x, gain: x * gain * mw.rowwise(pivots)(x),
    "primitive that closes over a weight": lambda x, gain: mw.rowwise(lambda y: signed(y, gain))(x),
    "in a scan, under jit": jax.jit(
        lambda x, gain: jax.lax.scan(
            lambda x, gain: (mw.rowwise(on_host)(x, gain), None), x, jnp.stack([gain, -gain])
        )[0]
    ),
    "tokens, time major": lambda x, gain: (
        mw.rowwise(sine)(jnp.stack([x, x * gain]).reshape(-1, 4)).reshape(2, -1, 4).prod(0)
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_vouched_kernel_runs_on_each_replicas_rows_of_each_microbatch(name):
    # The replicas get two rows and then one, and some of those are padding.
    assert_divided(two_layers(KERNELS[name]), points(8), data=2, microbatches=3)


@pytest.mark.parametrize(
    "pins",
    [
        {"stages": 2, "cuts": ["b"], "remat": "full"},
        {"tensor": 2},
        {"shard": "weights", "regather": True},
    ],
)
def test_a_vouched_kernel_combines_with_other_settings(pins):
    assert_divided(two_layers(KERNELS["callbacks"]), points(7), data=2, microbatches=2, **pins)


def test_a_vouched_kernel_sees_only_its_replicas_rows():
    def kernel(x):
        return jax.pure_callback(lambda x: seen.add(len(x)) or x, like(x), jax.lax.stop_gradient(x))

    seen = set()
    task = two_layers(lambda x, gain: x * mw.rowwise(kernel)(x), rows=12)
    trainer = mw.Trainer(task, plan_for(task, data=2, microbatches=2))
    (expected, *_), *_ = plain_loop(task, [points(12)])[0]
    seen.clear()
    close(trainer.evaluate([points(12)]).loss, expected)
    close(trainer.step(points(12)).loss, expected)
    assert seen == {3}


def backward_only(x, gain):
    passed = jax.custom_vjp(lambda x: x)
    passed.defvjp(lambda x: (x, None), lambda _, g: (on_host(g, jnp.ones(4)),))
    return passed(x)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (on_host, "pure_callback"),
        (signed, "signs"),
        (backward_only, "pure_callback"),
        (lambda x, gain: on_host(x.reshape(8, 4), gain), "pure_callback"),
    ],
)
def test_the_note_names_an_unknown_operation_its_line_and_the_way_to_vouch(kernel, name):
    plan = mw.plan(two_layers(kernel), mw.Cluster.local(1))
    assert plan.microbatches == 1
    assert f"mw.rowwise ({name} at {__file__}:" in " ".join(plan.notes)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x, gain: x * mw.rowwise(jnp.sum)(x), "has no rows"),
        (mw.rowwise(lambda x, gain: x / len(x)), "how many rows"),
        (mw.rowwise(lambda x, gain: x * jax.random.normal(jax.random.key(0), x.shape)), "one key"),
        (lambda x, gain: mw.rowwise(on_host)(x, x.mean(0)), "flows back"),
        (lambda x, gain: x * eqx.internal.unvmap_any(x > 2), "unknown"),
        (lambda x, gain: eqx.error_if(x, x.std() < 0.01, "Collapsed."), "rows"),
    ],
)
def test_a_promise_is_not_believed_against_the_graph(kernel, reason):
    assert reason in mw.plan(two_layers(kernel), mw.Cluster.local(1)).notes[0]


def test_rowwise_refuses_what_is_not_a_function():
    with pytest.raises(TypeError, match=r"rowwise\(kernel\)\(x\)"):
        mw.rowwise(np.ones(3))


def halved(x, gain):
    """Each row takes as many steps as it needs, in the loop that Diffrax's solvers use."""

    def row(x):
        options = {"max_steps": 4, "kind": "checkpointed"}
        return eqx.internal.while_loop(lambda x: x @ x > 0.5, lambda x: x * gain / 3, x, **options)

    return jax.vmap(row)(x)


def counted(x, gain):
    def steps(row):
        return jax.lax.while_loop(lambda n: n * n < row @ row, lambda n: n + 0.25, 0.0)

    return x * gain * jax.vmap(steps)(jax.lax.stop_gradient(x))[:, None]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, gain: eqx.error_if(x * gain, x > 100, "Too large."),
        lambda x, gain: eqx.error_if(x, ~jnp.isfinite(x).all() | (x.min() < -100), "Diverged."),
        jax.vmap(lambda x, gain: eqx.error_if(x, x.sum() > 100, "Too large."), (0, None)),
        halved,
        counted,
    ],
)
def test_checks_and_loops_under_vmap_need_no_promise(kernel):
    assert_divided(two_layers(kernel), points(7), data=2, microbatches=2)


def test_a_failed_check_still_raises():
    task = two_layers(lambda x, gain: eqx.error_if(x, x > 100, "Too large."))
    batch = points(8)
    batch["x"][5] *= 1e4
    with pytest.raises(Exception, match="Too large"):
        float(mw.Trainer(task, plan_for(task, microbatches=4)).step(batch).loss)
