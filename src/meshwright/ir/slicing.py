"""Splitting scanned layer stacks among pipeline stages: a graph rewritten to hold them in parts.

Whatever treats the layers of a stack independently is done for each part, a scan runs through one
part after another, and a reduction over the layers combines the parts' results. Only an operation
that truly needs a whole stack gets one.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.ir import bodies
from meshwright.ir.extract import prune
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import dims_of, record_of, resized
from meshwright.ir.trace import splice

_COMBINE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


@dataclasses.dataclass(frozen=True)
class Spans:
    """Consecutive parts of a dim. `bounds` runs from 0 to its size."""

    dim: int
    bounds: tuple[int, ...]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.bounds))

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        before, after = shape[: self.dim], shape[self.dim + 1 :]
        return [(*before, stop - start, *after) for start, stop in self.pairs]


def in_parts(
    graph: Graph, inputs: Mapping[int, Spans | None], outputs: Mapping[int, Spans | None]
) -> Graph:
    """`graph`, with each input and output that has spans, by index, replaced by its parts."""
    if not any((*inputs.values(), *outputs.values())):
        return graph
    slicer = _Slicer(graph)
    new_inputs = []
    for i, value in enumerate(graph.inputs):
        spans = inputs.get(i)
        new_inputs += [value] if spans is None else slicer.declare(value, spans)
    for op in graph.ops:
        slicer.visit(op)
    results = []
    for i, value in enumerate(graph.outputs):
        spans = outputs.get(i)
        results += [slicer.whole(value)] if spans is None else slicer.parts(value, spans)
    return prune(Graph(tuple(new_inputs), tuple(slicer.ops), tuple(results)), effects=True)


def split_scan(op: Op, steps: int) -> tuple[list[Op], Op, list[Op]]:
    """A scan of only its first steps, between the operations that make up the whole with it."""
    length, order = op.params["length"], -1 if op.params["reverse"] else 1
    spans = Spans(0, (0, length - steps if op.params["reverse"] else steps, length))
    sizes = [stop - start for start, stop in spans.pairs]
    consts, count = op.params["consts"], op.params["carry"]

    def alone(fn: Callable[..., Any], inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        return splice(fn, inputs).ops[0].replace(outputs=tuple(outputs))

    splits = [
        alone(lambda x: lax.split(x, sizes), [value], _blank_parts(value, spans))
        for value in bodies.stacked(op)
    ]
    joins = [
        alone(lambda *x: [lax.concatenate(x, 0)], _blank_parts(value, spans), [value])
        for value in op.outputs[count:]
    ]
    between = [dataclasses.replace(value) for value in op.outputs[:count]]
    carries = itertools.pairwise([op.inputs[consts : consts + count], between, op.outputs[:count]])
    first, second = (
        op.replace(
            inputs=(*op.inputs[:consts], *start, *(each.outputs[i] for each in splits)),
            outputs=(*end, *(each.inputs[i] for each in joins)),
            params={**op.params, "length": sizes[i]},
        )
        for i, (start, end) in zip((0, 1)[::order], carries, strict=True)
    )
    return splits, first, [second, *joins]


class _Slicer:
    def __init__(self, graph: Graph) -> None:
        self.ops: list[Op] = []
        self._producers = graph.producers()
        self._split: dict[Value, Spans] = {}
        """The values that were computed in parts."""
        self._parts: dict[tuple[Value, Spans], list[Value]] = {}
        self._whole: dict[Value, Value] = {}

    def declare(self, value: Value, spans: Spans) -> list[Value]:
        self._split[value] = spans
        self._parts[value, spans] = _blank_parts(value, spans)
        return self._parts[value, spans]

    def whole(self, value: Value) -> Value:
        if value not in self._whole and (spans := self._split.get(value)):
            join = functools.partial(jnp.concatenate, axis=spans.dim)
            self._whole[value] = self._emit(lambda *x: join(x), self._parts[value, spans], value)
        return self._whole.get(value, value)

    def parts(self, value: Value, spans: Spans) -> list[Value]:
        if (value, spans) not in self._parts:
            self._parts[value, spans] = self._made_in_parts(value, spans) or [
                self._slice(self.whole(value), spans.dim, *pair, like)
                for pair, like in zip(spans.pairs, _blank_parts(value, spans), strict=True)
            ]
        return self._parts[value, spans]

    def visit(self, op: Op) -> None:
        split = next((i for i, value in enumerate(op.inputs) if value in self._split), None)
        if split is None or not (self._scan(op) or self._map(op, split)):
            self.ops.append(op.replace(inputs=tuple(map(self.whole, op.inputs))))

    def _emit(self, fn: Callable[..., Any], inputs: Sequence[Value], like: Value) -> Value:
        added = splice(lambda *args: [fn(*args)], inputs)
        self.ops += added.ops
        (result,) = added.outputs
        result.row_dim, result.row_inner = like.row_dim, like.row_inner
        return result

    def _slice(self, value: Value, dim: int, start: int, stop: int, like: Value) -> Value:
        if value.constant:  # A view, so that a memory map is read only where it is needed.
            data = value.data if hasattr(value.data, "sharding") else np.asarray(value.data)
            return dataclasses.replace(
                like, data=data[(slice(None),) * dim + (slice(start, stop),)]
            )
        return self._emit(lambda x: lax.slice_in_dim(x, start, stop, axis=dim), [value], like)

    def _made_in_parts(self, value: Value, spans: Spans) -> list[Value] | None:
        """Compute only the parts of a value that was computed whole, where its producer can."""
        op = self._producers.get(value)
        if op is None or value in self._split or len(op.outputs) > 1 or not (rule := dims_of(op)):
            return None
        label = rule.outputs[0][spans.dim]
        if label is None or _sliced_after(op, spans.dim):
            return None
        parts = _blank_parts(value, spans)
        return parts if self._each_part(op, label, spans.bounds, [parts]) else None

    def _each_part(
        self, op: Op, label: int, bounds: tuple[int, ...], outputs: Sequence[Sequence[Value]]
    ) -> bool:
        """Run `op` once for each part along a label, unless a dim with it has another size."""
        rule = dims_of(op)
        assert rule is not None
        sides = zip((*op.inputs, *op.outputs), (*rule.inputs, *rule.outputs), strict=True)
        if any(v.shape[ls.index(label)] != bounds[-1] for v, ls in sides if label in ls):
            return False
        count = len(bounds) - 1
        inputs = [
            self.parts(value, Spans(labels.index(label), bounds))
            if label in labels
            else [self.whole(value)] * count
            for value, labels in zip(op.inputs, rule.inputs, strict=True)
        ]
        for i in range(count):
            self.ops.append(resized(op, [x[i] for x in inputs], [y[i] for y in outputs]))
        return True

    def _map(self, op: Op, split: int) -> bool:
        spans = self._split[op.inputs[split]]
        rule = None if op.bodies else dims_of(op)
        label = None if rule is None else rule.inputs[split][spans.dim]
        if rule is None or label is None:
            return False
        if all(label in labels for labels in rule.outputs):
            found = [Spans(labels.index(label), spans.bounds) for labels in rule.outputs]
            outputs = [_blank_parts(*pair) for pair in zip(op.outputs, found, strict=True)]
            if not self._each_part(op, label, spans.bounds, outputs):
                return False
            for value, each, parts in zip(op.outputs, found, outputs, strict=True):
                self._split[value], self._parts[value, each] = each, parts
            return True
        if rule.reduce not in _COMBINE or record_of(op).kind is Kind.SCATTER:
            return False
        (value,), combine = op.outputs, _COMBINE[rule.reduce]
        partial = [dataclasses.replace(value) for _ in spans.pairs]
        if not self._each_part(op, label, spans.bounds, [partial]):
            return False
        self._whole[value] = self._emit(lambda *x: functools.reduce(combine, x), partial, value)
        return True

    def _scan(self, op: Op) -> bool:
        stacked = bodies.stacked(op)
        spans = next((s for v in stacked if (s := self._split.get(v)) and s.dim == 0), None)
        if spans is None:
            return False
        consts, carried = op.params["consts"], op.params["carry"]
        fixed = [self.whole(value) for value in op.inputs[: consts + carried]]
        inputs = [self.parts(value, spans) for value in stacked]
        outputs = [self.declare(value, spans) for value in op.outputs[carried:]]
        carry, order = fixed[consts:], list(enumerate(spans.pairs))
        for i, (start, stop) in reversed(order) if op.params["reverse"] else order:
            after = [dataclasses.replace(value) for value in op.outputs[:carried]]
            part = op.replace(
                inputs=(*fixed[:consts], *carry, *(x[i] for x in inputs)),
                outputs=(*after, *(y[i] for y in outputs)),
                params={**op.params, "length": stop - start},
            )
            self.ops.append(part)
            carry = after
        self._whole.update(zip(op.outputs, carry, strict=False))
        return True


def _blank_parts(value: Value, spans: Spans) -> list[Value]:
    return [dataclasses.replace(value, shape=s, data=None) for s in spans.shapes(value.shape)]


def _sliced_after(op: Op, dim: int) -> bool:
    """Whether running `op` on parts would repeat work, or draw other numbers from a shared key."""
    shares_key = op.name in ("random_bits", "random_split") and dim >= op.inputs[0].ndim
    return shares_key or record_of(op).kind is Kind.MATMUL
