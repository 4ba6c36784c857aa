"""Dividing a host's accelerators among its processes, before JAX starts."""

import dataclasses
import itertools
import os
import re
import subprocess
import warnings
from collections.abc import Sequence

from meshwright.errors import Error


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """This is number `index` of the `count` processes that the job has on this host."""

    index: int
    count: int
    allotted: int | None = None
    """How many GPUs the scheduler has given to each. One that sees no more has its own."""
    scheduled: bool = False
    """Whether a wrapper may have given each its own `CUDA_VISIBLE_DEVICES`."""


def own_gpus(neighbours: Neighbours) -> list[int] | None:
    """This process's share of the GPUs that it sees, by their numbers. `None` leaves it to JAX."""
    index, count = neighbours.index, neighbours.count
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if count > 1 and "TPU_ML_PLATFORM" in os.environ and "TPU_VISIBLE_CHIPS" not in os.environ:
        raise Error(
            f"This host has {count} processes, and one process takes all of a host's TPU chips. "
            "Start one on each host."
        )
    if not (visible := len(_visible())):  # If there are any, nothing tells how many.
        return [index] if count > 1 else None
    fewer = neighbours.scheduled and visible < count and visible * count <= len(_installed())
    if visible <= (neighbours.allotted or 0) or fewer:
        return list(range(visible))
    each, rest = divmod(visible, count)
    if rest:
        counts = ", ".join(str(n) for n in range(1, visible + 1) if visible % n == 0)
        raise Error(
            f"This host's {count} processes cannot share {visible} GPU{'s' * (visible > 1)} "
            f"evenly. Start {counts} on each host, or change CUDA_VISIBLE_DEVICES. To try several "
            "processes on CPUs, use --cpu-devices 1 or mw.initialize(cpu_devices=1)."
        )
    return list(range(index * each, (index + 1) * each))


def identities(own: Sequence[int]) -> list[list[str]]:
    """The UUIDs of the GPUs that this process sees, and of those that it takes, where known."""
    installed = _installed()
    seen = [dict(enumerate(installed)).get(int(x), "") if x.isdecimal() else x for x in _visible()]
    known = all(name.startswith("GPU-") for name in seen) and max(own) < len(seen)
    return [seen, [seen[number] for number in own]] if known else [[], []]


def check_shares(processes: Sequence[Sequence[Sequence[str]]], speak: bool) -> None:
    """No process can tell alone that its share is right. These are the `identities` of all."""
    taken = [name for _, own in processes for name in own]
    idle = {name for seen, _ in processes for name in seen} - set(taken)
    fix = "Let all of a host's processes see the same GPUs, or give each JAX_LOCAL_DEVICE_IDS."
    if len(set(taken)) < len(taken):
        raise Error(f"The job's processes have only {len(set(taken))} GPUs, and share some. {fix}")
    if idle and speak:
        total = len(taken) + len(idle)
        warnings.warn(f"The job uses {len(taken)} of the {total} GPUs it sees. {fix}", stacklevel=2)


def _visible() -> list[str]:
    variables = (f"{kind}_VISIBLE_DEVICES" for kind in ("CUDA", "HIP", "ROCR"))
    if (listed := next((os.environ[x] for x in variables if x in os.environ), None)) is None:
        return _installed()
    # CUDA reads the list up to the first entry that names no GPU.
    names = (name.strip() for name in listed.split(","))
    return [*itertools.takewhile(lambda x: x.isdecimal() or x.startswith(("GPU-", "MIG-")), names)]


def _installed() -> list[str]:
    """The UUIDs of the GPUs that the driver shows to this process."""
    try:
        answer = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^GPU (?:.*UUID: ([\w-]+))?", answer.stdout, re.MULTILINE)
