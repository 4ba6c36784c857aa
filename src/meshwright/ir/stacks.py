"""Scan over layers: finding the variables that stack many layers on one dim."""

import dataclasses
import functools
from collections.abc import Mapping

from meshwright.ir import bodies
from meshwright.ir.graph import Op, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.table import dims_of


@dataclasses.dataclass(frozen=True)
class Stack:
    """A scan on the backbone, and the variables of which each of its steps reads one slice."""

    op: Op
    name: str
    dims: Mapping[str, int]
    """The stacked dim of each of those variables."""

    @property
    def length(self) -> int:
        return int(self.op.params["length"])

    def bound(self, steps: int) -> int:
        """The place along the stacked dim that the scan has reached after some steps."""
        return self.length - steps if self.op.params["reverse"] else steps


def find_stacks(loss: LossGraph, backbone: Backbone | None = None) -> list[Stack]:
    """The scans over stacked parameters, in order."""
    backbone = backbone or loss.backbone()
    paths = {value: path for path, value in loss.variables.items()}
    stacks = []
    for op in backbone.ops:
        found = _sources(bodies.stacked(op), backbone.floating)
        stacked = {paths[value]: dim for value, dim in found.items() if value in paths}
        if parameters := [path for path in stacked if path in loss.parameters]:
            groups = backbone.groups
            names = (name for name in groups.common(parameters)[-1:] if name)
            own = (name for name in names if groups.named[name] == {*parameters})
            stacks.append(Stack(op, next(own, parameters[0]), stacked))
    return stacks


@functools.lru_cache(maxsize=8)
def stacks_of(loss: LossGraph) -> list[Stack]:
    """The stacks of the loss's own graph."""
    return find_stacks(loss) if any(op.name == "scan" for op in loss.graph.ops) else []


@functools.lru_cache(maxsize=8)
def layer_dims(loss: LossGraph) -> dict[str, int]:
    """The dim that holds the layers of each variable that is scanned, or is indexed as `w[i]`."""
    paths = {value: path for path, value in loss.variables.items() if value.ndim > 1}
    found: dict[str, int] = {}
    for op in loss.graph.walk() if paths else ():
        if op.name == "scan":
            inner = zip(op.inputs[: op.params["consts"]], op.bodies[0].inputs, strict=False)
            paths |= {new: paths[old] for old, new in inner if old in paths}
        elif op.name == "convert_element_type" and op.inputs[0] in paths:
            paths[op.outputs[0]] = paths[op.inputs[0]]
        elif op.name in ("slice", "dynamic_slice") and op.inputs[0] in paths:
            (stack, *_), (layer,) = op.inputs, op.outputs
            if layer.shape == (1, *stack.shape[1:]):
                found[paths[stack]] = 0
    return found | {path: dim for stack in stacks_of(loss) for path, dim in stack.dims.items()}


def _sources(sliced: tuple[Value, ...], floating: Mapping[Value, Op]) -> dict[Value, int]:
    """Follow the first dim of each value back through casts, transposes and the like."""
    found = dict.fromkeys(sliced, 0)
    pending = list(sliced)
    while pending:
        value = pending.pop()
        op = floating.get(value)
        if op is None or (rule := dims_of(op)) is None:
            continue
        label = rule.outputs[op.outputs.index(value)][found[value]]
        for source, labels in zip(op.inputs, rule.inputs, strict=True):
            if label is not None and label in labels and source not in found:
                dim = labels.index(label)
                if source.shape[dim] == value.shape[found[value]]:
                    found[source] = dim
                    pending.append(source)
    return found
