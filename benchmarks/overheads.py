"""What the runtime itself costs in time and memory: `python -m benchmarks.overheads`."""

import gc
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import meshwright as mw
from meshwright.runtime.stages import Stages

LAYERS = 8


def chain(width, rows, **pins):
    """A trainer of equal layers, and a batch for it."""

    def init(key):
        return [jax.random.normal(k, (width, width)) / width for k in jax.random.split(key, LAYERS)]

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return jnp.square(x).mean()

    batch = np.ones((rows, width), np.float32)
    task = mw.Task(init, loss, optax.adam(1e-3), batch)
    pins = {"data": 1, "tensor": 1, "stages": 1, "remat": "none", "schedule": "1f1b", **pins}
    trainer = mw.Trainer(task, mw.plan(task, mw.Cluster.local(pins["stages"]), **pins))
    float(trainer.step(batch).loss)
    return trainer, batch


def step_seconds(trainer, batch, steps):
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        float(trainer.step(batch).loss)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def dispatch():
    """The layers are so small that a step's whole time is an upper bound on the host's share."""
    print(f"One stage: {step_seconds(*chain(4, 8, microbatches=1), 300) * 1e3:.2f} ms a step")
    few, many = (step_seconds(*chain(4, m, stages=2, microbatches=m), 20) for m in (8, 80))
    print(f"Two stages: {many / (4 * 80) * 1e3:.2f} ms an action, at 80 micro-batches")
    print(f"80 micro-batches take {many / few:.1f} times as long as 8")


def held(arrays, device):
    shards = (shard for array in arrays for shard in array.addressable_shards)
    return sum(shard.data.nbytes for shard in shards if shard.device == device)


def stage_memory():
    trainer, _ = chain(256, 8, stages=4, microbatches=4)
    arrays = [*trainer.variables.values(), *trainer.slots.values()]
    sizes = [held(arrays, device) for device in jax.devices()[:4]]
    print(
        f"Weights and optimizer state, fullest stage over emptiest: {max(sizes) / min(sizes):.4f}"
    )


def activation_memory(schedule, microbatches, rows=48, width=256):
    """The most bytes of micro-batches' activations that the first stage holds between actions."""
    trainer, batch = chain(
        width, rows * microbatches, stages=4, microbatches=microbatches, schedule=schedule
    )
    peak, queued = 0, Stages.queued

    def watched(stages, stage, token):
        nonlocal peak
        live = [x for x in jax.live_arrays() if x.shape == (1, rows, width)]
        peak = max(peak, sum(x.nbytes for x in live if jax.devices()[0] in x.devices()))
        queued(stages, stage, token)

    gc.collect()
    Stages.queued = watched
    try:
        float(trainer.step(batch).loss)
    finally:
        Stages.queued = queued
    return peak


def growth(**pins):
    trainer, batch = chain(64, 8, microbatches=2, **pins)
    sizes = []
    for steps in (200, 2000):
        step_seconds(trainer, batch, steps)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    print(f"Resident memory after 2,000 more steps, {pins}: {sizes[1] / sizes[0]:.4f} times")


def main():
    mw.initialize(cpu_devices=4)
    dispatch()
    stage_memory()
    for schedule in ("1f1b", "gpipe"):
        few, many = (activation_memory(schedule, count) for count in (8, 80))
        print(f"Activations under {schedule}: {few:,} bytes at 8 micro-batches, {many:,} at 80")
    growth(stages=1)
    growth(stages=2)


if __name__ == "__main__":
    main()
