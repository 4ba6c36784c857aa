"""A plainly written Llama-3 8B on 8 H100s against JAX tuned by hand, by XLA's GPU compiler.

    python -m benchmarks.kernels.compiled [--tokens 8192 32768] [--layers 32]

It needs the `cuda` extra, and no GPU. Times are by XLA's cost model, which has none for cuDNN.
"""

import argparse
import collections
import dataclasses
import os
import re
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_collect_cost_model_stats"

import meshwright as mw
from benchmarks.kernels import by_hand, plain
from benchmarks.kernels.job import LLAMA_3_8B, LONG
from meshwright.hardware.compile_targets import compile_devices, deviceless
from meshwright.runtime.check import hlo
from meshwright.runtime.check.collectives import collectives

CLUSTER = mw.Cluster("h100", 8)
FSDP = {"shard": "weights", "regather": True, "remat": "full"}
OTHER_PLANS = {
    "tensor=4, sequence parallel": {"data": 2, "tensor": 4, "sequence_parallel": True, **FSDP},
    "4 stages": {"data": 2, "tensor": 1, "stages": 4, "remat": "full"},
}
_TIME = re.compile(r'"exec_time_us":([\d.e+-]+)')


def figures(program):
    runs, memory = list(hlo.runs(program.as_text())), program.memory_analysis()
    seconds = collections.Counter()
    for each, times, _ in runs:
        kernel = each.opcode in ("fusion", "custom-call", "copy")
        if kernel and (time := _TIME.search(each.rest)):
            seconds[next((x for x in ("__cublas", "__triton") if x in each.rest), "")] += (
                times * float(time[1]) / 1e6
            )
    moved = collections.Counter()
    for each, times in collectives(runs, {"data": CLUSTER.devices}).items():
        if each.kind in ("all-gather", "reduce-scatter"):
            # A reduce-scatter's result is one shard of what it moves.
            shards = CLUSTER.devices if each.kind == "reduce-scatter" else 1
            moved[each.overlapped] += times * each.nbytes * shards
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "memory, GB": (held + memory.temp_size_in_bytes) / 1e9,
        "temporaries, GB": memory.temp_size_in_bytes / 1e9,
        "matmuls, ms": seconds["__cublas"] * 1e3,
        "other kernels, ms": (seconds[""] + seconds["__triton"]) * 1e3,
        # The model takes a norm in Triton for a thousand times its bytes' worth.
        "those not Triton's, ms": seconds[""] * 1e3,
        "share overlapped": moved[True] / moved.total(),
    }


def checked(job, **pins):
    task = plain.task(job)
    return mw.check(task, plan := mw.plan(task, CLUSTER, **pins), CLUSTER), plan


def against_the_peer(job):
    check, plan = checked(job, data=CLUSTER.devices, microbatches=1, **FSDP)
    with deviceless():
        theirs = figures(by_hand.compiled(job, compile_devices(CLUSTER))[1])
    print(f"{job.tokens:,} tokens in a row   Meshwright  by hand  ratio")
    for name, found in figures(*check.programs).items():
        print(f"  {name:24}{found:8.2f} {theirs[name]:8.2f} {found / theirs[name]:6.2f}")
    print(f"  {'estimated memory, GB':24}{plan.estimate.peak_bytes / 1e9:8.2f}", flush=True)


def growth():
    """The temporaries of the long job in tiles, by the CPU's compiler, and of a longer row."""
    jobs = (dataclasses.replace(LONG, tokens=LONG.tokens * n) for n in (1, 4))
    checks = (mw.check(plain.task(job), mw.Plan()) for job in jobs)
    short, long = (x.programs[0].memory_analysis().temp_size_in_bytes / 1e9 for x in checks)
    print(f"In tiles on a CPU: {short:.2f} GB, and {long / short:.2f} times that for 4x the row")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[8192, 32768])
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    arguments = parser.parse_args()
    if compile_devices(CLUSTER)[0].platform != "gpu":
        sys.exit("XLA's GPU compiler is missing. Install the cuda extra.")
    growth()
    job = dataclasses.replace(LLAMA_3_8B, layers=arguments.layers, rows=CLUSTER.devices)
    for tokens in arguments.tokens:
        against_the_peer(dataclasses.replace(job, tokens=tokens))
    for name, pins in OTHER_PLANS.items():
        check, plan = checked(job, microbatches=4, **pins)
        print(
            f"{name}: {check.peak_bytes / 1e9:.1f} GB, "
            f"estimated {plan.estimate.peak_bytes / 1e9:.1f}; "
            f"{check.kernels['cuDNN attention, backward']} backward calls of cuDNN "
            f"for {job.layers} layers and {plan.microbatches} micro-batches",
            flush=True,
        )


if __name__ == "__main__":
    main()
