import jax
import numpy as np
import optax
import pytest
from oracle import close, plain_loop, plan_for
from training import resumable

import meshwright as mw


@pytest.mark.parametrize(
    "pins", [{"data": 2, "shard": "weights"}, {"stages": 2, "data": 2, "cuts": ["blocks[1]"]}]
)
def test_assigned_variables_keep_their_layouts_and_train_as_if_init_gave_them(pins):
    task = resumable.task(optimizer=optax.sgd(0.1))
    trainer = mw.Trainer(task, plan_for(task, **pins))
    trainer.evaluate(resumable.batch(0))  # The last stage now has a copy of the tied weight.
    new, layout = resumable.init(jax.random.key(7)), trainer.variables["tied"].sharding
    trainer.assign({"tied": np.asarray(new["tied"], np.float64), "blocks": new["blocks"]})
    assert trainer.variables["tied"].sharding == layout
    trainer.step(resumable.batch(0))
    _, expected = plain_loop(resumable.task(lambda: new, optax.sgd(0.1)), [resumable.batch(0)])
    jax.tree.map(close, trainer.model(), expected)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"tide": np.ones((4, 4))}, mw.Error, "no variable 'tide'.*'tied'"),
        ({"tied": np.ones(4)}, mw.Error, r"shape \(4, 4\), and the array for it \(4,\)"),
        ({"tied": np.ones((4, 4), complex)}, TypeError, "cannot take complex"),
        ({"tied": "ones"}, TypeError, "cannot take"),
    ],
)
def test_one_wrong_array_changes_nothing(new_trainer, wrong, error, message):
    trainer = new_trainer()
    before = trainer.model()
    with pytest.raises(error, match=message):
        trainer.assign({"blocks": np.zeros((3, 4, 4)), **wrong})
    jax.tree.map(np.testing.assert_array_equal, trainer.model(), before)


@pytest.mark.parametrize("stages", [1, 2])
def test_variables_are_read_only(new_trainer, stages):
    trainer = new_trainer(stages=stages)
    for arrays in (trainer.variables, trainer.slots):
        with pytest.raises(TypeError, match="assign"):
            arrays["tied"] = np.zeros((4, 4))
    assert jax.tree.map(np.shape, trainer.variables) == {"tied": (4, 4), "blocks": (3, 4, 4)}
