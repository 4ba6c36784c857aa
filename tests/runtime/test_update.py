import jax.numpy as jnp
import optax
import pytest
from oracle import assert_matches, plan_for
from toys import points

import meshwright as mw


def task_with(optimizer):
    def loss(model, batch):
        return jnp.mean((batch["x"] @ model["w"] - 1) ** 2)

    return mw.Task(lambda: {"w": jnp.ones(4)}, loss, optimizer, points(4))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
        optax.MultiSteps(optax.masked(optax.lbfgs(), {"w": True}), 2),
        optax.contrib.sophia(0.1),
    ],
)
def test_an_optimizer_that_evaluates_the_loss_itself_is_refused(optimizer):
    task = task_with(optimizer)
    with pytest.raises(mw.Error, match="value_fn"):
        mw.Trainer(task, plan_for(task))


def test_lbfgs_without_a_line_search_trains():
    task = task_with(optax.lbfgs(0.1, linesearch=None))
    assert_matches(task, [points(4), points(4, 1)], data=2)
