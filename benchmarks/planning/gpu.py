"""The estimate for a GPU's preset against real steps on one such GPU.

    python -m benchmarks.planning.gpu PRESET [CASE ...]

Each case has a process of its own, as a device's peak of memory cannot be reset.
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import statistics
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
    """The plan's settings, then estimated and measured seconds, and the same of bytes."""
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
    settings = f"remat={plan.remat} remat_layers={plan.remat_layers}"
    return settings, plan.estimate.step_seconds, seconds, plan.estimate.peak_bytes, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="of the GPU at hand, such as h100")
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    print(
        f"{'case':18} {'ms':>7} {'estimate':>8} {'error':>7} {'GB':>6} {'estimate':>8} {'error':>7}"
    )
    errors, spawn = [], multiprocessing.get_context("spawn")
    for name in arguments.names or CASES:
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            settings, *figures = pool.submit(measure, arguments.preset, name).result()
        expected, seconds, nbytes, peak = figures
        errors.append(expected / seconds - 1)
        times = f"{seconds * 1e3:7.1f} {expected * 1e3:8.1f} {errors[-1]:+7.1%}"
        sizes = f"{peak / 1e9:6.1f} {nbytes / 1e9:8.1f} {nbytes / peak - 1:+7.1%}"
        print(f"{name:18} {times} {sizes}  {settings}", flush=True)
    print(f"Time: mean {statistics.mean(map(abs, errors)):.1%}, worst {max(errors, key=abs):+.1%}")


if __name__ == "__main__":
    main()
