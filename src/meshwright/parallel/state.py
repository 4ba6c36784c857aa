"""`StateSharding`: the layouts of weights, gradients and optimizer state within a stage.

`shard="optimizer"` is ZeRO-1, and `shard="weights"` with `regather` is ZeRO-3 or FSDP (Rajbhandari
et al. 2020, "ZeRO"). A deep model has few kinds of variable, and each kind is laid out once.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec as P

from meshwright.errors import listing
from meshwright.ir.stacks import layer_dims
from meshwright.plans.settings import Settings
from meshwright.sharding.axes import STATE, TENSOR, axis_sizes
from meshwright.sharding.layouts import LayoutMap, Shape, check_fit, resolve, shard_shape
from meshwright.task import TracedTask, per_task
from meshwright.variables.slots import slot_spec


class Kind(NamedTuple):
    """All that decides a variable's layouts."""

    shape: Shape
    dtype: Any
    spec: P
    """The layout that the plan or the layer gives it, before `shard`."""
    layer_dim: int | None
    """The dim that stacks layers. It stays whole, so that each layer is gathered by itself."""
    parameter: bool
    trained: bool
    overwritten: bool
    slots: tuple[tuple[Shape, Any], ...]


class Layouts(NamedTuple):
    """Where a variable lies."""

    stored: P
    """Between steps."""
    gradient: P
    """Where its gradient is reduced to, and its update is computed."""
    slots: tuple[P, ...]
    regathered: bool
    """Whether it stays sharded during a step, and is gathered wherever it is used."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kinds:
    """A task's variables, grouped by kind."""

    paths: Mapping[Kind, Sequence[str]]
    slots: Mapping[str | None, Sequence[int]]
    """The indices of each variable's optimizer state."""

    @functools.cached_property
    def tensor_dims(self) -> frozenset[tuple[str, int]]:
        """Each variable that the tensor axis splits, with the dim."""
        dims = ((paths, TENSOR.dim(kind.spec)) for kind, paths in self.paths.items())
        return frozenset((path, dim) for paths, dim in dims if dim is not None for path in paths)


@dataclasses.dataclass(frozen=True, eq=False)
class StateSharding:
    task: TracedTask
    shard: str
    axes: Mapping[str, int]
    """The sizes of a stage's mesh axes."""
    kinds: Kinds
    layouts: Mapping[Kind, Layouts]

    @functools.cached_property
    def variables(self) -> dict[str, P]:
        return {path: layouts.stored for path, layouts in self._by_path.items()}

    @functools.cached_property
    def gradients(self) -> dict[str, P]:
        return {path: self._by_path[path].gradient for path in self.task.trained}

    @functools.cached_property
    def slots(self) -> list[P]:
        specs = {
            index: spec
            for path, layouts in self._by_path.items()
            for index, spec in zip(self.kinds.slots.get(path, ()), layouts.slots, strict=True)
        }
        return [specs.get(index, P()) for index in range(len(self.task.slots))]

    @functools.cached_property
    def regathered(self) -> dict[str, Kind]:
        found = (kind for kind, layouts in self.layouts.items() if layouts.regathered)
        return {path: kind for kind in found for path in self.kinds.paths[kind]}

    @property
    def notes(self) -> list[str]:
        notes, replicas, degree = [], STATE.size(self.axes), TENSOR.size(self.axes)
        whole = [
            path
            for kind, layouts in self.layouts.items()
            if (kind.trained and self.shard != "none")
            or (kind.parameter and self.shard == "weights")
            if math.prod(kind.shape) > 1 and not STATE.splits(layouts.gradient)
            for path in self.kinds.paths[kind]
        ]
        if whole and replicas > 1:
            notes.append(
                f"shard='{self.shard}' leaves {listing(whole)} whole on every replica: data="
                f"{replicas} divides none of their axes. Pad an axis, or choose a data that does."
            )
        if degree > 1 and not self.kinds.tensor_dims:
            notes.append(
                f"No layout uses the 'tensor' axis, so its {degree} devices repeat each other's "
                "work. Pin layouts that do, or tensor=1."
            )
        return notes

    def nbytes(self, spec: P, shape: Shape, dtype: Any) -> int:
        """The bytes of an array on one device."""
        return math.prod(shard_shape(spec, shape, self.axes)) * int(dtype.itemsize)

    @functools.cached_property
    def _by_path(self) -> dict[str, Layouts]:
        found = {p: x for kind, x in self.layouts.items() for p in self.kinds.paths[kind]}
        return {path: found[path] for path in self.task.abstract_model.shapes}


def state_sharding(task: TracedTask, plan: Settings) -> StateSharding:
    """The layouts under a plan. Raises `Error` if one does not fit."""
    return _sharding(
        task, LayoutMap.of(plan.layouts), plan.data, plan.tensor, plan.shard, plan.regather
    )


@per_task
def _sharding(
    task: TracedTask, rules: LayoutMap, data: int, tensor: int, shard: str, regather: bool
) -> StateSharding:
    kinds, axes, found = _kinds(task, rules), axis_sizes(data, tensor), {}

    def sharded(kind: Kind, spec: P, shape: Shape) -> P:
        keep = kind.layer_dim if shape == kind.shape else None
        return spec if shard == "none" else STATE.added(spec, shape, axes, keep)

    for kind, (path, *_) in kinds.paths.items():
        check_fit(kind.spec, kind.shape, axes, path, rules.rule(path))
        split = sharded(kind, kind.spec, kind.shape)
        stored = split if shard == "weights" and kind.parameter else kind.spec
        slots = [task.slots[i] for i in kinds.slots.get(path, ())]
        specs = (
            sharded(kind, slot_spec(s, {path: kind.shape}, {path: split}), s.shape) for s in slots
        )
        in_shards = STATE.size(axes) > 1 and STATE.own_dim(stored) is not None
        regathered = regather and in_shards and kind.parameter and not kind.overwritten
        found[kind] = Layouts(stored, split, tuple(specs), regathered)
    return StateSharding(task, shard, axes, kinds, found)


@per_task
def _kinds(task: TracedTask, rules: LayoutMap) -> Kinds:
    model, trained = task.abstract_model, set(task.trained)
    shapes = {path: array.shape for path, array in model.shapes.items()}
    specs = {**model.layouts, **resolve(rules, shapes, axis_sizes())}
    stacked = layer_dims(task.loss_graph(task.example, True))
    slots, paths = collections.defaultdict(list), collections.defaultdict(list)
    for index, slot in enumerate(task.slots):
        slots[slot.owner].append(index)
    for path, array in model.shapes.items():
        roles = path in model.trainable, path in trained, path in model.overwritten
        own = tuple((task.slots[i].shape, task.slots[i].dtype) for i in slots.get(path, ()))
        kind = Kind(array.shape, array.dtype, specs.get(path, P()), stacked.get(path), *roles, own)
        paths[kind].append(path)
    return Kinds(dict(paths), dict(slots))
