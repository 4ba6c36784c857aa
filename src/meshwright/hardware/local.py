"""Memory and speeds of the local devices: probed once, cached on disk, equal on every process."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshwright.disk import cache_folder, replacing
from meshwright.hardware import probes
from meshwright.hardware.presets import Speeds
from meshwright.sharding.topology import host_size

# Raise it when a probe or a field changes, so that old files are not read.
_FORMAT = 4
_MESSAGE_BYTES = 2048
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def memory(devices: tuple[Any, ...]) -> int:
    """The bytes of the device that has the fewest. CPU devices divide their machine's memory."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in own]
    limit = min(filter(None, limits), default=None)
    reports = _gather([platform.node(), len(own), limit, _machine_memory()])
    sharing: collections.Counter[str] = collections.Counter()
    for machine, count, _, _ in reports:
        sharing[machine] += count
    return int(min(limit or total // sharing[name] for name, n, limit, total in reports if n))


@functools.cache
def speeds(devices: tuple[Any, ...]) -> Speeds:
    """What the first device's process has on disk, or else measures with the others."""
    owner, path = devices[0].process_index, _cache_path(devices)
    figures = _gather(_read(path))[owner]
    if figures is None and any(d.process_index == jax.process_index() for d in devices):
        figures = dataclasses.asdict(probes.measure(devices))
        if owner == jax.process_index():
            _write(path, figures)
    return Speeds.from_json(_gather(figures)[owner])


def _gather(value: Any) -> list[Any]:
    """Each process's `value`. It travels as text, as JAX would round numbers to 32 bits."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def _machine_memory() -> int:
    limits = [_system_file(path).strip() for path in _MEMORY_LIMITS]
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())])


def _cache_path(devices: tuple[Any, ...]) -> Path:
    # Unlike machines may share a home folder, and a container's name changes with every start.
    identity = [
        _FORMAT,
        jax.__version__,
        jax.config.values["jax_default_matmul_precision"],
        os.environ.get("XLA_FLAGS"),
        devices[0].device_kind,
        host_size(devices),
        len({device.process_index for device in devices}),
        re.findall(r"model name.*", _system_file("/proc/cpuinfo"))[:1] or platform.machine(),
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    ]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return cache_folder() / "speeds" / f"{devices[0].platform}-{len(devices)}-{digest}.json"


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _read(path: Path) -> dict[str, Any] | None:
    """The figures in a cache file, unless it is missing or damaged."""
    try:
        found = Speeds.from_json(json.loads(path.read_bytes()))
        rates = [found.flops, found.float32_flops, found.memory_bandwidth, found.dispatch]
        rates += [found.link.bandwidth, found.network.bandwidth, *dict(found.products).values()]
        return dataclasses.asdict(found) if all(0 < rate < math.inf for rate in rates) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _write(path: Path, figures: dict[str, Any]) -> None:
    # Where nothing can be written, the next run measures again.
    with contextlib.suppress(OSError), replacing(path) as stream:
        stream.write(json.dumps(figures, indent=2).encode())
