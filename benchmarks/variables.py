"""How the work grows with the number of variables: `python -m benchmarks.variables`.

Planning, saving and restoring 10,000 small variables must each take at most 12 times the CPU time
of 1,000.
"""

import argparse
import gc
import sys
import tempfile
import time

import jax.numpy as jnp
import numpy as np
import optax

import meshwright as mw

LIMIT = 12
WIDTH = 4


def chain(count):
    """A task of `count` variables: a matrix and a bias for each layer, as in a state dict."""
    rng = np.random.default_rng(0)
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,)}
    weights = {
        f"layers.{i}.{name}": rng.standard_normal(shape, np.float32)
        for i in range(count // 2)
        for name, shape in shapes.items()
    }

    def loss(weights, x):
        for i in range(count // 2):
            x = jnp.tanh(x @ weights[f"layers.{i}.w"] + weights[f"layers.{i}.b"])
        return x.mean()

    return mw.Task(lambda: weights, loss, optax.sgd(0.1), np.ones((8, WIDTH), np.float32))


def timed(fn):
    gc.collect()
    start = time.process_time()
    fn()
    return time.process_time() - start


def seconds(count):
    """The CPU time of each kind of work."""
    cluster = mw.Cluster("h100", 8)
    found = {
        "plan": timed(lambda: mw.plan(chain(count), cluster)),
        "plan with tensor=2, stages=4": timed(
            lambda: mw.plan(chain(count), cluster, tensor=2, stages=4)
        ),
    }
    task = chain(count)
    trainer = mw.Trainer(task, mw.plan(task, mw.Cluster.local(1)))
    with tempfile.TemporaryDirectory() as folder:
        found["save"] = timed(lambda: trainer.save(folder))
        found["restore"] = timed(lambda: trainer.restore(folder))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variables", type=int, default=1000, help="the smaller count")
    count = parser.parse_args().variables
    seconds(10)  # Imports and first calls would flatter the ratios.
    few, many = seconds(count), seconds(10 * count)
    for name in few:
        print(
            f"{name}: {few[name]:.2f} s and {many[name]:.2f} s, {many[name] / few[name]:.1f} times"
        )
    if slow := [name for name in few if many[name] > LIMIT * few[name]]:
        sys.exit(f"Over {LIMIT} times: {', '.join(slow)}")


if __name__ == "__main__":
    main()
