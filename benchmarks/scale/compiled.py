"""Jobs that need more than FSDP and tensor parallelism, on H100s, by XLA's GPU compiler.

    python -m benchmarks.scale.compiled [JOB ...] [--layers 32]

It needs the `cuda` extra, and no GPU.
"""

import argparse
import collections
import dataclasses
import math
import os
import re
import sys
import time

os.environ["JAX_PLATFORMS"] = "cpu"

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import LLAMA_3_8B
from benchmarks.scale import clip, mixtral
from meshwright.hardware.compile_targets import compile_devices
from meshwright.hardware.targets import Target
from meshwright.lowering.step import lower
from meshwright.planner.estimate.footprint import Footprint, row_share
from meshwright.planner.estimate.workload import Workload
from meshwright.plans.printing import settings_of
from meshwright.runtime.check import hlo
from meshwright.task import traced

CLUSTER = mw.Cluster("h100", 64)
FSDP = {"shard": "weights", "regather": True, "tensor": 1, "stages": 1}


def checked(name, task, cluster=CLUSTER, **pins):
    start = time.perf_counter()
    plan = mw.plan(task, cluster, **pins)
    planned, check = time.perf_counter() - start, mw.check(task, plan, cluster)
    settings = ", ".join(f"{k}={v}" for k, v in settings_of(plan).items() if k != "cuts")
    print(
        f"{name}: {settings}\n  planned in {planned:.0f} s; {check.peak_bytes / 1e9:.1f} GB of "
        f"{cluster.memory / 1e9:.0f}, estimated {plan.estimate.peak_bytes / 1e9:.1f}",
        flush=True,
    )
    return plan, check


def temporaries(check):
    return max(program.memory_analysis().temp_size_in_bytes for program in check.programs)


def long_context(layers):
    job = dataclasses.replace(LLAMA_3_8B, tokens=131072, rows=8, layers=layers)
    checked("Llama-3 8B, 8 rows of 131,072 tokens", plain.task(job))


def doubling(layers):
    """The temporaries hold the gradients and the gathered weights too, which a short row shows."""
    job, found = dataclasses.replace(LLAMA_3_8B, rows=1, layers=min(layers, 4)), []
    for context in (4, 8):
        pins = {"context": context, "remat": "none", **FSDP}
        cluster, sizes = mw.Cluster("h100", context), []
        for tokens in (131072, 1024):
            task = plain.task(dataclasses.replace(job, tokens=tokens))
            sizes.append(temporaries(checked(f"{tokens:,} tokens", task, cluster, **pins)[1]))
        found.append((sizes[0], sizes[0] - sizes[1]))
    for name, before, after in zip(("temporaries", "activations"), *found, strict=True):
        print(f"Doubling context: {name} {after / before:.2f} of {before / 1e9:.1f} GB")


def experts(layers, forms=tuple(mixtral.FORMS)):
    job = dataclasses.replace(mixtral.MIXTRAL_8X7B, rows=64, layers=layers)
    for form in forms:
        task = mixtral.task(job, mixtral.FORMS[form])
        plan, check = checked(f"Mixtral, {form}", task, expert=8, **FSDP)
        step = lower(traced(task), plan, Target.of_cluster(CLUSTER))
        (graph,) = (piece.graph for (piece,) in step.pieces.values())
        op = next(op for op in graph.walk() if op.name == "experts")
        dispatch, held = op.params["dispatch"], op.inputs[op.params["roles"].index("stack") + 1]
        tokens = job.rows * job.tokens / plan.devices
        passes = 3 if plan.remat == "none" else 4
        routed = passes * 6 * job.width * job.mlp_width * mixtral.TOP * tokens * layers
        load = tokens / plan.microbatches * mixtral.TOP / dispatch.experts
        done = block_flops(check) * dispatch.experts * math.ceil(load / dispatch.block)
        sent = sum(x.nbytes for x in check.collectives if x.kind == "all-to-all")
        print(
            f"  {held.shape[0]} of 8 experts on a device; matmuls {done / routed:.2f} of the routed"
            f"; all-to-alls {sent / 1e9:.2f} GB, estimated {estimated_traffic(step) / 1e9:.2f}",
            flush=True,
        )


def block_flops(check):
    """Of one trip of each loop over blocks, without what only uneven routing runs."""
    runs, total = list(hlo.runs(check.programs[0].as_text())), 0
    shapes = {x.name: re.search(r"\[([\d,]*)\]|$", x.result)[1] or "" for x, _, _ in runs}
    for each, times, callers in runs:
        open_ended = sum(map(hlo.is_open_ended, callers))
        branches = any(x.opcode == "conditional" for x in callers)
        if "__cublas" in each.rest and open_ended == 1 and not branches:
            names = (each.name, *re.findall(r"%([\w.-]+)", each.rest)[:2])
            total += 2 * times * math.prod(math.prod(hlo.numbers(shapes[x])) for x in names) ** 0.5
    return total


def estimated_traffic(step):
    share = Footprint(Workload(step.task, step.target, fuse=True)).share(step)
    table = share.collectives(step.plan.remat, "expert", step.plan.expert)
    _, fixed, scaled = table.columns
    whole = table.total(fixed + row_share(step) * scaled).sum()
    return whole / step.plan.expert * step.microbatches.count


def contrastive(layers):
    checked("CLIP, 65,536 pairs", clip.task(65536), mw.Cluster("h100", 8))


def hybrid(layers):
    job = dataclasses.replace(LLAMA_3_8B, rows=128, layers=layers)
    plan, check = checked("HSDP", plain.task(job), shard_group=8, microbatches=2, **FSDP)
    crossing = collections.Counter()
    for each in check.collectives:
        crossing[each.kind] += each.nbytes * ("replica" in each.axis)
    shards = sum(x.nbytes for x in plan.report.variables)
    across = ", ".join(f"{kind} {nbytes:,}" for kind, nbytes in crossing.items())
    print(f"  bytes across hosts: {across}; a device's gradients {shards:,}")


def bubble(layers):
    for name in ("1f1b", "zero-bubble", "zero-bubble-v"):
        found = mw.schedules.simulate(mw.schedules.build(name, stages=4, microbatches=16), 1, 1, 1)
        print(f"{name}: bubble {found.bubble:.1%}, {found.peak_activations:g} in flight")


JOBS = {x.__name__: x for x in (long_context, doubling, experts, contrastive, hybrid, bubble)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    parser.add_argument("--forms", nargs="+", choices=mixtral.FORMS, default=list(mixtral.FORMS))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.jobs if name not in JOBS]:
        parser.error(f"unknown job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    if compile_devices(CLUSTER)[0].platform != "gpu":
        sys.exit("XLA's GPU compiler is missing. Install the cuda extra.")
    for name in arguments.jobs or JOBS:
        JOBS[name](arguments.layers, *[arguments.forms] * (name == "experts"))


if __name__ == "__main__":
    main()
