"""Microbenchmarks of the local devices: matmuls, memory bandwidth, collectives and dispatch.

Every device runs each probe at once, as in a training step, so simulated devices that share cores
each get their share. A probe is repeated until it lasts long enough on the device at hand.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.hardware.presets import Link, Speeds
from meshwright.sharding.placement import place, to_host
from meshwright.sharding.topology import device_grid, host_size

_AXES = ("network", "link")
_TRIALS = 4
# Starting a program and waiting for it must be a small part of a trial.
_LEAST_SECONDS, _LEAST_CPU_SECONDS = 0.05, 0.01


@dataclasses.dataclass(frozen=True)
class _Work:
    """What one device does in a trial: enough to hide the dispatch and overflow the caches."""

    sides: tuple[int, ...]
    flops: float
    array_bytes: int
    message_bytes: int


def measure(devices: Sequence[Any]) -> Speeds:
    """Time the devices. Each process that has one of them must call this."""
    host, cpu = host_size(devices), devices[0].platform == "cpu"
    mesh = Mesh(device_grid(devices, 1, len(devices) // host, host)[0], _AXES)
    if cpu:  # In a shorter trial, the system may never spread the threads over the cores.
        work = _Work((128, 512), 1e10 / host, max(2**20, 2**27 // host), 2**21)
    else:
        work = _Work((256, 1024, 2048, 4096, 8192), 2e12, 2**29, 2**26)
    # Collectives come first, as they also bring the processes into step.
    links = {axis: _link(mesh, axis, work) for axis in _AXES if mesh.shape[axis] > 1}
    products = tuple((side, _matmul(mesh, side, jnp.float32, work.flops)) for side in work.sides)
    largest, rate = products[-1]
    flops = _matmul(mesh, largest, jnp.bfloat16, work.flops)
    stream = _seconds(mesh, lambda x, _: x + 1, (work.array_bytes // 4,), jnp.float32, 2)
    memory_bandwidth = 2 * work.array_bytes / stream
    dispatch, speedup = _dispatch(mesh), 1.0
    if cpu and len(devices) > 1 and devices[0].process_index == jax.process_index():
        alone = _matmul(Mesh([[devices[0]]], _AXES), largest, jnp.float32, work.flops * host)
        speedup = min(max(alone / rate, 1.0), len(devices))
    unused = next(iter(links.values()), Link(memory_bandwidth, 0.0))
    return Speeds(
        flops=flops,
        float32_flops=max(rate for _, rate in products),
        memory_bandwidth=memory_bandwidth,
        link=links.get("link", unused),
        network=links.get("network", unused),
        dispatch=dispatch,
        measured=True,
        products=products,
        speedup_alone=speedup,
    )


def _matmul(mesh: Mesh, side: int, dtype: Any, flops: float) -> float:
    each = 2 * side**3
    count = min(max(1, round(flops / each)), 2000)
    return each / _seconds(mesh, jnp.matmul, (side, side), dtype, count, operand=(side, side))


def _link(mesh: Mesh, axis: str, work: _Work) -> Link:
    def reduce(x: jax.Array, _: jax.Array) -> Any:
        return jax.lax.pmean(x, axis)

    size, hops = mesh.shape[axis], 2 * (mesh.shape[axis] - 1)
    small = _seconds(mesh, reduce, (size,), jnp.float32, max(4, 64 // size))
    large = _seconds(mesh, reduce, (work.message_bytes // 4,), jnp.float32, 2)
    # On a busy machine noise can make the two times alike.
    return Link(hops * work.message_bytes / size / max(large - small, large / 4), small / hops)


def _dispatch(mesh: Mesh, count: int = 20) -> float:
    call = jax.jit(jnp.negative)
    return (
        _best(lambda x: functools.reduce(lambda y, _: call(y), range(count), x), _fill(mesh))
        / count
    )


def _seconds(
    mesh: Mesh,
    step: Callable[[jax.Array, jax.Array], Any],
    shape: tuple[int, ...],
    dtype: Any,
    count: int,
    operand: tuple[int, ...] = (1,),
) -> float:
    """The time of `x = step(x, y)` on every device, where `x` has `shape` and `y` has `operand`.

    It is repeated `count` times, or more on a fast device. All processes repeat it alike.
    """

    def repeat(x: jax.Array, y: jax.Array, count: jax.Array) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, x: step(x, y), x)

    spec = P(_AXES)
    each = jax.shard_map(
        repeat, mesh=mesh, in_specs=(spec, spec, P()), out_specs=spec, check_vma=False
    )
    # The count is an argument, or XLA could merge the repeats into one pass.
    program, y = jax.jit(each, donate_argnums=0), _fill(mesh, operand, dtype)

    def trial(count: int) -> float:
        return _best(lambda x: program(x, y, count), _fill(mesh, shape, dtype))

    least = _LEAST_CPU_SECONDS if mesh.devices.flat[0].platform == "cpu" else _LEAST_SECONDS
    while (longest := _longest(mesh, seconds := trial(count))) < least:
        count = math.ceil(1.5 * count * least / longest)
    return seconds / count


def _longest(mesh: Mesh, seconds: float) -> float:
    """Of each process's own time."""
    own = place(np.full(mesh.size, seconds, np.float32), NamedSharding(mesh, P(_AXES)))
    return float(to_host(own).max())


def _fill(mesh: Mesh, shape: tuple[int, ...] = (1,), dtype: Any = jnp.float32) -> jax.Array:
    # The product of two such matrices is a third, so values neither overflow nor vanish.
    value = np.asarray(1 / shape[0], dtype)
    whole = np.broadcast_to(value, (mesh.size * shape[0], *shape[1:]))
    return place(whole, NamedSharding(mesh, P(_AXES)))


def _best(run: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    """The shortest of a few trials, after one that compiles: other load only ever adds time."""
    times = []
    for _ in range(1 + _TRIALS):
        start = time.perf_counter()
        x = run(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times[1:])
