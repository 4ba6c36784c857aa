"""Losses that micro-batches must add up exactly, and losses whose rows interact."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from oracle import assert_matches, close, plan_for
from toys import linear, linear_task, points, predict

import meshwright as mw
from meshwright.parallel.data.split import split
from meshwright.planner.review import example_analysis
from meshwright.task import traced


def errors(p, b):
    return ((predict(p, b) - b["y"]) ** 2).sum(-1)


def picked(p, b, arange):
    return -jax.nn.log_softmax(predict(p, b))[arange(len(b["x"])), b["label"]].mean()


def in_scan(p, b):
    def layer(carry, scale):
        x, extra, penalty = carry
        x = jnp.sin(x * scale)
        return (x, extra + (x**2).mean(), penalty + (scale**2).sum()), None

    (x, extra, penalty), _ = jax.lax.scan(layer, (predict(p, b), 0.0, 0.0), p["w"])
    return x.mean() + 0.1 * extra + 0.01 * penalty


def guarded(p, b):
    total, count = (errors(p, b) * b["mask"]).sum(), b["mask"].sum()
    return jax.lax.cond(count > 0, lambda: total / count, lambda: 0.0)


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def time_major(p, b):
    flat = predict(p, b).T.reshape(-1)
    return (flat * b["y"].T.reshape(-1)).mean(), flat


def in_chunks(p, b):
    @jax.checkpoint
    def add(sums, chunk):
        guess, y = chunk
        return (
            sums[0] + ((guess * p["b"][1] - y) ** 2).sum(where=y > 0),
            sums[1] + (y > 0).sum(),
        ), None

    chunks = [jnp.tile(x, 2).reshape(-1, 2) for x in (predict(p, b), b["y"])]
    (total, count), _ = jax.lax.scan(add, (0.0, 0), chunks)
    return total / count


def preferred(p, b):
    rows = len(b["x"])
    both = predict(p, {"x": jnp.concatenate([b["x"], b["x"] ** 2])})
    chosen, rejected = jnp.split(both.sum(-1), 2)
    labels = jnp.concatenate([jnp.ones(rows), jnp.zeros(rows)])
    pairs = jax.nn.log_sigmoid(chosen - rejected).mean(where=b["mask"])
    return pairs + (both[rows:] * b["y"]).mean() + (both[:, 0] * labels).mean(), both


def twice(p, b):
    return jnp.concatenate([errors(p, b), b["y"][:, 0]])


def looped(step):
    return lambda p, b: jax.lax.scan(step, 1.0, errors(p, b))[0]


EXACT = {
    "map over rows": lambda p, b: jax.lax.map(lambda row: errors(p, row), b).mean(where=b["mask"]),
    "chunks of tokens": in_chunks,
    "pairs in one call": preferred,
    "sum": lambda p, b: errors(p, b).sum(),
    "masked mean": lambda p, b: (errors(p, b) * b["mask"]).sum() / b["mask"].sum(),
    "mean where": lambda p, b: errors(p, b).mean(where=b["mask"]),
    "means and a penalty": lambda p, b: (
        errors(p, b).mean() + predict(p, b).mean(where=b["y"] > 0) + (p["w"] ** 2).sum()
    ),
    "count inside the sum": lambda p, b: (errors(p, b) * b["mask"] / b["mask"].sum()).sum(),
    "row count inside the sum": lambda p, b: (errors(p, b) * (1 / len(b["x"]))).sum(),
    "contraction": lambda p, b: errors(p, b) @ b["y"][:, 0] / len(b["x"]),
    "learned weighting": lambda p, b: jnp.exp(-p["b"][0]) * errors(p, b).mean() + p["b"][0],
    "arange index": lambda p, b: picked(p, b, jnp.arange),
    "numpy arange index": lambda p, b: picked(p, b, np.arange),
    "arange with a step": lambda p, b: picked(p, b, lambda rows: jnp.arange(0, rows, 1)),
    "tiles": lambda p, b: (
        (jnp.tile(p["b"], (len(b["x"]), 1)) * predict(p, b)).mean()
        + (jnp.tile(p["b"], len(b["x"])) * b["y"].reshape(-1)).mean()
        + (jnp.tile(errors(p, b), 2) * twice(p, b)).mean()
    ),
    "one-hot by scatter": lambda p, b: (
        predict(p, b) * jnp.zeros_like(b["y"]).at[jnp.arange(len(b["x"])), b["label"]].set(1)
    ).mean(),
    "sums by class": lambda p, b: (
        jax.ops.segment_sum(errors(p, b), b["label"], 3) / (1 + jnp.bincount(b["label"], length=3))
    ).mean(),
    "sums in a scan": in_scan,
    "guarded by cond": guarded,
    "checkpointed": jax.checkpoint(lambda p, b: errors(p, b).mean(where=b["mask"])),
    "vmap": lambda p, b: jax.vmap(lambda row: errors(p, row))(b).mean(),
    "reversed gradient": lambda p, b: with_backward(jnp.negative)(errors(p, b)).mean(),
    "gradient added by a rule": lambda p, b: with_backward(lambda g: g + 0.1)(errors(p, b)).mean(),
    "time major": time_major,
    "sort within a row": lambda p, b: jnp.cumsum(jnp.sort(predict(p, b)), -1)[:, 1].mean(),
    "any aux": lambda p, b: (
        errors(p, b).mean(),
        {
            "median": jnp.median(errors(p, b)),
            "spread": errors(p, b).std(),
            "any": (errors(p, b) > 1).any(),
            "rows": len(b["x"]),
            "pairs": predict(p, b) @ predict(p, b).T,
            "labels": b["label"],
        },
    ),
}

INTERACTING = {
    "running product": looped(lambda c, e: (c + c * e, None)),
    "alternating sum": looped(lambda c, e: (e - c, None)),
    "map that reads all rows": lambda p, b: jax.lax.map(
        lambda e: jnp.tanh(e * b["y"]).sum(), errors(p, b)
    ).mean(),
    "joined rows, shifted": lambda p, b: (twice(p, b)[1 : 1 + len(b["x"])] * errors(p, b)).mean(),
    "joined rows, from a fixed place": lambda p, b: (
        twice(p, b)[8 : 8 + len(b["x"])] * errors(p, b)
    ).mean(),
    "joined and repeated rows": lambda p, b: (twice(p, b) * errors(p, b).repeat(2)).mean(),
    "halves of the tokens": lambda p, b: jnp.multiply(
        *jnp.split(jnp.tile(predict(p, b), 2).reshape(-1), 2)
    ).mean(),
    "roll": lambda p, b: (predict(p, b) * jnp.roll(b["y"], 1, 0)).mean(),
    "reverse": lambda p, b: (predict(p, b) * b["y"][::-1]).mean(),
    "sort": lambda p, b: (jnp.sort(errors(p, b)) * b["y"][:, 0]).mean(),
    "cumulative sum": lambda p, b: jnp.cumsum(errors(p, b)).mean(),
    "gather": lambda p, b: (errors(p, b)[b["label"] % 2] * b["y"][:, 0]).mean(),
    "first row": lambda p, b: errors(p, b)[0],
    "position": lambda p, b: (errors(p, b) * jnp.arange(len(b["x"]))).mean(),
    "tile across the rows": lambda p, b: (
        jnp.tile(p["b"], len(b["x"])) * b["y"].T.reshape(-1)
    ).mean(),
    "arange from one": lambda p, b: picked(p, b, lambda rows: jnp.arange(1, rows + 1, 1)),
    "numpy position": lambda p, b: (errors(p, b) * np.linspace(0, 1, len(b["x"]))).mean(),
    "root mean square": lambda p, b: jnp.sqrt(errors(p, b).mean()),
    "ratio": lambda p, b: errors(p, b).sum() / jnp.abs(predict(p, b)).sum(),
    "largest": lambda p, b: errors(p, b).max(),
    "centred": lambda p, b: ((predict(p, b) - predict(p, b).mean(0)) * b["y"]).mean(),
    "softmax over rows": lambda p, b: (jax.nn.softmax(errors(p, b)) * b["y"][:, 0]).sum(),
    "contrastive": lambda p, b: -jnp.diag(jax.nn.log_softmax(predict(p, b) @ b["y"].T)).mean(),
    "reshape": lambda p, b: (predict(p, b).reshape(3, -1).T * b["y"]).mean(),
    "two orders": lambda p, b: (predict(p, b).T.reshape(-1) * b["y"].reshape(-1)).mean(),
    "scan along rows": lambda p, b: jax.lax.scan(lambda c, e: (0.5 * c + e, c), 0.0, errors(p, b))[
        0
    ],
    "python loop": lambda p, b: sum(e * 0.5**i for i, e in enumerate(errors(p, b))),
    "clipped gradient of rows": lambda p, b: with_backward(lambda g: g / jnp.linalg.norm(g))(
        errors(p, b)
    ).mean(),
    "clipped gradient of a weight": lambda p, b: errors(
        {**p, "w": with_backward(lambda g: g.clip(-0.05, 0.05))(p["w"])}, b
    ).mean(),
}


@pytest.mark.parametrize("name", EXACT)
def test_sums_over_rows_add_up_exactly(name):
    task = linear_task(EXACT[name])
    # The second batch has micro-batches of two rows and of one, and one of them is all masked.
    trainer = assert_matches(task, [points(12), points(5, 1)], data=2, microbatches=3)
    assert not [note for note in trainer.plan.notes if "interact" in note]


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact_are_found(name):
    task = linear_task(INTERACTING[name])
    whole = mw.plan(task, mw.Cluster.local(2), data=2)
    assert whole.microbatches == 1
    assert any("rows interact" in note for note in whole.notes)
    assert_matches(task, [points(8)], data=2)


@pytest.mark.parametrize("name", ["roll", "root mean square", "contrastive", "python loop"])
def test_an_inexact_task_gives_the_row_weighted_mean(name):
    task = linear_task(INTERACTING[name], exact=False)
    trainer = assert_matches(task, [points(7)], data=2, microbatches=2, loop_microbatches=2)
    assert any("they are averaged" in note for note in trainer.plan.notes)


def test_aux_stays_whole_where_only_the_loss_is_not_linear():
    def loss(p, b):
        return jnp.sqrt(errors(p, b).mean()), (errors(p, b).mean(where=b["mask"]), errors(p, b))

    task = linear_task(loss)
    aux = mw.Trainer(task, plan_for(task, microbatches=3)).step(points(7)).aux
    jax.tree.map(close, aux, loss(task.init(), points(7))[1])


@pytest.mark.parametrize("exact", [True, False])
def test_counts_and_rows_in_aux_survive_rows_that_interact(exact):
    def loss(p, b):
        centred = predict(p, b) - predict(p, b).mean(0)
        return (centred**2).mean(), {"rows": centred, "positive": (centred > 0).sum()}

    task, batch = linear_task(loss, exact=exact), points(7)
    aux = mw.Trainer(task, plan_for(task, microbatches=2)).step(batch).aux
    expected, parts = np.array(predict(task.init(), batch)), 1 if exact else 2
    for i in range(parts):
        expected[i::parts] -= expected[i::parts].mean(0)
    close(aux["rows"], expected)
    assert aux["positive"] == (expected > 0).sum()


@pytest.mark.parametrize("pins", [{"data": 2}, {"stages": 2, "cuts": ["w"]}])
def test_a_frozen_teachers_own_term_runs_by_microbatch(pins):
    def loss(p, b):
        logits = b["x"] @ p["teacher"]
        wanted, guess = jax.nn.log_softmax(logits), jax.nn.log_softmax(b["x"] @ p["a"] @ p["w"])
        entropy = -(jnp.exp(wanted) * wanted).sum(-1).mean()
        return -(jnp.exp(wanted) * guess).sum(-1).mean() - entropy, entropy

    def init():
        return {"a": jnp.eye(4), "w": linear()["w"], "teacher": jnp.cos(5 * linear()["w"])}

    batch = points(16)
    task = mw.Task(init, loss, optax.sgd(0.1), batch, frozen="teacher")
    (value, entropy), gradients = jax.value_and_grad(loss, has_aux=True)(init(), batch)
    trainer = mw.Trainer(task, plan_for(task, microbatches=8, **pins))
    result = trainer.step(batch)
    close([result.loss, result.aux], [value, entropy])
    close(trainer.variables["w"], init()["w"] - 0.1 * gradients["w"])
    assert not split(example_analysis(traced(task)), 2).head.ops


def test_a_frozen_teachers_count_that_divides_the_loss_is_known_beforehand():
    def loss(p, b):
        sure = jnp.tanh(b["x"] @ jax.lax.stop_gradient(p["teacher"])).max(-1) > 0.5
        return errors(p, b).mean(where=sure)

    def init():
        return {**linear(), "teacher": jnp.cos(5 * linear()["w"])}

    task = mw.Task(init, loss, optax.sgd(0.1), points(8), frozen="teacher")
    assert_matches(task, [points(8)], microbatches=4)


def test_sums_are_accumulated_in_float32():
    init = lambda: jnp.ones((), jnp.bfloat16)  # noqa: E731
    batch = np.ones(600, jnp.bfloat16)
    task = mw.Task(init, lambda w, x: (w * x).sum(), optax.sgd(0.0), batch)
    result = mw.Trainer(task, plan_for(task, microbatches=600)).step(batch)
    # In bfloat16 a running sum of ones stops at 256.
    assert (result.loss, result.grad_norm) == (600, 600)


def test_a_loss_for_one_row_count_runs_whole_and_refuses_microbatches():
    task = linear_task(lambda p, b: errors(p, b).reshape(8).mean())
    assert_matches(task, [points(8)], data=2)
    with pytest.raises(mw.Error, match="not for a micro-batch of 4"):
        mw.Trainer(task, plan_for(task, microbatches=2)).step(points(8))


@pytest.mark.parametrize("exact", [True, False])
def test_a_sort_is_right_where_rows_interact_and_the_replicas_do_not_divide_them(exact):
    def loss(p, b):
        return jnp.sqrt(jnp.sort(predict(p, b) ** 2)[:, 1].mean())

    pins = {"microbatches": 3, "loop_microbatches": 1 if exact else 3}
    assert_matches(linear_task(loss, exact=exact), [points(5)], data=2, **pins)


@pytest.mark.parametrize("scanned", [False, True])
def test_constants_reach_a_custom_derivative_as_arrays(scanned):
    def solve(p, x, times):
        return odeint(lambda y, t, w: jnp.tanh(y @ w @ w.T), x, times, p["w"], rtol=1e-6)[-1]

    def loss(p, b):
        times = jnp.array([0.0, 1.0])

        def layer(x, _=None):
            return jax.vmap(lambda row: solve(p, row, times))(x), None

        y, _ = jax.lax.scan(layer, b["x"], length=1) if scanned else layer(b["x"])
        return jnp.square(y).mean()

    assert_matches(linear_task(loss), [points(8)], data=2)


def test_a_rule_that_needs_a_constants_value_may_also_index_it_by_a_tracer():
    table = jnp.array([1.0, 2.0, 3.0])
    weigh = jax.custom_vjp(lambda x, table: x)
    weigh.defvjp(
        lambda x, table: (x, (table, x.argmax(-1, keepdims=True))),
        lambda saved, g: (g * saved[0][saved[1]] / np.asarray(saved[0]).sum(), None),
    )
    task = linear_task(lambda p, b: weigh(predict(p, b), table).mean())
    assert_matches(task, [points(8)], data=2)
