"""Micro-batches where rows interact only at the end: exact by two passes, or averaged if asked."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from expert_forms import dense, mixture_task
from flax import nnx
from oracle import assert_matches, by_path, close, part, plan_for

import meshwright as mw


def embed(p, x):
    return jnp.tanh(x @ p["first"]) @ p["second"]


def contrastive(p, batch):
    left, right = embed(p, batch["x"]), embed(p, batch["y"])
    logits, labels = jnp.exp(p["scale"]) * left @ right.T, jnp.arange(len(left))
    each = (optax.softmax_cross_entropy_with_integer_labels(x, labels) for x in (logits, logits.T))
    return sum(each).mean() / 2, (logits.argmax(1) == labels).mean()


def masked_error(p, batch):
    return (jnp.square(embed(p, batch["x"])[:, 0] - 1) * batch["mask"]).sum() / batch["mask"].sum()


def dice(p, batch):
    guess, truth = jax.nn.sigmoid(embed(p, batch["x"])), batch["y"] > 0
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


LOSSES = {
    "contrastive": contrastive,
    "root mean square": lambda p, batch: jnp.sqrt(masked_error(p, batch)),
    "dice": dice,
    "worst row": lambda p, batch: embed(p, batch["x"]).max(),
    "standardised": lambda p, batch: (jax.nn.standardize(embed(p, batch["x"]), 0) ** 3).mean(),
}


def task_of(loss, **options):
    def init(key):
        first, second = 0.5 * jax.random.normal(key, (2, 4, 4))
        return {"first": first, "second": second, "scale": jnp.float32(0.5)}

    def batch(random):
        x, y = random.normal(size=(2, 7, 4)).astype("f4")
        return {"x": x, "y": y, "mask": np.array([1, 1, 0, 1, 0, 0, 1], "f4")}

    batches = [batch(np.random.default_rng(seed)) for seed in range(2)]
    return mw.Task(init, loss, optax.sgd(0.1), batches[0], **options), batches


@pytest.mark.parametrize("name", LOSSES)
def test_microbatches_give_the_whole_batchs_step(name):
    with warnings.catch_warnings(action="error"):
        trainer = assert_matches(*task_of(LOSSES[name]), data=2, microbatches=3)
    assert any("second forward pass" in note for note in trainer.plan.notes)


@pytest.mark.parametrize(
    "pins", [{}, {"data": 2, "stages": 2}, {"data": 2, "shard": "weights", "regather": True}]
)
def test_under_other_plans_and_in_evaluation(pins):
    task, batches = task_of(contrastive)
    trainer = assert_matches(task, batches, microbatches=2, **pins)
    close(trainer.evaluate(batches[0]).loss, contrastive(trainer.model(), batches[0])[0])


@pytest.mark.parametrize(("scanned", "pins"), [(False, {"context": 2}), (True, {"stages": 2})])
def test_a_routers_balance_loss(scanned, pins):
    task, batches = mixture_task(dense, 6, layers=1 + scanned, scanned=scanned, balanced=True)
    with warnings.catch_warnings(action="error"):
        assert_matches(task, batches[:1], data=2, expert=2, microbatches=2, **pins)


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.first(x)))


@pytest.mark.parametrize("stages", [1, 2])
def test_dropout_draws_the_same_in_both_passes_and_state_advances_once(stages):
    def tail(z):
        return jax.nn.logsumexp(z @ z.T, 1).mean()

    x = np.random.default_rng(0).normal(size=(6, 4)).astype("f4")
    task = mw.Task(Noisy, lambda model, x: tail(model(x)), optax.sgd(0.1), x)
    trainer, model = mw.Trainer(task, plan_for(task, stages=stages, microbatches=2)), Noisy()
    loss, gradients = nnx.value_and_grad(lambda m: tail(jnp.vstack([m(x[::2]), m(x[1::2])])))(model)
    nnx.update(
        model, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(model, nnx.Param), gradients)
    )
    close(trainer.step(x).loss, loss)
    jax.tree.map(close, by_path(trainer.model()), by_path(model))


@pytest.mark.parametrize(("count", "pins"), [(2, {"data": 2}), (5, {})])
def test_without_exact_only_the_interacting_term_is_averaged(count, pins):
    task, (batch, _) = task_of(lambda p, b: masked_error(p, b) + 0.5 * dice(p, b), exact=False)

    def expected(p):
        parts = [part(batch, i, count) for i in range(count)]
        return masked_error(p, batch) + 0.5 * sum(dice(p, b) * len(b["x"]) / 7 for b in parts)

    with warnings.catch_warnings(action="error"):
        trainer = mw.Trainer(task, plan_for(task, microbatches=count, **pins))
    start = trainer.model()
    loss, gradients = jax.value_and_grad(expected)(start)
    close(trainer.step(batch).loss, loss)
    jax.tree.map(lambda new, old, g: close(new, old - 0.1 * g), trainer.model(), start, gradients)


def test_the_planner_prices_the_second_pass_and_takes_it_to_fit():
    def init():
        return {"first": jnp.zeros((64, 2**15)), "second": jnp.zeros((2**15, 8)), "scale": 1.0}

    rows = mw.Spec((2**13, 64), "float32")
    task = mw.Task(init, contrastive, optax.sgd(1), {"x": rows, "y": rows})
    cluster = mw.Cluster("h100", 1)
    assert mw.plan(task, cluster).microbatches == 1
    exact, averaged = (
        mw.plan(each, cluster, microbatches=4, remat="none").estimate.time["recomputation"]
        for each in (task, dataclasses.replace(task, exact=False))
    )
    assert exact > averaged == 0
    small = mw.Cluster("h100", 1, memory="2 GB")
    assert mw.plan(task, small).microbatches > 1


def test_exact_is_a_switch():
    with pytest.raises(TypeError, match="exact must be True or False"):
        task_of(dice, exact="no")
