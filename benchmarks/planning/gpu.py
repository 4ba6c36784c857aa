"""The estimates for a GPU's preset, and for the GPU at hand, against real steps on it.

    python -m benchmarks.planning.gpu PRESET [CASE ...]

Each case has a process of its own, as a device's peak of memory cannot be reset.
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import time

import jax
import numpy as np

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import LLAMA_3_8B, LLAMA_750M
from benchmarks.planning import decoder, gpt
from benchmarks.scale import mixtral
from meshwright.models.presets import Preset

_STEPS = 8
_PLAIN = {"microbatches": 1, "remat": "none", "fuse": True}
_SIZES = {"layers": 16, "width": 2048, "heads": 16, "kv_heads": 4, "head_dim": 128}
_SIZES |= {"mlp_width": 8192, "gated": True, "vocab": 32000, "tied": False}


def _llama(job, **changes):
    return lambda: plain.task(dataclasses.replace(job, **changes))


def _mixture():
    job = dataclasses.replace(mixtral.MIXTRAL_8X7B, layers=1, rows=4)
    return mixtral.task(job, mixtral.dense)


def _gpt():
    return gpt.task(2048, 6, 16, 16, dropout=0.0)


CASES = {
    "llama-8b-4-layers": (_llama(LLAMA_3_8B, layers=4, rows=2), _PLAIN),
    "llama-32k": (_llama(LLAMA_750M, layers=4, tokens=32768), _PLAIN),
    "scanned": (lambda: decoder.task(32, 2048, **_SIZES), _PLAIN | {"microbatches": 4}),
    "scanned-remat": (lambda: decoder.task(16, 4096, **_SIZES), _PLAIN | {"remat": "full"}),
    "gpt": (_gpt, _PLAIN),
    "gpt-unfused": (_gpt, _PLAIN | {"fuse": False}),
    "mixtral-1-layer": (_mixture, _PLAIN),
    "resnet-50": (lambda: Preset(mw.models.ResNetConfig(), 256, 1e-3, 1, "bfloat16").task(), {}),
    # The search fills the memory that it may, and recomputes the layers that do not fit.
    "full-memory": (_llama(LLAMA_750M, rows=32, tokens=4096), {"microbatches": 1}),
}


def _random(leaf):
    values = np.random.default_rng(0).uniform(
        0, 1000 if "int" in str(leaf.dtype) else 1, leaf.shape
    )
    return values.astype(leaf.dtype)


def measure(preset, name):
    """A step's seconds and bytes, and the plans for the preset and for the GPU at hand."""
    mw.initialize()
    task = CASES[name][0]()
    plan = mw.plan(task, mw.Cluster(preset, 1), **CASES[name][1])
    trainer, batch = mw.Trainer(task, plan), jax.device_put(jax.tree.map(_random, task.batch))
    for _ in range(3):
        float(trainer.step(batch).loss)
    start = time.perf_counter()
    results = [trainer.step(batch) for _ in range(_STEPS)]
    assert np.isfinite(float(results[-1].loss))
    seconds = (time.perf_counter() - start) / _STEPS
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    del trainer
    pins = {name: getattr(plan, name) for name in ("microbatches", "remat", "remat_layers", "fuse")}
    return seconds, peak, plan.estimate, mw.plan(task, **pins).estimate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="of the GPU at hand, such as h100")
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    print(f"{'case':18} {'ms':>7} {'preset':>7} {'at hand':>7} {'GB':>6} {'estimate':>8}")
    errors, spawn = [], multiprocessing.get_context("spawn")
    for name in arguments.names or CASES:
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            seconds, peak, *estimates = pool.submit(measure, arguments.preset, name).result()
        errors.append([each.step_seconds / seconds - 1 for each in estimates])
        times = " ".join(f"{error:+7.1%}" for error in errors[-1])
        sizes = f"{peak / 1e9:6.1f} {estimates[0].peak_bytes / peak - 1:+8.1%}"
        print(f"{name:18} {seconds * 1e3:7.1f} {times} {sizes}", flush=True)
    print(
        "Mean error of time: {:.1%} by the preset, {:.1%} at hand".format(*np.abs(errors).mean(0))
    )


if __name__ == "__main__":
    main()
