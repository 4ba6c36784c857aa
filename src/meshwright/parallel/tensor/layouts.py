"""Tensor-parallel layouts for a task, with the split work and collectives that follow."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.parallel.tensor.features import Features
from meshwright.parallel.tensor.flow import Flow
from meshwright.parallel.tensor.propagation import Collective, Propagation
from meshwright.parallel.tensor.splits import choose_splits
from meshwright.sharding.axes import TENSOR
from meshwright.sharding.layouts import LayoutMap, spec_of
from meshwright.sharding.placement import is_key
from meshwright.task import TracedTask, per_task


class TensorLayouts(NamedTuple):
    layouts: Mapping[str, P]
    """The variables that the planner splits, by exact path. None has a pin or a layer's layout."""
    notes: tuple[str, ...]
    """What stays replicated, and why."""


@dataclasses.dataclass(frozen=True, eq=False)
class TensorSplit:
    """How a task's work is split over the tensor axis.

    Values and operations are those of `task.loss_graph(task.example, True).graph`, bodies
    included. A collective in the body of a scan runs once for each of its steps.
    """

    degree: int
    split: Mapping[Value, int]
    """The values of which a device holds only its share, and the dim."""
    divided: frozenset[Op]
    """The operations whose work, in both passes, is divided by the degree."""
    collectives: tuple[Collective, ...]
    """Without recomputation, what is gathered for a matmul is kept whole for its gradient."""
    notes: tuple[str, ...] = ()


_UNSPLIT = TensorSplit(1, {}, frozenset(), ())


@per_task
def tensor_layouts(task: TracedTask, degree: int, pinned: LayoutMap) -> TensorLayouts:
    """The layouts that an expert would write for `degree` devices, around the pinned ones."""
    if degree == 1:
        return TensorLayouts({}, ())
    loss, written = task.loss_graph(task.example, True), task.abstract_model.layouts
    specs = {**written, **{path: pinned[path] for path in loss.paths if path in pinned}}
    fixed = {path: TENSOR.dim(spec) for path, spec in specs.items()}
    shapes = {path: loss.variables[path].shape for path in _weights(loss)}
    chosen = choose_splits(_features(task), shapes, fixed, degree)
    layouts = {
        path: spec_of([TENSOR.names if i == chosen.dims[path] else () for i in range(len(shape))])
        for path, shape in shapes.items()
        if path in chosen.dims
    }
    return TensorLayouts(layouts, chosen.notes)


@per_task
def tensor_split(
    task: TracedTask, dims: frozenset[tuple[str, int]], degree: int, sequence_parallel: bool
) -> TensorSplit:
    """What follows from splitting these variables along these dims."""
    if degree == 1:
        return _UNSPLIT
    variables = task.loss_graph(task.example, True).variables
    given = {variables[path]: dim for path, dim in sorted(dims)}
    found = Propagation(_features(task), given, degree, sequence_parallel)
    divided = {op for op, work in found.work.items() if work.divided}
    for op in found.flow.ops:
        if op.name == "custom" and any(value in found.split for value in op.outputs):
            divided.add(op)
            divided.update(inner for body in op.bodies[1:] for inner in body.walk())
    note = (
        f"sequence_parallel splits nothing: tensor={degree} divides no sequence between "
        "the split regions. Use a length that it divides."
    )
    notes = (note,) * (sequence_parallel and not found.sequences)
    return TensorSplit(degree, found.split, frozenset(divided), tuple(found.collectives()), notes)


@per_task
def _features(task: TracedTask) -> Features:
    loss = task.loss_graph(task.example, True)
    return find_features(loss, loss.graph)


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
