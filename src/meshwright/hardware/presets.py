"""Peak FLOP/s, memory, bandwidth and interconnect of the GPUs and TPUs known by name."""

import dataclasses
import re
from typing import Any

from meshwright.errors import Error, listing

#: What the host takes to start one program, where it was not measured.
DISPATCH_SECONDS = 200e-6
#: One hop of a collective, inside a host and between hosts, where it was not measured.
LINK_LATENCY, NETWORK_LATENCY = 2e-6, 10e-6
#: The share of its peak that a device keeps up in huge matmuls, where nothing else is known.
SUSTAINED = 0.8
_TPU_SUSTAINED = 0.85
#: The shares of a device's memory that the search leaves free. 5% is for the estimate's error.
#: JAX's pool leaves out 10% of a GPU, and a GPU preset's memory is already 6% under its card's.
POOL_RESERVE, RESERVE, CARD_RESERVE = 0.05, 0.1, 0.15


@dataclasses.dataclass(frozen=True)
class Link:
    """One device's connection to others.

    Measured figures are those for which an all-reduce of `n` bytes on `k` devices takes
    `2 * (k - 1) * (latency + n / k / bandwidth)` seconds, as it does on a ring.
    """

    #: Bytes a second, one way.
    bandwidth: float
    #: Seconds for one hop.
    latency: float
    #: How many such links a device can use at once: two for each axis of a torus, otherwise one.
    count: float = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speeds:
    """The rates of one device while all the others work too."""

    #: FLOP/s of large dense matmuls in bfloat16.
    flops: float
    #: The same in float32, at JAX's default precision unless another was set when measuring.
    float32_flops: float
    #: Bytes read plus bytes written, in a second.
    memory_bandwidth: float
    #: To devices in the same host or TPU slice.
    link: Link
    #: To devices in other hosts or slices.
    network: Link
    #: Seconds that the host takes to start one program on all its devices.
    dispatch: float = DISPATCH_SECONDS
    #: The share of `flops` that huge matmuls reach, for hours. Power and heat set it.
    sustained: float = SUSTAINED
    #: Whether these are rates that were reached. Otherwise they are peaks, which never are.
    measured: bool = False
    #: Measured only: a side, and the FLOP/s of float32 square matmuls with it, by rising side.
    products: tuple[tuple[int, float], ...] = ()
    #: How many times faster a device computes while the others idle. Simulated CPU devices share
    #: their cores, so for them it is above 1, and a pipeline's bubble is not all lost.
    speedup_alone: float = 1.0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Speeds":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        nested: dict[str, Any] = {name: Link(**data[name]) for name in ("link", "network")}
        nested["products"] = tuple((side, rate) for side, rate in data["products"])
        return cls(**data | nested)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A kind of device, with its bytes of memory and the most that share the fast link."""

    name: str
    platform: str
    memory: int
    host_devices: int
    speeds: Speeds
    #: The name of the preset that this is, or that a cluster file starts from.
    preset: str | None = None
    #: The share of `memory` that the search leaves free.
    reserve: float = RESERVE


def reserve_for(platform: str) -> float:
    """The reserve for a memory that the user gave, which may be all of a card's."""
    return CARD_RESERVE if platform == "gpu" else RESERVE


def _gpu(
    name: str, tflops: int, memory: int, bandwidth: int, link: int, network: int, sustained: float
) -> Hardware:
    speeds = Speeds(
        flops=tflops * 1e12,
        # JAX multiplies float32 as TensorFloat-32, at half the rate.
        float32_flops=tflops * 1e12 / 2,
        memory_bandwidth=bandwidth * 1e9,
        link=Link(link * 1e9, LINK_LATENCY),
        network=Link(network * 1e9, NETWORK_LATENCY),
        sustained=sustained,
    )
    return Hardware(name, "gpu", memory * 10**9, 8, speeds, name)


def _tpu(
    name: str,
    tflops: int,
    memory: int,
    bandwidth: int,
    link: int,
    network: float,
    links: int,
    pod: int,
) -> Hardware:
    speeds = Speeds(
        flops=tflops * 1e12,
        # JAX rounds float32 operands to bfloat16.
        float32_flops=tflops * 1e12,
        memory_bandwidth=bandwidth * 1e9,
        link=Link(link * 1e9, 1e-6, links),
        network=Link(network * 1e9, NETWORK_LATENCY),
        sustained=_TPU_SUSTAINED,
    )
    return Hardware(name, "tpu", memory * 2**30, pod, speeds, name)


# TFLOP/s, GB (GiB for TPUs), and the GB/s of memory, link and network. docs/hardware.md says which
# are the vendors' peaks and which are assumed.
PRESETS = {
    hardware.name: hardware
    for hardware in (
        _gpu("a100", 312, 80, 2000, 300, 25, sustained=0.82),
        _gpu("a100-40gb", 312, 40, 1555, 300, 25, sustained=0.82),
        _gpu("h100", 989, 80, 3350, 450, 50, sustained=0.82),
        _gpu("h200", 989, 141, 4800, 450, 50, sustained=0.82),
        _gpu("b200", 2250, 180, 8000, 900, 50, sustained=0.7),
        _tpu("tpu-v4", 275, 32, 1200, 45, 6.25, links=6, pod=4096),
        _tpu("tpu-v5e", 197, 16, 819, 45, 3.125, links=4, pod=256),
        _tpu("tpu-v5p", 459, 95, 2765, 90, 6.25, links=6, pod=8960),
        _tpu("tpu-v6e", 918, 32, 1638, 90, 12.5, links=4, pod=256),
    )
}


#: What stands in for measuring the devices at hand, for a step too short to be worth it.
UNTIMED = {
    "cpu": Speeds(
        flops=5e10,
        float32_flops=5e10,
        memory_bandwidth=1e10,
        link=Link(2e9, 20e-6),
        network=Link(1e9, 100e-6),
        dispatch=50e-6,
    ),
    "gpu": PRESETS["a100"].speeds,
    "tpu": PRESETS["tpu-v4"].speeds,
}


def preset(name: str) -> Hardware:
    """The hardware of this name, however it is spelled: "H100", "TPU v5e", "v5e"."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower()).removeprefix("tpu").replace("a10080gb", "a100")

    for hardware in PRESETS.values():
        if plain(hardware.name) == plain(name):
            return hardware
    raise Error(
        f"Unknown device {name!r}. Use one of {listing(list(PRESETS), len(PRESETS))}, "
        "or describe yours in a cluster file."
    )
