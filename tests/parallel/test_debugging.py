"""Prints and sharding constraints in a loss: they show the right values, and cost nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, close, plan_for
from toys import points

import meshwright as mw
from meshwright.runtime.check.collectives import collectives
from meshwright.runtime.check.hlo import runs

pytestmark = pytest.mark.timeout(300)


def init():
    a, b, *stack = jax.random.normal(jax.random.key(0), (4, 4, 4)) / 2
    return {"a": a, "stack": jnp.stack(stack), "z": b}


def task_with(watch):
    def loss(p, b):
        def layer(x, w):
            return watch("layer", jnp.tanh(x @ w)), None

        x, _ = jax.lax.scan(layer, watch("rows", b["x"] @ p["a"]), p["stack"])
        watch("largest", x.max())
        watch("weight", jnp.linalg.norm(p["z"]))
        return watch("loss", (((x @ p["z"])[:, :3] - b["y"]) ** 2).mean())

    return mw.Task(init, loss, optax.sgd(0.1), points(8))


@pytest.mark.parametrize("pins", [{}, {"tensor": 2}, {"stages": 2, "cuts": ["stack[1]"]}])
def test_prints_show_every_row_once_and_the_whole_batchs_sums(pins):
    def watch(name, x):
        jax.debug.callback(lambda x: seen.setdefault(name, []).append(np.array(x)), x)
        return x

    def shown(run):
        seen.clear()
        jax.block_until_ready(run())
        jax.effects_barrier()
        return {name: np.sort(np.ravel(arrays)) for name, arrays in seen.items()}

    seen, task = {}, task_with(watch)
    trainer = mw.Trainer(task, plan_for(task, data=2, microbatches=2, **pins))
    found = shown(lambda: trainer.step(points(8)).loss)
    jax.tree.map(close, found, shown(lambda: task.loss(init(), points(8))))


def printed(name, x):
    if name in ("rows", "layer", "loss"):
        jax.debug.print("{}", x)
    return x


def constrained(name, x):
    layout = NamedSharding(mw.mesh(4), P("data") if x.ndim else P())
    return jax.lax.with_sharding_constraint(x, layout)


@pytest.mark.parametrize("watch", [printed, constrained])
def test_they_add_no_collective(watch, compiled_step):
    def sent(task):
        text = compiled_step(task, plan_for(task, data=2, microbatches=2))
        return collectives(runs(text), {"data": 2})

    assert sent(task_with(watch)) == sent(task_with(lambda name, x: x)) != {}


def test_a_constraint_on_another_mesh_does_not_disturb_a_pipeline():
    plan = {"data": 2, "stages": 2, "microbatches": 2, "cuts": ["z"]}
    assert_matches(task_with(constrained), [points(8)], **plan)
