"""As many FLOPs as a step has, spent on matmuls alone, by the library that is fastest here."""

import importlib.util
import timeit

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import job
from meshwright.distributed.tuning import keep_freed_memory


def build(member, machine):
    keep_freed_memory()
    # The job's largest matmul on one process.
    rows, inner, columns = machine.rows * job.CONTEXT // member.count, job.WIDTH, 4 * job.WIDTH
    count = round(job.flops(machine.rows) / member.count / (2 * rows * inner * columns))
    random = np.random.default_rng(0)
    left = random.standard_normal((rows, inner), np.float32)
    right = random.standard_normal((inner, columns), np.float32)
    placed = [jnp.asarray(array, machine.dtype) for array in (left, right)]
    compiled = jax.jit(jnp.matmul)

    def by_xla(count):
        for _ in range(count):
            result = compiled(*placed)
            if not machine.gpu:  # Queued matmuls would each have a result of their own to fill.
                result.block_until_ready()
        result.block_until_ready()

    candidates = [by_xla]
    if not machine.gpu and machine.dtype == "float32":
        candidates.append(_by_operator(left, right))
    if not machine.gpu and importlib.util.find_spec("torch"):
        candidates.append(_by_pytorch(left, right, machine.dtype, len(member.cores)))
    fastest = min(
        candidates, key=lambda run: min(timeit.repeat(lambda: run(1), number=1, repeat=10))
    )
    return lambda batch: fastest(count)


def _by_pytorch(left, right, dtype, threads):
    """Its kernels are the fastest on Intel processors, and in bfloat16."""
    import torch

    torch.set_num_threads(threads)
    return _by_operator(*(torch.from_numpy(x).to(getattr(torch, dtype)) for x in (left, right)))


def _by_operator(left, right):
    def run(count):
        for _ in range(count):
            left @ right

    return run
