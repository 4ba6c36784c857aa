"""The estimate of step time and peak memory against those measured on one GPU.

    python -m benchmarks.planning.gpu [CASE ...] [--preset h100]

Each case has a process of its own, as the allocator's peak cannot be reset.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import meshwright as mw
from benchmarks.contenders import ours
from benchmarks.planning.local import step_seconds
from meshwright.models.presets import Preset

_WARM_UP_STEPS, _STEPS = 3, 10
_LLAMA_1B = mw.models.LlamaConfig(
    vocabulary=128256,
    context=2048,
    width=2048,
    mlp_width=8192,
    layers=16,
    key_heads=8,
    tied_head=True,
)


def _language(config, rows):
    task = Preset(config, rows, 3e-4, 100, "bfloat16").task()
    ids = np.random.default_rng(0).integers(config.vocabulary, size=(2, rows, config.context))
    inputs, targets = ids.astype(np.int32)
    return dataclasses.replace(task, batch={"inputs": inputs, "targets": targets})


# A function that makes the task, and its pins.
CASES = {
    "reference": (functools.partial(ours.task, 512, compute_dtype="bfloat16"), {}),
    "gpt2": (functools.partial(_language, mw.models.GPT2Config(), 16), {}),
    "llama": (functools.partial(_language, _LLAMA_1B, 4), {}),
    "llama-remat": (
        functools.partial(_language, _LLAMA_1B, 16),
        {"microbatches": 4, "remat": "full"},
    ),
}


def probe():
    """Time the GPU, and leave its speeds on disk for the cases."""
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. For an NVIDIA card, install jax[cuda13].")
    speeds = mw.Cluster.local(1).speeds
    return (
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: {speeds.flops / 1e12:.0f} TFLOP/s "
        f"in bfloat16, {speeds.float32_flops / 1e12:.0f} in float32, "
        f"{speeds.memory_bandwidth / 1e9:.0f} GB/s, {speeds.dispatch * 1e6:.0f} us to dispatch"
    )


def compare(name, preset):
    """One case's line of the table."""
    build, pins = CASES[name]
    task, pins = build(), {"microbatches": 1, "remat": "none"} | pins
    named, local = (mw.plan(task, x, **pins) for x in (mw.Cluster(preset, 1), mw.Cluster.local(1)))
    trainer = mw.Trainer(task, local)
    times = [step_seconds(trainer, task.batch) for _ in range(_WARM_UP_STEPS + _STEPS)]
    seconds = statistics.median(times[_WARM_UP_STEPS:])
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    by_preset, by_probes = (plan.estimate.step_seconds for plan in (named, local))
    mfu = named.estimate.mfu * by_preset / seconds
    return (
        f"{name:12} {times[0]:8.0f} {seconds * 1e3:8.1f} {mfu:4.0%} {by_preset * 1e3:10.1f} "
        f"{by_probes * 1e3:9.1f} {peak / 1e9:8.2f} {local.estimate.peak_bytes / 1e9:12.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--preset", default="h100", help="the name of this GPU in mw.Cluster")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    with (
        tempfile.TemporaryDirectory() as os.environ["MESHWRIGHT_CACHE"],
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        print(pool.submit(probe).result())
        print("case          first s  step ms  MFU  preset ms  local ms  peak GB  estimate GB")
        for name in arguments.names or CASES:
            print(pool.submit(compare, name, arguments.preset).result(), flush=True)


if __name__ == "__main__":
    main()
