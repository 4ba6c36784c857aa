"""From FLOPs and bytes to seconds: a roofline for kernels, and a ring model for collectives."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from meshwright.hardware.presets import Link, Speeds
from meshwright.hardware.traits import Traits
from meshwright.planner.estimate.segments import Array

# By a device's links, the smallest torus whose axes close into rings: 16 by 16, and 4 by 4 by 4.
_WRAPS: dict[float, int] = {4: 256, 6: 64}


@dataclasses.dataclass(frozen=True)
class Ring:
    """The price of a gather among some devices: of a scatter too, and half that of a reduction."""

    devices: int = 1
    latency: float = 0.0
    seconds_per_byte: float = 0.0
    exchange: float = 0.0
    """The seconds for each byte that a device has in an all-to-all."""
    crosses: bool = False
    """Whether it leaves a host or a slice."""

    def gather(self, nbytes: Any, messages: Any = 1) -> Any:
        """The seconds to make `nbytes` whole on every device."""
        return messages * self.latency + nbytes * self.seconds_per_byte


@dataclasses.dataclass(frozen=True)
class Rates:
    """What a cluster's devices and links reach."""

    platform: str
    devices: int
    host_devices: int
    speeds: Speeds
    traits: Traits

    def peak(self, half: bool) -> float:
        return self.speeds.flops if half else self.speeds.float32_flops

    @functools.cached_property
    def bandwidth(self) -> float:
        return self.speeds.memory_bandwidth * self._reached(self.traits.stream)

    def kernels(self, columns: Array, share: float, working: float) -> tuple[Array, Array]:
        """The seconds of each row of `Share.kernels`, and whether it is a matmul.

        A device has `share` of the rows, and passes over `working` bytes between two uses of one.
        """
        (half, library), traits = (columns[0], columns[11]), self.traits
        flops, elements, draws, moved = (columns[i] + share * columns[i + 1] for i in (3, 5, 7, 9))
        thinness = columns[1] + columns[2] / share
        edges = 1 + traits.edge * thinness
        rate = np.where(half, self.peak(True), self.peak(False)) * self._sustained
        # Where matmuls are no faster in 16 bits, the other operations are not either.
        vector = max(self.peak(True), self.peak(False)) / traits.element
        compute = flops * edges / rate + (elements + draws * traits.draw) / vector
        # A score takes twice a head's size in FLOPs, and that is much the shortest side.
        moved = moved + library * flops * thinness / 2 * traits.attention
        bandwidth = np.where(flops > 0, 1, traits.fused / traits.stream) * self.bandwidth
        if traits.cache:  # A core stalls for whatever has left its cache.
            missed = max(1 - traits.cache / max(working, 1), 0)
            return compute + missed * moved / bandwidth + traits.launch, flops > 0
        # However small, a kernel's bytes take no more than five times their own time.
        ramp = traits.ramp * moved / (moved + traits.ramp / 4 + 1) / self.bandwidth
        return np.maximum(compute, moved / bandwidth) + ramp + traits.launch, flops > 0

    @functools.cached_property
    def _sustained(self) -> float:
        if not self.speeds.products:
            return self._reached(self.speeds.sustained)
        # The largest measured matmul has edges too.
        return self.traits.probed * (1 + 3 * self.traits.edge / self.speeds.products[-1][0])

    def ring(self, devices: int, stride: int, stage: int) -> Ring:
        """For groups of `devices` that lie `stride` apart, in stages of `stage` devices."""
        inside = self.host_devices % (devices * stride) == 0 or self.devices <= self.host_devices
        near = devices if inside else math.gcd(devices, max(self.host_devices // stride, 1))
        link, network = self._link(near, stage), self._network
        # Each host's members share the traffic to other hosts, as each has its own adapter.
        far, axes = devices // near, max(link.count / 2, 1)
        hops = math.ceil(axes * (near ** (1 / axes) - 1) - 1e-9)
        return Ring(
            devices,
            (hops * link.latency + (far - 1) * network.latency) * self.traits.skew,
            (1 - 1 / near) / (link.bandwidth * link.count)
            + (far - 1) / devices / network.bandwidth,
            max((near - 1) / (link.bandwidth * link.count), (devices - near) / network.bandwidth)
            / devices,
            far > 1,
        )

    def send(self, nbytes: Array, crosses_hosts: Array) -> Array:
        """The seconds from one device to another, over one link."""
        near, far = self._link(1, 1), self._network
        return np.where(
            crosses_hosts,
            far.latency + nbytes / far.bandwidth,
            near.latency + nbytes / near.bandwidth,
        )

    def _link(self, devices: int, stage: int) -> Link:
        """On a torus, a group gets the dims that it fills of its stage, and at least one."""
        link, stage = self.speeds.link, min(stage, self.host_devices)
        count = float(link.count)
        if count > 2 and devices < stage:
            count = max(count * math.log(devices, stage), 2)
        if self.platform == "tpu" and self.host_devices < _WRAPS.get(link.count, 0):
            count /= 2
        bandwidth = link.bandwidth * self._reached(self.traits.link)
        return Link(bandwidth, link.latency, min(count, max(devices - 1, 1)))

    @functools.cached_property
    def _network(self) -> Link:
        network = self.speeds.network
        bandwidth = network.bandwidth * network.count * self._reached(self.traits.network)
        return Link(bandwidth, network.latency)

    def _reached(self, share: float) -> float:
        return self.traits.probed if self.speeds.measured else share
