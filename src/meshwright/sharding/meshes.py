"""`mw.mesh`: meshes with automatic axes, which XLA partitions, as unmodified models need."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from meshwright.errors import Error, whole_number


def mesh(devices: Sequence[Any] | int | None = None, **axes: int) -> Mesh:
    """Arrange devices along named axes. One size may be -1, which takes what is left.

    `devices` is a list, whose order is kept, or a count; the default is all of them.

    >>> dict(mesh(4, data=2, tensor=-1).shape)
    {'data': 2, 'tensor': 2}
    """
    chosen = pick_devices(devices)
    sizes = _sizes(axes or {"data": -1}, len(chosen))
    shape = tuple(sizes.values())
    if devices is None and chosen[0].platform == "tpu":
        return Mesh(mesh_utils.create_device_mesh(shape, chosen), tuple(sizes))
    return Mesh(np.array(chosen).reshape(shape), tuple(sizes))


def pick_devices(devices: Sequence[Any] | int | None) -> list[Any]:
    """The devices that a list, a count or `None` (all of them) stands for."""
    if devices is None:
        return list(jax.devices())
    if isinstance(devices, int):
        if whole_number("devices", devices) > jax.device_count():
            raise Error(
                f"{devices} devices were asked for, and there are {jax.device_count()}. To "
                f"simulate more, call mw.initialize(cpu_devices={devices}) before using JAX."
            )
        return list(jax.devices()[:devices])
    chosen = list(np.asarray(devices, dtype=object).flat)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must be a count or a list from jax.devices(), not {devices!r}.")
    if not chosen or len(set(chosen)) < len(chosen):
        raise Error(f"The devices {chosen} are none, or repeat one. List each device once.")
    return chosen


def _sizes(axes: dict[str, int], count: int) -> dict[str, int]:
    free = [name for name, size in axes.items() if whole_number(name, size, least=None) == -1]
    if len(free) > 1:
        raise Error(f"The axes {free} are all -1, and only one may be. Give the others a size.")
    fixed = math.prod(whole_number(name, size) for name, size in axes.items() if name not in free)
    if count % fixed or (not free and fixed != count):
        asked = ", ".join(f"{name}={size}" for name, size in axes.items())
        raise Error(
            f"A mesh of {asked} does not fit {count} devices. "
            f"Choose sizes whose product is {count}, or pass the devices to use."
        )
    return {name: count // fixed if name in free else int(size) for name, size in axes.items()}
