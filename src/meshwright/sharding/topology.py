"""Device order: mapping a plan's mesh onto hosts, so the busiest axis gets the fastest links."""

import collections
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from meshwright.errors import Error, whole_number

TRANSFER_ADDRESS = "jax_cross_host_transfer_socket_address"

Devices = Sequence[Any]


def device_grid(devices: Devices, stages: int, *axes: int) -> np.ndarray:
    """The devices in an array of shape `(stages, *axes)`. Later axes get the faster links.

    The last axis fills a host first, and stages cross hosts. Devices of one process keep the order
    given, except on TPUs, where each stage is a box of the torus and its axes follow that.
    """
    needed = math.prod(whole_number("A degree", size) for size in (stages, *axes))
    if needed != len(devices):
        raise Error(
            f"{stages} stages of {' x '.join(map(str, axes))} take {needed} devices, and there "
            f"are {len(devices)}. Choose degrees whose product is {len(devices)}."
        )
    if devices[0].platform != "tpu":
        return np.array(_ordered(devices), dtype=object).reshape(stages, *axes)
    return np.stack([_on_torus(boxes, axes) for boxes in _stage_boxes(devices, stages)])


def host_size(devices: Devices) -> int:
    """How many of the devices share a fast network: a host of GPUs, a TPU slice, a CPU process.

    Where hosts differ, it is the largest size into which they all divide.
    """
    return math.gcd(*collections.Counter(map(_host, devices)).values())


def transfer_fault(devices: Devices, stages: int) -> str | None:
    """Why JAX could not send between so many stages on these devices, and what to do."""
    processes = len({device.process_index for device in devices})
    if stages == 1 or processes == 1:
        return None
    ordered = _ordered(devices)
    if devices[0].platform == "tpu":
        ordered = [x for stage in _stage_boxes(devices, stages) for box in stage for x in box]
    owners = np.reshape([device.process_index for device in ordered], (stages, -1))
    for first, second in itertools.combinations(map(set, owners.tolist()), 2):
        if first & second and len(first | second) > 1:
            return (
                f"{stages} stages do not line up with {processes} processes: JAX cannot send "
                "between stages that share only some of their processes.\nUse a number of stages "
                "that divides the processes, or is a multiple of them."
            )
    client = getattr(devices[0], "client", None)  # Devices that are only described have none.
    natively = client is None or getattr(client, "supports_cross_host_transfers", False)
    if not (natively or jax.config.values[TRANSFER_ADDRESS]):
        return (
            "JAX has no address at which stages in different processes reach each other.\nCall "
            "mw.initialize() before the first line that makes an array or lists devices."
        )
    return None


def _host(device: Any) -> int:
    # The GPUs of a host have one slice index, even if each has a process of its own.
    index = None if device.platform == "cpu" else getattr(device, "slice_index", None)
    if index is None:  # TPUs have one only in a job of several slices.
        return 0 if device.platform == "tpu" else int(device.process_index)
    return int(index)


def _ordered(devices: Devices) -> list[Any]:
    return sorted(devices, key=lambda device: (_host(device), device.process_index))


def _stage_boxes(devices: Devices, stages: int) -> list[list[Devices]]:
    """For each stage, its equal parts that each lie in one slice."""
    size = math.gcd(len(devices) // stages, host_size(devices))
    slices = (list(own) for _, own in itertools.groupby(_ordered(devices), _host))
    boxes = [box for own in slices for box in _cut(own, len(own) // size)]
    each = len(boxes) // stages
    return [boxes[start : start + each] for start in range(0, len(boxes), each)]


def _cut(devices: Devices, parts: int) -> list[Devices]:
    """Equal parts of a box. Processes stay whole, and so do as many rings of the torus as can."""
    if parts == 1:
        return [devices]
    cuts = []
    for dim, line in enumerate(_lines(devices) if _is_box(devices) else ()):
        shared = math.gcd(parts, len(line))
        for count in (n for n in range(2, shared + 1) if shared % n == 0):
            pieces: list[list[Any]] = [[] for _ in range(count)]
            for device in devices:
                pieces[line.index(_place(device)[dim]) * count // len(line)].append(device)
            spread = sum(len({device.process_index for device in piece}) for piece in pieces)
            cuts.append((spread, -count, -dim, pieces))
    if not cuts:
        size = len(devices) // parts
        return [devices[start : start + size] for start in range(0, len(devices), size)]
    *_, pieces = min(cuts, key=lambda cut: cut[:-1])
    return [box for piece in pieces for box in _cut(piece, parts // len(pieces))]


def _place(device: Any) -> tuple[int, ...]:
    return (*device.coords, device.core_on_chip)


def _lines(devices: Devices) -> list[range]:
    return [range(min(line), max(line) + 1) for line in zip(*map(_place, devices), strict=True)]


def _is_box(devices: Devices) -> bool:
    return math.prod(map(len, _lines(devices))) == len(devices)


def _on_torus(boxes: Sequence[Devices], axes: Sequence[int]) -> np.ndarray:
    """The later axes lie inside a box as far as they fit, and the earlier ones cross the boxes."""
    inner, room = list[int](), len(boxes[0])
    for size in reversed(axes):
        inner.insert(0, math.gcd(size, room))
        room //= inner[0]
    outer = [size // within for size, within in zip(axes, inner, strict=True)]
    grid = np.stack([_in_box(box, inner) for box in boxes]).reshape(*outer, *inner)
    paired = [dim for axis in range(len(axes)) for dim in (axis, len(axes) + axis)]
    return grid.transpose(paired).reshape(axes)


def _in_box(box: Devices, axes: Sequence[int]) -> np.ndarray:
    if not _is_box(box):
        warnings.warn(
            "These TPU chips form no box of the torus, so collectives among them take detours. "
            "Use a whole slice, or a box of one.",
            stacklevel=2,
        )
    elif sizes := [size for size in axes if size > 1]:
        return mesh_utils.create_device_mesh(sizes, box, allow_split_physical_axes=True).reshape(
            axes
        )
    return np.array(box, dtype=object).reshape(axes)
