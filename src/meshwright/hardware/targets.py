"""`Target`: what lowering and the compiler must know of the devices. None need be at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from meshwright.hardware.gpu_options import gpu_options
from meshwright.sharding.topology import host_size


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    """"cpu", "gpu" or "tpu"."""
    host_devices: int
    """How many devices share the fast link. On CPUs, those of one process."""

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Target":
        return cls(devices[0].platform, host_size(devices))

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA's options for every program of a step."""
        return gpu_options() if self.platform == "gpu" else {}
