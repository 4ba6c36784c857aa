"""Tensor-parallel layouts for a task, with the split work and collectives that follow."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping

from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.parallel.state import TENSOR
from meshwright.parallel.tensor.features import Features
from meshwright.parallel.tensor.flow import Flow
from meshwright.parallel.tensor.propagation import Collective, Propagation
from meshwright.parallel.tensor.splits import choose_splits
from meshwright.sharding.layouts import LayoutMap, axes_of
from meshwright.sharding.placement import is_key
from meshwright.task import TracedTask


@dataclasses.dataclass(frozen=True)
class TensorLayouts:
    """How a task is split over the tensor axis.

    Values and operations are those of `task.loss_graph(task.example, True).graph`, bodies
    included. A collective in the body of a scan runs once for each of its steps.
    """

    layouts: Mapping[str, P]
    """The variables that the planner splits, by exact path. None has a pin or a layer's layout."""
    notes: tuple[str, ...]
    """What stays replicated, and why."""
    split: Mapping[Value, int]
    """The values of which a device holds only its share, and the dim."""
    divided: frozenset[Op]
    """The operations whose work, in both passes, is divided by the degree."""
    collectives: tuple[Collective, ...]
    """Without recomputation, what is gathered for a matmul is kept whole for its gradient."""


def tensor_layouts(
    task: TracedTask, degree: int, pinned: Mapping[str, P], sequence_parallel: bool
) -> TensorLayouts:
    """The layouts that an expert would write for `degree` devices, around the pinned ones."""
    if degree == 1:
        return TensorLayouts({}, (), {}, frozenset(), ())
    if task not in _PLANNERS:
        _PLANNERS[task] = _Planner(task.loss_graph(task.example, True), task.abstract_model.layouts)
    return _PLANNERS[task].layouts(degree, LayoutMap(pinned), sequence_parallel)


def find_features(loss: LossGraph, graph: Graph) -> Features:
    """The features of a graph whose first inputs stand for the loss's."""
    inputs = dict(zip(loss.paths, graph.inputs, strict=False))
    weights = {inputs[path]: path for path in _weights(loss)}
    trained = [inputs[path] for path in loss.trained]
    return Features(Flow(graph, weights, trained, loss.backbone(graph).leaves), weights)


def _weights(loss: LossGraph) -> list[str]:
    """The variables but for random state: frozen, quantised and running values count too."""
    return [
        path
        for path, value in loss.variables.items()
        if is_inexact(value) or (value.ndim > 1 and not is_key(value) and path not in loss.changed)
    ]


def tensor_dim(spec: P) -> int | None:
    """The dim that a layout splits over the tensor axis."""
    return next((i for i, entry in enumerate(axes_of(spec, 0)) if TENSOR in entry), None)


class _Planner:
    """Keeps what is known of one task. It must not hold the task, which is its weak key."""

    def __init__(self, loss: LossGraph, written: Mapping[str, P]) -> None:
        self._loss, self._written = loss, written
        self._features = find_features(loss, loss.graph)
        self.layouts = functools.lru_cache(maxsize=32)(self._layouts)

    def _layouts(self, degree: int, pinned: LayoutMap, sequence_parallel: bool) -> TensorLayouts:
        variables = self._loss.variables
        specs = {**self._written, **{path: pinned[path] for path in variables if path in pinned}}
        fixed = {path: tensor_dim(spec) for path, spec in specs.items()}
        shapes = {path: variables[path].shape for path in _weights(self._loss)}
        chosen = choose_splits(self._features, shapes, fixed, degree)
        given = {
            variables[path]: dim
            for path, dim in {**fixed, **chosen.dims}.items()
            if dim is not None and dim < variables[path].ndim  # A misfit is reported later.
        }
        found = Propagation(self._features, given, degree, sequence_parallel)
        layouts = {
            path: P(*(TENSOR if i == chosen.dims[path] else None for i in range(len(shape))))
            for path, shape in shapes.items()
            if path in chosen.dims
        }
        divided = {op for op, work in found.work.items() if work.divided}
        custom = (op for op in found.flow.ops if op.name == "custom")
        for op in custom:
            if any(value in found.split for value in op.outputs):
                divided.add(op)
                divided.update(inner for body in op.bodies[1:] for inner in body.walk())
        notes, collectives = chosen.notes, tuple(found.collectives())
        if sequence_parallel and not found.sequences:
            notes += (
                f"sequence_parallel splits nothing: tensor={degree} divides no sequence between "
                "the split regions. Use a length that it divides.",
            )
        return TensorLayouts(layouts, notes, found.split, frozenset(divided), collectives)


_PLANNERS: weakref.WeakKeyDictionary[TracedTask, _Planner] = weakref.WeakKeyDictionary()
