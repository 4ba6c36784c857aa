"""Bytes of weights, gradients and optimizer state on a device, for any sharding and cuts."""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.ir.stacks import find_stacks
from meshwright.parallel.state import DATA, TENSOR, without_data
from meshwright.planner.estimate.workload import Array, Workload
from meshwright.sharding.layouts import Shape, check_fit, shard_shape, with_axis
from meshwright.variables.slots import slot_spec


class Sizes(NamedTuple):
    """Bytes on one device, each for a variable or as an array with an entry for each piece."""

    weights: Any
    """As they lie between steps."""
    whole: Any
    """The parameters that `shard` splits, once they are gathered."""
    cast: Any
    """Copies of parameters in the compute type."""
    read: Any
    """The parameters as matmuls read them: gathered, and in the compute type."""
    fresh: Any
    """A micro-batch's gradients, as matmuls write them."""
    sums: Any
    """A replica's sums of gradients."""
    reduced: Any
    """The gradients that a device applies."""
    updated: Any
    """The weights that it applies them to."""
    slots: Any
    arrays: Any
    """No bytes: the number of trained variables."""


@dataclasses.dataclass(frozen=True)
class _Kind:
    """All that decides a variable's sizes. A deep model has few kinds."""

    shape: Shape
    dtype: Any
    spec: P
    stacked: int | None
    parameter: bool
    trained: bool
    slots: tuple[tuple[Shape, int, P], ...]


class Holdings:
    """A task's variables under one set of layouts, before `shard` adds the data axis.

    It follows `state_sharding` and `staging`, but once for each kind of variable.
    """

    def __init__(self, load: Workload, specs: Mapping[str, P]) -> None:
        task, chain = load.task, load.chain
        self._compute = task.task.compute_dtype
        shapes = {path: array.shape for path, array in task.abstract_model.shapes.items()}
        specs = dict.fromkeys(shapes, P()) | dict(specs)
        stacked = {path: a for stack in find_stacks(load.loss) for path, a in stack.dims.items()}
        slots = collections.defaultdict(list)
        for slot in task.slots:
            entry = (slot.shape, slot.dtype.itemsize, slot_spec(slot, shapes, specs))
            slots[slot.owner].append(entry)
        self.loose = sum(math.prod(shape) * size for shape, size, _ in slots[None])
        """The bytes of the optimizer state that belongs to no variable, such as counters."""

        self._kinds: dict[_Kind, str] = {}
        places: dict[_Kind, Array] = collections.defaultdict(lambda: np.zeros(len(chain.segments)))
        self._shared: list[tuple[_Kind, list[int]]] = []
        trained, last = set(task.trained), range(1)
        for path, array in task.abstract_model.shapes.items():
            roles = (path in task.abstract_model.trainable, path in trained)
            kind = _Kind(
                array.shape, array.dtype, specs[path], stacked.get(path), *roles, (*slots[path],)
            )
            self._kinds.setdefault(kind, path)
            spans = chain.read.get(path, [last[:1]])
            last = spans[0] if path in stacked else spans[0][:1]
            places[kind][last.start : last.stop] += 1 / len(last)
            readers = sorted({segment for span in spans for segment in span})
            if path not in stacked and len(readers) > 1:
                self._shared.append((kind, readers))
        self._places = np.array([places[kind] for kind in self._kinds])
        self._sizes = functools.cache(self._sizes_of_kinds)

    def segments(self, data: int, tensor: int, shard: str) -> Sizes:
        """The sizes of the variables that each segment is the first to read."""
        return Sizes(*np.array([*self._sizes(data, tensor, shard).values()]).T @ self._places)

    def copies(
        self, data: int, tensor: int, shard: str, starts: Sequence[int], stages: int
    ) -> Sizes:
        """For each stage, the sizes of the variables that it reads and another stage keeps."""
        found, sizes = np.zeros((stages, len(Sizes._fields))), self._sizes(data, tensor, shard)
        for kind, readers in self._shared:
            first, *others = ((bisect.bisect_right(starts, i) - 1) % stages for i in readers)
            for stage in set(others) - {first}:
                found[stage] += sizes[kind]
        return Sizes(*found.T)

    def _sizes_of_kinds(self, data: int, tensor: int, shard: str) -> dict[_Kind, Sizes]:
        """Raises `Error` if a layout does not fit these degrees."""
        axes = {DATA: data, TENSOR: tensor}
        for kind, path in self._kinds.items():
            check_fit(kind.spec, kind.shape, axes, path)
        return {kind: self._sizes_of(kind, axes, shard) for kind in self._kinds}

    def _sizes_of(self, kind: _Kind, axes: Mapping[str, int], shard: str) -> Sizes:
        def count(spec: P, shape: Shape, split: bool = False) -> int:
            keep = kind.stacked if shape == kind.shape else None
            spec = with_axis(spec, shape, axes, DATA, keep) if split else spec
            return math.prod(shard_shape(spec, shape, axes))

        size = kind.dtype.itemsize
        stored = count(kind.spec, kind.shape, shard == "weights" and kind.parameter)
        whole = count(without_data(kind.spec), kind.shape) * kind.parameter
        casts = self._compute is not None and self._compute != kind.dtype
        read = whole * (self._compute.itemsize if casts else size)
        updated = count(kind.spec, kind.shape, shard != "none") * kind.trained
        return Sizes(
            weights=stored * size,
            whole=whole * size * (whole > stored),
            cast=read * casts,
            read=read,
            fresh=read * kind.trained,
            sums=whole * max(size, 4) * kind.trained,
            reduced=updated * max(size, 4),
            updated=updated * size,
            slots=sum(count(spec, shape, shard != "none") * n for shape, n, spec in kind.slots),
            arrays=kind.trained,
        )
