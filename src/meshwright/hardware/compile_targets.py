"""Devices to compile for when a cluster is not at hand: described GPUs, or simulated CPUs.

XLA's GPU compiler needs only a description of the card, a `GpuTargetConfigProto`. The figures here
are those of XLA's `backends/gpu/target_config/specs`, for the SXM cards.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import xla
from jaxlib import xla_client

from meshwright.hardware import cuda_plugin
from meshwright.hardware.cluster import Cluster
from meshwright.hardware.presets import PRESETS


@dataclasses.dataclass(frozen=True)
class Card:
    """What differs between NVIDIA's cards. Sizes are in bytes, and a core is an SM."""

    name: str
    compute_capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    shared_memory: int
    l2_cache: int
    memory: int
    memory_bandwidth: int


CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 167936, 41943040, 85100068864, 2039040000000
    ),
    "a100-40gb": Card(
        "NVIDIA A100-SXM4-40GB", 8, 108, 64, 1.41, 167936, 41943040, 42298834944, 1555200000000
    ),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 233472, 52428800, 84942979072, 3352320000000
    ),
    "h200": Card(
        "NVIDIA H200 141GB HBM3e", 9, 132, 128, 1.98, 233472, 52428800, 151397597184, 4800000000000
    ),
    "b200": Card(
        "NVIDIA B200", 10, 148, 128, 1.965, 233472, 132644864, 191514411008, 7672320000000
    ),
}

# Of equal length, so that one can replace the other in a serialised program.
_CUDNN_ATTENTION, _STAND_IN = b"__cudnn$fmha", b"standin$fmha"


def compiles_for_gpus(cluster: Cluster) -> bool:
    """Whether the cluster's card is described here, and XLA's GPU compiler is installed."""
    return cluster.platform == "gpu" and cluster.preset in CARDS and cuda_plugin.installed()


def card_memory(cluster: Cluster) -> int:
    """All of a device's bytes. A GPU's preset has a round number below them."""
    name = cluster.preset or ""
    as_sold = name in CARDS and cluster.memory == PRESETS[name].memory
    return CARDS[name].memory if as_sold else cluster.memory


def compile_devices(cluster: Cluster, count: int | None = None) -> list[jax.Device]:
    """The first `count` of a cluster's devices, or what stands for them. Do not run on them."""
    count = count or cluster.devices
    if len(cluster.members) >= count:
        return list(cluster.members[:count])
    if not compiles_for_gpus(cluster):
        return _cpus(count)
    assert cluster.preset is not None
    # XLA's scheduler spends what memory it is told of on overlap.
    card = dataclasses.replace(CARDS[cluster.preset], memory=card_memory(cluster))
    return _gpus(card, cluster.hosts, cluster.host_devices)[:count]


@contextlib.contextmanager
def deviceless() -> Iterator[None]:
    """Compile for described GPUs inside this block."""
    with contextlib.ExitStack() as stack:
        # A program that was never tuned, and has no plan of cuDNN's, must not reach a real run.
        stack.callback(use_cache, jax.config.values["jax_enable_compilation_cache"])
        use_cache(False)
        if jax.__version_info__ >= (0, 12):
            # This XLA has cuDNN plan each attention call, which fails with no GPU. Under another
            # name the call is passed over, as earlier versions pass it over by themselves.
            stack.enter_context(_renaming("PRE_SCHEDULER", _CUDNN_ATTENTION, _STAND_IN))
            stack.enter_context(_renaming("POST_SCHEDULER", _STAND_IN, _CUDNN_ATTENTION))
        yield


def use_cache(wanted: bool) -> None:
    """Turn JAX's compilation cache on or off, though it has compiled already."""
    jax.config.update("jax_enable_compilation_cache", wanted)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def _renaming(stage: str, old: bytes, new: bytes) -> Iterator[None]:
    def renamed(program: bytes) -> bytes | None:
        return program.replace(old, new) if old in program else None

    name, at = f"meshwright_{stage.lower()}", xla.PipelineStage[stage]
    xla.register_hlo_module_transformation(renamed, name=name, stage=at, platforms="cuda")
    try:
        yield
    finally:
        xla.clear_hlo_module_transformation(name, at, "cuda")


@functools.cache
def _cpus(count: int) -> list[jax.Device]:
    """JAX's own CPU client has a fixed count and no compile-only form, so this is another."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return list(client.devices())


@functools.cache
def _gpus(card: Card, hosts: int, host_devices: int) -> list[jax.Device]:
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=_target_config(card),
        # Domains of the fast link, hosts in each, and devices in each host.
        topology=f"{hosts}x1x{host_devices}",
    )
    try:
        return describe().devices
    except NotImplementedError:
        cuda_plugin.register()
        return describe().devices


def _target_config(card: Card) -> str:
    features = "ACCELERATED_FEATURES" if card.compute_capability >= 9 else "NONE"
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{
            major: {card.compute_capability} feature_extension: {features}
          }}
          core_count: {card.cores}
          fpus_per_core: {card.fpus_per_core}
          clock_rate_ghz: {card.clock_ghz}
          shared_memory_per_core: {card.shared_memory}
          shared_memory_per_block_optin: {card.shared_memory - 1024}
          shared_memory_per_block: 49152
          l2_cache_size: {card.l2_cache}
          device_memory_size: {card.memory}
          memory_bandwidth: {card.memory_bandwidth}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: 2048
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
        }}
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 29 }}
    """
