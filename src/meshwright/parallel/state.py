"""`StateSharding`: the layouts of weights, gradients and optimizer state within a stage.

`shard="optimizer"` is ZeRO-1, and `shard="weights"` with `regather` is ZeRO-3 or FSDP (Rajbhandari
et al. 2020, "ZeRO"). Within a `shard_group` it is HSDP. A deep model has few kinds of variable, and
each kind is laid out once.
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
from meshwright.parallel.expert.weights import expert_dims, require_experts
from meshwright.plans.settings import Settings
from meshwright.sharding.axes import AXIS_NAMES, EXPERT, POOL, STATE, TENSOR, axis_sizes, on_mesh
from meshwright.sharding.layouts import (
    AxisSizes,
    LayoutMap,
    Shape,
    axes_of,
    check_fit,
    resolve,
    shard_shape,
    spec_of,
)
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
    expert_dim: int | None
    """The dim that stacks experts, or -1 in a weight that belongs to just one."""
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
    taken: P
    """During a step. What the pool still splits here is gathered wherever it is used."""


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
    def taken(self) -> dict[str, P]:
        return {path: layouts.taken for path, layouts in self._by_path.items()}

    @functools.cached_property
    def in_shards(self) -> dict[str, Kind]:
        """The variables that stay sharded during a step."""
        found = (kind for kind, layouts in self.layouts.items() if POOL.splits(layouts.taken))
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
            name = "data" if tuple(self.axes) == AXIS_NAMES else "shard_group"
            notes.append(
                f"shard='{self.shard}' leaves {listing(whole)} whole on every replica: {name}="
                f"{replicas} divides none of their axes. Pad an axis, or choose a {name} that does."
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
    rules, axes = LayoutMap.of(plan.layouts), tuple(plan.axes.items())
    if plan.expert > 1:
        require_experts(task, plan.expert)
    return _sharding(task, rules, axes, plan.shard, plan.regather)


@per_task
def _sharding(
    task: TracedTask,
    rules: LayoutMap,
    sizes: tuple[tuple[str, int], ...],
    shard: str,
    regather: bool,
) -> StateSharding:
    kinds, axes, found = _kinds(task, rules), dict(sizes), {}

    def sharded(kind: Kind, spec: P, shape: Shape) -> P:
        keep = kind.layer_dim if shape == kind.shape else None
        return spec if shard == "none" else STATE.added(spec, shape, axes, keep)

    for kind, (path, *_) in kinds.paths.items():
        own = on_mesh(kind.spec, axes)
        check_fit(own, kind.shape, axes, path, rules.rule(path))
        own = _by_expert(kind, own, axes)
        split = sharded(kind, own, kind.shape)
        stored = split if shard == "weights" and kind.parameter else own
        slots = [task.slots[i] for i in kinds.slots.get(path, ())]
        specs = (
            sharded(kind, slot_spec(s, {path: kind.shape}, {path: split}), s.shape) for s in slots
        )
        stays = kind.parameter and not kind.overwritten and STATE.size(axes) > 1
        if stays and regather:
            taken = _gatherable(stored)
        elif stays and kind.expert_dim is not None and not POOL.splits(kind.spec):
            taken = _gatherable(own)
        else:
            taken = POOL.without(stored) if POOL.splits(stored) else stored
        found[kind] = Layouts(stored, split, tuple(specs), taken)
    return StateSharding(task, shard, axes, kinds, found)


def _by_expert(kind: Kind, spec: P, axes: AxisSizes) -> P:
    """The layout with the experts shared out. One that is a variable of its own is cut evenly."""
    if kind.expert_dim is None or EXPERT.size(axes) == 1 or POOL.splits(spec):
        return spec
    split = axes_of(spec, len(kind.shape))
    if kind.expert_dim < 0 or split[kind.expert_dim]:
        return EXPERT.added(spec, kind.shape, axes, kind.layer_dim)
    split[kind.expert_dim] = EXPERT.on(axes).names
    return spec_of(split)


def _gatherable(spec: P) -> P:
    """`spec`, gathered over the pool in any dim that the tensor axis splits too."""
    entries = axes_of(spec, 0)
    pure = [TENSOR.names if TENSOR.names[0] in entry else entry for entry in entries]
    return spec if pure == entries else spec_of(pure)


@per_task
def _kinds(task: TracedTask, rules: LayoutMap) -> Kinds:
    model, trained = task.abstract_model, set(task.trained)
    shapes = {path: array.shape for path, array in model.shapes.items()}
    specs = {**model.layouts, **resolve(rules, shapes, axis_sizes())}
    stacked, experts = layer_dims(task.loss_graph(task.example, True)), expert_dims(task)
    slots, paths = collections.defaultdict(list), collections.defaultdict(list)
    for index, slot in enumerate(task.slots):
        slots[slot.owner].append(index)
    for path, array in model.shapes.items():
        roles = path in model.trainable, path in trained, path in model.overwritten
        own = tuple((task.slots[i].shape, task.slots[i].dtype) for i in slots.get(path, ()))
        dims = stacked.get(path), experts.get(path)
        kind = Kind(array.shape, array.dtype, specs.get(path, P()), *dims, *roles, own)
        paths[kind].append(path)
    return Kinds(dict(paths), dict(slots))
