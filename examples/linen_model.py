"""Train a Flax Linen model with batch statistics and dropout: `python examples/linen_model.py`."""

import numpy as np
import optax
from flax import linen as nn

import meshwright as mw

mw.initialize(cpu_devices=4)  # Leave out the argument to use your accelerators.


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        split = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "tensor"))
        x = nn.relu(nn.Dense(64, kernel_init=split)(x))
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(x)
        return nn.Dense(4)(nn.Dropout(0.1, deterministic=not training)(x))


net = Classifier()


def init(key):
    return net.init(key, np.zeros((1, 4), "float32"))


def loss(variables, batch, key, training):
    logits, updates = net.apply(
        variables, batch["x"], training, rngs={"dropout": key}, mutable=["batch_stats"]
    )
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return errors.mean(), {"updates": updates, "accuracy": (logits.argmax(-1) == batch["y"]).mean()}


def batch(seed):
    """The label says which of four numbers is the largest."""
    x = np.random.default_rng(seed).normal(size=(64, 4)).astype("float32")
    return {"x": x, "y": x.argmax(-1)}


task = mw.Task(init, loss, optax.adam(1e-2), batch(0))
trainer = mw.Trainer(task, mw.plan(task, data=2, tensor=2))
trainer.fit(map(batch, range(100)))
print(f"accuracy {trainer.evaluate(batch(1000)).aux['accuracy']:.2f}")
