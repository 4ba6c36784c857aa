"""How the work grows with the number of variables: `python -m benchmarks.variables`.

Planning, saving and restoring 10,000 small variables must each take at most 12 times the CPU time
of 1,000.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import meshwright as mw

LIMIT = 12
REPEATS = 3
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


def jobs(count, folder):
    """Each kind of work, as a function. Every plan is of a new task, so it includes tracing."""
    task, cluster = chain(count), mw.Cluster("h100", 8)
    trainer = mw.Trainer(task, mw.plan(task, mw.Cluster.local(1)))
    trainer.save(folder)
    return {
        "plan": lambda: mw.plan(chain(count), cluster),
        "plan with tensor=2, stages=4": lambda: mw.plan(chain(count), cluster, tensor=2, stages=4),
        "save": lambda: trainer.save(tempfile.mkdtemp(dir=folder.parent)),
        "restore": lambda: trainer.restore(folder),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variables", type=int, default=1000, help="the smaller count")
    count, slow = parser.parse_args().variables, []
    with tempfile.TemporaryDirectory() as folder:
        small, large = (jobs(n, Path(folder) / str(n)) for n in (count, 10 * count))
        for name in small:
            small[name]()  # Imports and first calls would flatter the ratio.
            # A machine's speed drifts, so short runs come before and after the long one.
            before = [timed(small[name]) for _ in range(REPEATS)]
            many = timed(large[name])
            few = statistics.mean([*before, *(timed(small[name]) for _ in range(REPEATS))])
            print(f"{name}: {few:.2f} s and {many:.2f} s, {many / few:.1f} times", flush=True)
            slow += [name] * (many > LIMIT * few)
    if slow:
        sys.exit(f"Over {LIMIT} times: {'; '.join(slow)}")


if __name__ == "__main__":
    main()
