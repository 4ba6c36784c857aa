"""The task that saved `format-1-linen`, in which the optimizer has state for the statistics."""

import numpy as np
import optax
from flax import linen

import meshwright as mw

BATCH = np.arange(8, dtype=np.float32).reshape(4, 2)
NET = linen.BatchNorm(use_running_average=False, momentum=0.5)


def loss(variables, x):
    y, updates = NET.apply(variables, x, mutable=["batch_stats"])
    return ((y - x) ** 2).mean(), updates


def task():
    return mw.Task(lambda key: NET.init(key, BATCH), loss, optax.sgd(0.1, momentum=0.5), BATCH)
