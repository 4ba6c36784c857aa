"""Device order: mapping a plan's mesh onto hosts, so the busiest axis gets the fastest links."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils

from meshwright.errors import Error, whole_number


def device_grid(devices: Sequence[Any], stages: int, data: int, tensor: int) -> np.ndarray:
    """The devices in an array of shape `(stages, data, tensor)`.

    A tensor group fills a host first, then data replicas do, and stages cross hosts. Devices of one
    process keep the order given, except on TPUs, where each stage's axes follow the torus.
    """
    sizes = {"stages": stages, "data": data, "tensor": tensor}
    needed = math.prod(whole_number(name, size) for name, size in sizes.items())
    if needed != len(devices):
        raise Error(
            f"stages={stages}, data={data} and tensor={tensor} take {needed} devices, and there "
            f"are {len(devices)}. Choose degrees whose product is {len(devices)}."
        )
    ordered = sorted(devices, key=lambda device: (_host(device), device.process_index))
    grid = np.array(ordered, dtype=object).reshape(stages, data, tensor)
    if ordered[0].platform == "tpu":
        # Stage by stage, as mesh_utils would otherwise spread each stage over every process.
        return np.stack([_on_torus(stage) for stage in grid])
    return grid


def host_size(devices: Sequence[Any]) -> int:
    """How many of the devices share a fast network: a host of GPUs, a TPU slice, a CPU process.

    Where hosts differ, it is the largest size into which they all divide.
    """
    return math.gcd(*collections.Counter(map(_host, devices)).values())


def _host(device: Any) -> int:
    # The GPUs of a host have one slice index, even if each has a process of its own.
    index = None if device.platform == "cpu" else getattr(device, "slice_index", None)
    return int(device.process_index if index is None else index)


def _on_torus(stage: np.ndarray) -> np.ndarray:
    (data, tensor), devices = stage.shape, list(stage.flat)
    slices = len(set(map(_host, devices)))
    try:
        if slices == 1:
            return mesh_utils.create_device_mesh(
                stage.shape, devices, allow_split_physical_axes=True
            )
        return mesh_utils.create_hybrid_device_mesh(
            (data // slices, tensor), (slices, 1), devices, allow_split_physical_axes=True
        )
    except (ValueError, NotImplementedError, AssertionError):
        # These chips do not form a box, or one tensor group spans slices: keep hosts together.
        return stage
