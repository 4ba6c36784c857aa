"""`mw.verify` agrees with plans that are right, and with no others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from oracle import plan_for
from toys import (
    TENSOR_LAYOUTS,
    language_task,
    linear,
    linear_task,
    points,
    predict,
    squared_error,
    tokens,
)

import meshwright as mw
from meshwright.lowering import ops
from meshwright.parallel.data.reduction import Replicas
from meshwright.task import traced
from meshwright.training.oracle import Oracle


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_right_plan_agrees(dropout):
    task = language_task(dropout=dropout, layers=1)
    plan = plan_for(task, data=2, tensor=2, layouts=TENSOR_LAYOUTS, microbatches=2)
    report = mw.verify(task, plan, tokens(7))
    assert report
    assert "blocks/0/up/kernel" in report.gradients
    assert "agrees" in str(report)


def test_a_wrong_scale_in_one_gradient_is_found(monkeypatch):
    reduce = Replicas.reduce

    def faulty(*args):
        bias, weight = reduce(*args)
        return [bias, weight * 1.001]

    monkeypatch.setattr(Replicas, "reduce", faulty)
    task = linear_task()
    report = mw.verify(task, plan_for(task, data=2), points(8))
    assert not report
    assert report.gradients["w"] == pytest.approx(1e-3, rel=0.01)
    assert max(report.gradients["b"], report.loss) < report.tolerance


def test_microbatches_that_change_the_mathematics_differ():
    task = linear_task(lambda p, b: jnp.square(predict(p, b) @ b["y"].T).mean(), exact=False)
    report = mw.verify(task, plan_for(task, microbatches=2), points(8))
    assert not report
    assert "rows interact" in str(report)


def test_a_loss_that_is_not_finite_shows_nothing():
    task = linear_task(lambda p, b: predict(p, b).sum() * jnp.nan)
    assert not mw.verify(task, plan_for(task), points(8))


@pytest.mark.parametrize("stages", [1, 2])
def test_the_plan_is_traced_at_full_precision_where_the_default_rounds(stages, monkeypatch):
    def as_a_gpu_would(op, args):
        """TF32 has 10 bits of mantissa."""
        if op.name == "dot_general" and op.params["precision"] is None:
            args = [lax.reduce_precision(x, 8, 10) for x in args]
        return apply(op, args)

    apply = ops.apply
    monkeypatch.setattr(ops, "apply", as_a_gpu_would)
    monkeypatch.setattr(ops, "_has_leading_dims", lambda op: False)
    with jax.default_matmul_precision(None):
        task = language_task(layers=1)
        assert mw.verify(task, plan_for(task, stages=stages))


class Codebook(nnx.Module):
    """Vector quantisation, with moving averages for its codes."""

    def __init__(self, centred):
        self.encode, self.centred = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), centred
        self.codes = nnx.BatchStat(jnp.eye(3))

    def __call__(self, x, training):
        z, codes = self.encode(x), self.codes[...]
        z -= z.mean(0) if self.centred else 0
        nearest = jax.nn.one_hot(jnp.square(z[:, None] - codes).sum(-1).argmin(-1), 3)
        if training:
            self.codes[...] = 0.5 * codes + 0.5 * lax.stop_gradient(nearest.T @ z) / len(z)
        return jnp.square(z - nearest @ codes).mean()


@pytest.mark.parametrize(
    ("centred", "always", "reference"),
    [
        (False, False, "one device at microbatches=1, not the plan's 2, in training, and at 2 in"),
        (False, True, "one device at microbatches=1, not the plan's 2, in training: "),
        (
            True,
            False,
            "the row-weighted mean of 2 micro-batches on one device, not the whole batch",
        ),
    ],
)
def test_the_first_line_says_what_the_plan_was_compared_with(centred, always, reference):
    def loss(model, batch, training):
        return model(batch["x"], training or always)

    task = mw.Task(lambda: Codebook(centred), loss, optax.sgd(0.1), points(8))
    report = mw.verify(task, plan_for(task, microbatches=2))
    assert report
    assert str(report).startswith(f"Compared with {reference}")


def tipping_task():
    """In bfloat16 the sum before the ReLU is rounded to 1, so the unit is off. It should be on."""

    def loss(p, x):
        return jax.nn.relu(x @ p["w"] + p["b"] - 1).sum()

    weights = {"w": jnp.full((2, 2), 0.5), "b": jnp.full(2, 2.0**-9)}
    batch = np.ones((2, 2), np.float32)
    return mw.Task(lambda: weights, loss, optax.sgd(0.1), batch, compute_dtype="bfloat16")


def test_where_rounding_tips_a_relu_the_plan_is_judged_in_float32():
    report = mw.verify(task := tipping_task(), plan_for(task, data=2))
    assert report
    assert report.tolerance == 1e-4
    assert str(report).startswith("Compared with one device in float32, not bfloat16: ")


@pytest.mark.parametrize("make", [tipping_task, lambda: linear_task(compute_dtype="bfloat16")])
def test_a_doubled_gradient_is_found_in_bfloat16(make, monkeypatch):
    task, reduce = make(), Replicas.reduce
    monkeypatch.setattr(Replicas, "reduce", lambda *x: [2 * g for g in reduce(*x)])
    assert not mw.verify(task, plan_for(task, data=2))


def test_the_reference_keeps_gradients_that_float16_would_lose():
    task = linear_task(lambda p, b: 1e-8 * squared_error(p, b), compute_dtype="float16")
    model, (shape, leaves) = traced(task).abstract_model, traced(task).read(points(8))
    oracle = Oracle(task, model.frame, model.trainable, traced(task).trained, True, frozenset())
    found, expected = (
        oracle(linear(), shape, leaves, 1)[1],
        jax.grad(task.loss)(linear(), points(8)),
    )
    np.testing.assert_allclose(found["w"], expected["w"], atol=0.02 * np.abs(expected["w"]).max())


def test_the_planner_keeps_a_codebooks_batch_whole_unless_it_is_told_otherwise():
    def init():
        return nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(1)), Codebook(centred=False)])

    task = mw.Task(init, lambda m, b: m[1](m[0](b["x"]), True), optax.sgd(0.1), points(8))
    plan = mw.plan(task, mw.Cluster.local(2), stages=2)
    assert plan.microbatches == 1
    assert "'1/codes'" in plan.notes[0]
    assert str(mw.verify(task, plan)).startswith("The plan agrees with one device (")
