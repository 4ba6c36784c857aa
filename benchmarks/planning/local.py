"""The estimate against measured steps on this machine's CPU, for three architectures.

    python -m benchmarks.planning.local [--devices 2] [--rounds 5]

The machine's speeds are measured afresh, just before the steps. Run it on an idle machine.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time

import jax
import numpy as np
import optax
from flax import nnx

import meshwright as mw
from benchmarks.planning import gpt

MEAN_ERROR, FROM_FASTEST = 0.15, 0.03
_RANDOM = np.random.default_rng(0)


def _language(init, rows, length):
    inputs, targets = _RANDOM.integers(2048, size=(2, rows, length), dtype=np.int32)
    return mw.Task(init, gpt.loss, optax.adamw(3e-4), {"inputs": inputs, "targets": targets})


def _gpt():
    return _language(lambda: gpt.GPT(256, 4, 4, 2048, 128, 0, False), 16, 128)


def _llama():
    sizes = {"width": 384, "mlp_width": 1024, "layers": 2, "heads": 8, "key_heads": 4}
    config = mw.models.LlamaConfig(vocabulary=2048, **sizes)
    return _language(lambda: mw.models.Llama(config, rngs=nnx.Rngs(0)), 16, 64)


def _mlp():
    def init():
        rngs = nnx.Rngs(0)
        sizes = [(512, 2048), (2048, 512)] * 4
        return nnx.Sequential(*(f for x in sizes for f in (nnx.Linear(*x, rngs=rngs), nnx.gelu)))

    x, y = _RANDOM.normal(size=(2, 512, 512)).astype(np.float32)
    return mw.Task(init, lambda m, b: ((m(b[0]) - b[1]) ** 2).mean(), optax.adamw(3e-4), (x, y))


TASKS = {"GPT": _gpt, "Llama": _llama, "MLP": _mlp}


def pinned(devices):
    """The plans that are timed beside the planner's own."""
    plain = {"data": devices, "microbatches": 1, "shard": "none", "remat": "none"}
    stages = plain | {"data": devices // 2, "stages": 2}
    return [
        plain,
        plain | {"shard": "optimizer", "microbatches": 2},
        plain | {"shard": "weights", "regather": True, "remat": "full"},
        plain | {"data": devices // 2, "tensor": 2, "sequence_parallel": False},
        stages | {"microbatches": 4, "schedule": "1f1b"},
        stages | {"microbatches": 4, "schedule": "zero-bubble"},
    ]


def step_seconds(trainer, batch):
    start = time.perf_counter()
    trainer.step(batch)
    jax.block_until_ready(dict(trainer.variables))
    return time.perf_counter() - start


def measure(task, plans, rounds):
    """The median step of each plan. They take turns, so that a drift favours none."""
    trainers = [mw.Trainer(task, plan) for plan in plans]
    times = [[step_seconds(each, task.batch) for each in trainers] for _ in range(2 + rounds)]
    return [statistics.median(column) for column in zip(*times[2:], strict=True)]


def describe(plan):
    names = ("data", "tensor", "stages", "microbatches", "shard", "regather", "remat", "schedule")
    changed = (name for name in names if getattr(plan, name) != getattr(mw.Plan(), name))
    return " ".join(f"{name}={getattr(plan, name)}" for name in changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="an even number of CPU devices")
    parser.add_argument("--rounds", type=int, default=20, help="timed steps for each plan")
    arguments = parser.parse_args()
    mw.initialize(cpu_devices=arguments.devices)
    with tempfile.TemporaryDirectory() as os.environ["MESHWRIGHT_CACHE"]:
        _ = mw.Cluster.local().speeds
    errors, regrets = [], []
    for name, build in TASKS.items():
        task = build()
        plans = [mw.plan(task), *(mw.plan(task, **pins) for pins in pinned(arguments.devices))]
        plans = list(dict.fromkeys(plans))
        seconds = measure(task, plans, arguments.rounds)
        print(f"{name:60} {'measured':>8} {'estimate':>8} {'error':>7}")
        for plan, measured in zip(plans, seconds, strict=True):
            estimate = plan.estimate.step_seconds
            errors.append(estimate / measured - 1)
            print(f"{describe(plan):60} {measured:8.3f} {estimate:8.3f} {errors[-1]:+7.1%}")
        regrets.append(seconds[0] / min(seconds) - 1)
        print(f"The first is the planner's choice: {regrets[-1]:.1%} slower than the fastest.\n")
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"{len(errors)} plans: mean error {mean:.1%}, worst {worst:.1%}")
    if mean > MEAN_ERROR or max(regrets) > FROM_FASTEST:
        sys.exit(f"Missed the target: {MEAN_ERROR:.0%}, and {FROM_FASTEST:.0%} from the fastest.")


if __name__ == "__main__":
    main()
