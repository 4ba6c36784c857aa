"""CPU affinity: sharing a machine's cores among its processes."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path


def available() -> list[int]:
    """The cores that this process may use, with the threads of one physical core side by side."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=_position)


def share(cores: Sequence[int], index: int, count: int) -> list[int]:
    """The part of `cores` for process `index` of `count`. Parts overlap only if cores run short."""
    start = index * len(cores) // count
    stop = (index + 1) * len(cores) // count
    return list(cores[start : max(stop, start + 1)])


def pin(cores: Sequence[int]) -> None:
    """Keep this thread, and those that it starts later, on `cores`. Only Linux can."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)


def _position(core: int) -> tuple[int, int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        package = int((topology / "physical_package_id").read_text())
        return package, int((topology / "core_id").read_text()), core
    except (OSError, ValueError):
        return 0, core, core
