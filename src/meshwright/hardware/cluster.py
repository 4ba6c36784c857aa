"""`mw.Cluster`: the devices, hosts and interconnect that a plan is for."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshwright.errors import Error, whole_number
from meshwright.hardware import cluster_file, local, presets, units
from meshwright.hardware.presets import Hardware, Link, Speeds
from meshwright.sharding.meshes import pick_devices
from meshwright.sharding.topology import host_size, transfer_fault

# A "host" may be a whole TPU slice or a rack of GPUs, of which a machine has only so many.
_MOST_IN_A_PROCESS = {"tpu": 4, "gpu": 8}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Cluster:
    """Like devices in hosts, with a fast link inside a host and a slower network between hosts.

    `memory` is bytes for each device, or text such as "40 GB". It overrides the preset's, as
    `host_devices` does. For TPUs a host is a whole slice. `reserve` is the share of the memory that
    `mw.plan` leaves free, for the runtime's own buffers and the estimate's error.

    >>> cluster = Cluster("h100", 64, memory="40 GB")
    >>> cluster.hosts, cluster.memory, cluster.speeds.link.bandwidth
    (8, 40000000000, 450000000000.0)
    """

    name: str
    #: How many devices there are.
    devices: int
    #: "cpu", "gpu" or "tpu".
    platform: str
    #: How many devices share the fast link. At most `devices`.
    host_devices: int
    #: Bytes on each device.
    memory: int
    #: The share of those that the search leaves free.
    reserve: float
    #: Whether the search may fill the reserve if nothing else fits: `memory` is the user's budget.
    budgeted: bool
    speeds: Speeds
    #: JAX's devices, in a local cluster. Otherwise empty.
    members: tuple[Any, ...]
    #: The preset that it is or starts from, if any.
    preset: str | None = dataclasses.field(compare=False)

    def __init__(
        self,
        name: str | Hardware,
        devices: int,
        *,
        memory: float | str | None = None,
        host_devices: int | None = None,
        reserve: float | str | None = None,
    ) -> None:
        if not isinstance(name, str | Hardware):
            raise TypeError(f"A cluster starts with a name: Cluster('h100', 8), not {name!r}.")
        kind = presets.preset(name) if isinstance(name, str) else name
        devices = whole_number("devices", devices)
        host = kind.host_devices if host_devices is None else host_devices
        nbytes = kind.memory if memory is None else _bytes(memory)
        usual = kind.reserve if nbytes == kind.memory else presets.reserve_for(kind.platform)
        vars(self).update(
            name=kind.name,
            devices=devices,
            platform=kind.platform,
            host_devices=min(whole_number("host_devices", host), devices),
            memory=nbytes,
            reserve=usual if reserve is None else units.share("reserve", reserve),
            budgeted=nbytes != kind.memory and reserve is None,
            speeds=kind.speeds,
            members=(),
            preset=kind.preset,
        )

    @staticmethod
    def local(
        devices: Sequence[Any] | int | None = None,
        *,
        memory: float | str | None = None,
        reserve: float | str | None = None,
    ) -> "Cluster":
        """The devices at hand: all of them, the first few, or those in a list.

        Nothing is measured until `speeds` is first read. In a job of several processes, all must
        read `speeds` and `memory` at the same point, and they get the same figures.
        """
        return _Local(
            tuple(pick_devices(devices)),
            None if memory is None else _bytes(memory),
            None if reserve is None else units.share("reserve", reserve),
        )

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        memory: float | str | None = None,
        reserve: float | str | None = None,
    ) -> "Cluster":
        """The cluster that a TOML file describes."""
        return Cluster(*cluster_file.read(Path(path)), memory=memory, reserve=reserve)

    @property
    def hosts(self) -> int:
        """The number of hosts. The last may be partly used."""
        return -(-self.devices // self.host_devices)

    @property
    def usable(self) -> int:
        """The bytes on each device, less the reserve."""
        return round(self.memory * (1 - self.reserve))

    def crosses(self, span: int) -> bool:
        """Whether groups of `span` neighbouring devices lie in several hosts."""
        return self.hosts > 1 and self.host_devices % span != 0

    def takes_stages(self, stages: int, devices: int) -> bool:
        """Whether JAX could send between so many stages, on this many devices of this kind.

        A stage is whole processes, or lies within one. A host may have one process for all it has.
        """
        if self.members and devices == self.devices:
            return transfer_fault(self.members, stages) is None
        each = math.gcd(self.host_devices, _MOST_IN_A_PROCESS.get(self.platform, 0))
        size = devices // stages
        return stages == 1 or devices <= each or size % each == 0 or each % size == 0

    def connection(self, span: int) -> Link:
        """The slowest link that groups of `span` neighbouring devices use.

        The span is `tensor` for a plan's tensor axis, `data * tensor` for its data axis, and all
        the devices for its stages.
        """
        return self.speeds.network if self.crosses(span) else self.speeds.link

    def __repr__(self) -> str:
        return f"Cluster({self.name!r}, {self.devices}, memory={self.memory})"


class _Local(Cluster):
    """Comparing or printing one measures nothing, and waits for no other process."""

    _key: tuple[tuple[Any, ...], int | None, float | None]

    def __init__(self, members: tuple[Any, ...], memory: int | None, reserve: float | None) -> None:
        vars(self).update(
            name="local",
            devices=len(members),
            platform=members[0].platform,
            host_devices=host_size(members),
            members=members,
            preset=None,
            reserve=presets.POOL_RESERVE if reserve is None else reserve,
            budgeted=memory is not None and reserve is None,
            _key=(members, memory, reserve),
        )

    @functools.cached_property
    def memory(self) -> int:
        return self._key[1] or local.memory(self.members)

    @functools.cached_property
    def speeds(self) -> Speeds:
        return local.speeds(self.members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Local) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        memory = "" if self._key[1] is None else f", memory={self._key[1]}"
        return f"Cluster.local({self.devices}{memory})"


def _bytes(memory: object) -> int:
    if isinstance(memory, str):
        memory = units.quantity("memory", memory, units.BYTES)
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"memory is a number of bytes or text such as '80 GB', not {memory!r}.")
    if not 1 <= float(memory) < math.inf:
        raise Error(f"memory={memory} is out of range. Give each device's bytes, such as 80e9.")
    return round(float(memory))
