"""The estimate of peak memory against XLA's GPU compiler, for plans of several architectures.

    python -m benchmarks.planning.memory [MODEL ...]

It needs the `cuda` extra, and no GPU.
"""

import argparse
import dataclasses
import os
import statistics
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import LLAMA_3_8B
from benchmarks.planning import decoder, gpt
from benchmarks.scale import mixtral
from meshwright.hardware.compile_targets import compile_devices
from meshwright.models.presets import Preset

MEAN_ERROR, MOST_UNDER = 0.10, 0.05

_PLAIN = {"data": 8, "tensor": 1, "stages": 1, "microbatches": 1, "shard": "none", "remat": "none"}
_PLAIN |= {"context": 1, "expert": 1, "sequence_parallel": False, "fuse": True}
_FSDP, _ZERO_1 = {"shard": "weights", "regather": True}, {"shard": "optimizer"}
_TENSOR, _STAGES = {"data": 2, "tensor": 4}, {"data": 4, "stages": 2, "schedule": "1f1b"}
_SEQUENCE = {"data": 1, "tensor": 4, "sequence_parallel": True}
_FULL, _SELECTIVE = {"remat": "full"}, {"remat": "selective"}
_SIZES = {"layers": 8, "width": 2048, "heads": 16, "kv_heads": 4, "head_dim": 128}
_SIZES |= {"mlp_width": 8192, "gated": True, "vocab": 32000, "tied": False}
_RESNET = mw.models.ResNetConfig(depths=(2, 2, 2, 2))

# A function that makes the task, and how each of its plans differs from plain data parallelism.
CASES = {
    "llama": (
        lambda: plain.task(dataclasses.replace(LLAMA_3_8B, layers=4, rows=16, tokens=4096)),
        [
            {},
            _FSDP,
            _FSDP | _FULL | {"microbatches": 2},
            _ZERO_1 | _SELECTIVE | {"microbatches": 2},
            _TENSOR | {"sequence_parallel": True, "microbatches": 2},
            _FSDP | {"data": 2, "context": 4},
            _STAGES | _ZERO_1 | {"microbatches": 4},
            _FSDP | _FULL | {"fuse": False},
            _TENSOR | _FSDP | _FULL | {"sequence_parallel": True, "microbatches": 4},
            _TENSOR | _ZERO_1 | _FULL | {"sequence_parallel": True, "microbatches": 4},
            _STAGES | {"data": 2, "tensor": 2, "sequence_parallel": True, "microbatches": 4},
        ],
    ),
    # With a small vocabulary and few weights on a device, what `tensor` moves is much of the peak.
    "split": (
        lambda: plain.task(dataclasses.replace(LLAMA_3_8B, layers=4, rows=8, vocabulary=8192)),
        [
            _STAGES | _SEQUENCE | {"microbatches": 4},
            _STAGES | _SEQUENCE | _FULL | {"microbatches": 4},
            _SEQUENCE | {"tensor": 8, "microbatches": 4},
        ],
    ),
    "scanned": (
        lambda: decoder.task(64, 4096, **_SIZES),
        [
            {},
            _FSDP | _FULL,
            _FSDP | _SELECTIVE | {"microbatches": 4},
            _TENSOR | _FULL | {"microbatches": 2},
            _STAGES | _FSDP | _FULL | {"microbatches": 4},
            _STAGES | _SEQUENCE | {"microbatches": 16},
            _STAGES | {"microbatches": 8, "schedule": "interleaved", "chunks": 2},
        ],
    ),
    "gpt": (
        lambda: gpt.task(1024, 4, 16, 128, length=1024),
        [
            {},
            {"fuse": False},
            _FSDP | _FULL,
            _TENSOR | _SELECTIVE | {"microbatches": 2, "fuse": False},
            _STAGES | {"microbatches": 4, "schedule": "zero-bubble"},
            _STAGES | _SELECTIVE | {"microbatches": 4, "schedule": "gpipe"},
        ],
    ),
    "mixtral": (
        lambda: mixtral.task(
            dataclasses.replace(mixtral.MIXTRAL_8X7B, layers=2, rows=16), mixtral.dense
        ),
        [
            _FSDP | {"expert": 8},
            _FSDP | _FULL | {"expert": 4, "microbatches": 2},
            _ZERO_1,
            _STAGES | _ZERO_1 | {"expert": 4, "microbatches": 4},
        ],
    ),
    "resnet": (
        lambda: Preset(_RESNET, 1024, 1e-3, 100, "bfloat16").task(),
        [{}, _FULL, _FSDP | {"microbatches": 2}, _STAGES | {"microbatches": 4}],
    ),
}
# Large enough that no pinned plan is refused.
CLUSTER = mw.Cluster("h100", 8, memory="1 TB")


def planned(task, changes):
    return mw.plan(task, CLUSTER, **_PLAIN | changes)


def describe(changes):
    return " ".join(f"{name}={value}" for name, value in changes.items()) or "data parallel"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(CASES))
    names = parser.parse_args().names or CASES
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(CASES)}")
    if compile_devices(CLUSTER)[0].platform != "gpu":
        sys.exit("XLA's GPU compiler is missing. Install the cuda extra.")
    errors = []
    print(f"{'model':8} {'compiler':>8} {'estimate':>8} {'error':>7}  plan")
    for name in names:
        task = CASES[name][0]()
        for changes in CASES[name][1]:
            plan = planned(task, changes)
            compiled, estimated = mw.check(task, plan, CLUSTER).peak_bytes, plan.estimate.peak_bytes
            errors.append(estimated / compiled - 1)
            figures = f"{compiled / 1e9:8.2f} {estimated / 1e9:8.2f} {errors[-1]:+7.1%}"
            print(f"{name:8} {figures}  {describe(changes)}", flush=True)
    mean = statistics.mean(map(abs, errors))
    print(f"{len(errors)} plans: mean {mean:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}")
    if mean > MEAN_ERROR or min(errors) < -MOST_UNDER:
        sys.exit(f"Missed the target: a mean of {MEAN_ERROR:.0%}, and {MOST_UNDER:.0%} under.")


if __name__ == "__main__":
    main()
