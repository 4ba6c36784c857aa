"""Sharding propagation on the tensor axis: from split weights to activations and collectives."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from meshwright.frontends.base import is_inexact
from meshwright.ir.bodies import follow
from meshwright.ir.experts import BY_ROW, EXPERTS
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims, Labels
from meshwright.parallel.tensor.features import Features

Kind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Collective(NamedTuple):
    """One collective among the devices of an axis, each time that `op` runs."""

    kind: Kind
    value: Value
    """What is moved, or in the backward pass its gradient. Its shape is that of the whole."""
    op: Op
    backward: bool = False


@dataclasses.dataclass(frozen=True)
class Work:
    """How an operation runs: the dim along which it needs each input split, if any."""

    inputs: tuple[int | None, ...]
    made: int | None = None
    """The dim along which it computes its first output, before any collective."""
    partial: bool = False
    """Whether each device computes a term of a sum."""

    @property
    def divided(self) -> bool:
        return self.made is not None or self.partial


class Propagation:
    """Which values are split over `degree` devices, given the split dim of some inputs."""

    def __init__(
        self, features: Features, given: Mapping[Value, int], degree: int, sequence_parallel: bool
    ) -> None:
        self.flow, self.degree = features.flow, degree
        self._features, self._sequence_parallel = features, sequence_parallel
        self.split = dict(given)
        """The dim along which each split value lies."""
        self.work: dict[Op, Work] = {}
        """Every operation that reads or writes a split value."""
        self.sequences: set[Value] = set()
        """The split values that lie between regions, under sequence parallelism."""
        self._forward(self.flow.graph)
        for op in reversed(self.flow.ops):
            self._backward(op)

    def collectives(self) -> list[Collective]:
        """Every collective. Operations that need the same one share it."""
        found: dict[tuple[Kind, Value, bool], Collective] = {}
        for op in self.flow.ops:
            if op in self.work:
                for kind, value, backward in self._collectives(op, self.work[op]):
                    if not backward or (value in self.flow.learned and is_inexact(value)):
                        key = (kind, value, backward)
                        found.setdefault(key, Collective(kind, value, op, backward))
        return list(found.values())

    def _collectives(self, op: Op, work: Work) -> Iterator[tuple[Kind, Value, bool]]:
        for value, needed in zip(op.inputs, work.inputs, strict=True):
            held = self.split.get(value)
            if needed is None:
                if held is not None:
                    yield "all_gather", value, False
                if work.divided:
                    yield "all_reduce" if held is None else "reduce_scatter", value, True
            elif held is None:
                yield "all_gather", value, True
            elif held != needed or self.regroups(op):
                yield from (("all_to_all", value, backward) for backward in (False, True))
        for value in op.outputs[: None if work.partial else 1]:
            held = self.split.get(value)
            if work.partial:
                yield "all_reduce" if held is None else "reduce_scatter", value, False
                if held is not None:
                    yield "all_gather", value, True
            elif work.made is not None and held is None:
                yield "all_gather", value, False
            elif held != work.made:
                yield from (("all_to_all", value, backward) for backward in (False, True))

    def regroups(self, op: Op) -> bool:
        """Whether `op` cuts a fused array along its split dim, so that parts change devices."""
        cut = self.flow.cuts.get(op)
        return cut is not None and op in self.work and self.work[op].inputs[0] == cut.dim

    def _forward(self, graph: Graph) -> None:
        for op in graph.ops:
            if not any(value in self.split for value in op.inputs):
                continue
            if op.name == EXPERTS:
                self._route(op)
            elif op.bodies:
                follow(op, self._forward, self._pass, self._carry)
            else:
                self._visit(op)

    def _route(self, op: Op) -> None:
        """An expert picks its rows from all the tokens, so only features stay split."""
        (body,), needed = op.bodies, list[int | None]([None])
        for outer, inner, role in zip(op.inputs[1:], body.inputs, op.params["roles"], strict=True):
            dim = self.split.get(outer, -1) + inner.ndim - outer.ndim
            stays = outer in self.split and dim >= (role in BY_ROW)
            self._set(inner, dim if stays else None, False)
            needed.append(self.split[outer] if stays else None)
        before, self._sequence_parallel = self._sequence_parallel, False
        self._forward(body)
        self._sequence_parallel = before
        self._pass(body.outputs[0], op.outputs[0], op.outputs[0].ndim - body.outputs[0].ndim)
        self.work[op] = Work(tuple(needed), self.split.get(op.outputs[0]))

    def _carry(self, start: Value, end: Value) -> bool:
        if late := start not in self.split and end in self.split:
            self._pass(end, start, 0)
        return late

    def _pass(self, source: Value, target: Value, shift: int) -> None:
        dim = self.split[source] + shift if source in self.split else -1
        self._set(target, dim if dim >= 0 else None, source in self.sequences)

    def _set(self, value: Value, dim: int | None, sequence: bool) -> None:
        self.sequences.discard(value)
        if dim is None:
            self.split.pop(value, None)
            return
        self.split[value] = dim
        if sequence:
            self.sequences.add(value)

    def _visit(self, op: Op) -> None:
        rule, weight = self.flow.rules[op], self.flow.weight_of(op)
        label, sequence = self._leading(op, rule, weight) if rule and op.outputs else (None, False)
        if rule is None or label is None:
            self.work[op] = Work((None,) * len(op.inputs))
            for value in op.outputs:
                self._set(value, None, False)
            return
        made = [_dim(labels, label) for labels in rule.outputs]
        partial = all(dim is None for dim in made)
        self.work[op] = Work(tuple(_dim(x, label) for x in rule.inputs), made[0], partial)
        for value, dim in zip(op.outputs, made, strict=True):
            self._set(value, dim, sequence)
        out = op.outputs[0]
        if weight is not None and (made[0] is None or self._features.is_stream(out, made[0])):
            self._set(out, self._sequence_dim(out, rule, weight), True)

    def _leading(self, op: Op, rule: Dims, weight: int | None) -> tuple[int | None, bool]:
        """The label along which `op` is divided, and whether that is a sequence."""
        held = [
            (label, value)
            for value, labels in zip(op.inputs, rule.inputs, strict=True)
            if value in self.split and (label := labels[self.split[value]]) is not None
            if self._passes(op, rule, label)
        ]
        if weight is not None:
            for label, value in held:
                if value is op.inputs[weight]:
                    return self._turned(op, rule, weight, label), False
            held = [(label, value) for label, value in held if value not in self.sequences]
        if not held:
            return None, False
        label, value = max(held, key=lambda x: (x[1] not in self.sequences, x[1].size))
        return label, value in self.sequences

    def _passes(self, op: Op, rule: Dims, label: int) -> bool:
        """Whether the devices' parts along a label are parts of the result too."""
        if op.name == "conv_general_dilated" and label in rule.inputs[1]:
            groups = op.params["feature_group_count"]
            return bool(groups == 1 or groups % self.degree == 0)
        if op.name != "reshape":
            return True
        dim = rule.outputs[0].index(label)
        size, *inner = op.outputs[0].shape[dim:]
        if size % self.degree == 0 or size == op.inputs[0].shape[rule.inputs[0].index(label)]:
            return True
        # Fewer groups of heads than devices: XLA splits the heads within a group too.
        return len(inner) > 1 and self.degree % size == 0 and size * inner[0] % self.degree == 0

    def _turned(self, op: Op, rule: Dims, weight: int, label: int) -> int:
        """A vocabulary that does not divide is stored along the width, and turned for its matmul.

        Otherwise the devices would have to add up the logits, which are far larger.
        """
        own, other = rule.inputs[weight], rule.inputs[1 - weight]
        if op.name != "dot_general" or label in rule.outputs[0] or len(own) != 2:
            return label
        dim, shape = 1 - own.index(label), op.inputs[weight].shape
        made = own[dim]
        arrives_split = self.split.get(op.inputs[1 - weight]) == _dim(other, label)
        if made is None or made in other or arrives_split or shape[dim] % self.degree == 0:
            return label
        return made if shape[dim] >= shape[1 - dim] else label

    def _sequence_dim(self, out: Value, rule: Dims, weight: int) -> int | None:
        """Where a layer's result is split on its way to the next: the sequence, or the rows."""
        if not self._sequence_parallel:
            return None
        own = [x for x in rule.inputs[weight] if x is not None]
        free = [dim for dim, label in enumerate(rule.outputs[0]) if label not in own]
        rows = free[0] if out.row_dim is None and free else out.row_dim
        fits = (dim for dim in free if out.shape[dim] % self.degree == 0)
        others = [dim for dim in fits if dim != rows or len(free) == 1]
        return others[0] if others else None

    def _backward(self, op: Op) -> None:
        """Compute only a device's part of a mask or a repeat whose readers need no more."""
        rule = self.flow.rules.get(op)
        if op in self.work or op in self.flow.cuts or rule is None or len(op.outputs) != 1:
            return
        (out,), needed = op.outputs, set()
        for reader in self.flow.readers.get(out, ()):
            wanted = self.work[reader].inputs if reader in self.work else itertools.repeat(None)
            needed |= {dim for v, dim in zip(reader.inputs, wanted, strict=False) if v is out}
        dim = needed.pop() if len(needed) == 1 and out not in self.flow.returned else None
        label = None if dim is None else rule.outputs[0][dim]
        if dim is None or label is None or self.flow.weight_of(op) is not None:
            return
        inputs = tuple(_dim(labels, label) for labels in rule.inputs)
        sizes = {v.shape[i] for v, i in zip(op.inputs, inputs, strict=True) if i is not None}
        source = self.flow.producers.get(op.inputs[0]) if op.name == "reshape" else None
        repeats = "broadcast_in_dim" in (op.name, source and source.name)
        same = sizes <= {out.shape[dim]} and out.shape[dim] >= self.degree
        if repeats or (same and out not in self.flow.weights):
            self.split[out], self.work[op] = dim, Work(inputs, dim)


def _dim(labels: Labels, label: int) -> int | None:
    return labels.index(label) if label in labels else None
