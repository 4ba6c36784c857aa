"""`Target`: what lowering and the compiler must know of the devices. None need be at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from meshwright.hardware.cluster import Cluster
from meshwright.hardware.compile_targets import CARDS
from meshwright.hardware.compiler_options import compiler_options
from meshwright.sharding.topology import host_size

AMPERE, HOPPER = 8, 9


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    """"cpu", "gpu" or "tpu"."""
    host_devices: int
    """How many devices share the fast link. On CPUs, those of one process."""
    compute_capability: int = AMPERE
    """A GPU's major version: Ampere's if it is not known, and 0 if the GPU is not NVIDIA's."""

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Target":
        first = devices[0]
        if first.platform != "gpu":
            return cls(first.platform, host_size(devices))
        # AMD's cards give a name such as "gfx942".
        major = str(first.compute_capability).partition(".")[0]
        return cls("gpu", host_size(devices), int(major) if major.isdigit() else 0)

    @classmethod
    def of_cluster(cls, cluster: Cluster) -> "Target":
        if cluster.members:
            return cls.of(cluster.members)
        card = CARDS.get(cluster.preset or "")
        capability = card.compute_capability if card else AMPERE
        return cls(cluster.platform, cluster.host_devices, capability)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA's options for every program of a step."""
        return compiler_options(self.platform)
