"""A Python loop over experts, written again as one computation on their stacked weights."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.patterns.experts.surroundings import (
    ROUTERS,
    Surroundings,
    Written,
    op_signature,
    ranked_size,
)

_Each = tuple[Value, ...]
"""One value for each expert."""


def written_out_scans(around: Surroundings) -> Iterator[tuple[Op, list[Op]]]:
    """Each `lax.map` or `scan` that may run over experts, and its steps as a Python loop's."""
    counts = {ranked_size(op) for op in around.graph.ops if op.name in ROUTERS}
    for op in (op for op in around.graph.ops if op.name == "scan" and not op.effect):
        weights = [value for value in bodies.stacked(op) if value not in around.batch]
        gated = not op.params["carry"] or around.routers.keys() & op.inputs
        if op.params["length"] in counts and gated and any(value.ndim > 2 for value in weights):
            written, steps = Written(op), op.replace(params={**op.params, "written_out": True})
            inputs = tuple(map(Value.like, op.inputs))
            graph = Graph(inputs, (steps.replace(inputs=inputs, scopes=()),), op.outputs)
            made = written.call(Interpreter().function(graph), *op.inputs)
            for pair in zip(made, op.outputs, strict=True):
                written.ops = written.ending_in(*pair)
            yield op, written.ops


def stacked_loops(around: Surroundings) -> Iterator[tuple[Op, list[Op]]]:
    """Each operation that stacks or adds up experts' results, and those that replace it."""
    counts = {ranked_size(op) for op in around.graph.ops if op.name in ROUTERS}
    for op in around.graph.ops if counts else ():
        stacks = op.name in ("stack", "concatenate") and len(op.inputs) in counts
        found = _stack(around, op) if stacks else _sum(around, op) if op.name == "add" else None
        if found:
            yield op, found


def _stack(around: Surroundings, op: Op) -> list[Op] | None:
    written, (out,) = Written(op), op.outputs
    dim = op.params["axis" if op.name == "stack" else "dimension"]
    if out.shape[dim] != len(op.inputs) or not (found := _together(around, written, op.inputs)):
        return None
    (made,) = written.call(lambda x: [jnp.moveaxis(x, 0, dim).reshape(out.shape)], found)
    return written.ending_in(made, out)


def _sum(around: Surroundings, op: Op) -> list[Op] | None:
    def is_inner(value: Value) -> bool:
        (reader, *others), maker = around.readers[value] or [None], around.producers.get(value)
        return not others and all(x and x.name == "add" for x in (reader, maker))

    (out,), terms = op.outputs, []
    if out not in around.routers or is_inner(out):
        return None
    pending = list(op.inputs)
    while pending:
        if is_inner(value := pending.pop(0)):
            pending[:0] = around.producers[value].inputs
        else:
            terms.append(value)
    alike: dict[Hashable, list[Value]] = collections.defaultdict(list)
    for value in terms:
        if value in around.routers and value.shape == out.shape and not around.readers[value][1:]:
            alike[op_signature(around.producers[value])].append(value)
    experts, written = max(alike.values(), key=len, default=[]), Written(op)
    if not (found := _together(around, written, tuple(experts))):
        return None
    others = [value for value in terms if value not in experts]
    (made,) = written.call(lambda x, *rest: [sum(rest, x.sum(0, dtype=x.dtype))], found, *others)
    return written.ending_in(made, out)


def _together(around: Surroundings, written: Written, results: _Each) -> Value | None:
    """The results stacked, if they come from the same layers with different weights."""
    if len(set(results)) < 2 or len({(x.shape, x.dtype) for x in results}) > 1:
        return None
    first = _First(around)
    result = first.value(results)
    stacked = [each for each in first.inputs if len(set(each)) > 1]
    own = Graph((), tuple(first.ops), ()).reached(map(first.inputs.__getitem__, stacked))
    if not any(x in own for x in first.weights):
        return None
    graph = Graph(tuple(first.inputs.values()), tuple(first.ops), (result,))
    dims = [0 if each in stacked else None for each in first.inputs]
    given = [_stacked(around, written, x) if x in stacked else x[0] for x in first.inputs]
    return written.call(jax.vmap(Interpreter().function(graph), dims), *given)[0]


class _First:
    """The graph that all experts have in common, as far back as they do the same."""

    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self.inputs: dict[_Each, Value] = {}
        self.ops: list[Op] = []
        self.weights: list[Value] = []
        """Those by which it multiplies."""
        self._made: dict[_Each, Value] = {}

    def value(self, each: _Each) -> Value:
        if all(x.constant and not x.shape and np.array_equal(x.data, each[0].data) for x in each):
            return each[0]
        if each not in self._made and not self._enter(each):
            self._made[each] = self.inputs[each] = Value.like(each[0])
        return self._made[each]

    def _enter(self, each: _Each) -> bool:
        ops = [op for value in each if (op := self._around.producers.get(value))]
        if len(set(ops)) < len(each) or ops[0].effect or record_of(ops[0]).kind is Kind.DRAW:
            return False
        pairs = zip(ops, each, strict=True)
        if len({(op_signature(op), op.outputs.index(value)) for op, value in pairs}) > 1:
            return False
        first = ops[0]
        inputs = tuple(map(self.value, zip(*(op.inputs for op in ops), strict=True)))
        outputs = tuple(map(Value.like, first.outputs))
        self.ops.append(first.replace(inputs=inputs, outputs=outputs, scopes=()))
        self._made |= zip(zip(*(op.outputs for op in ops), strict=True), outputs, strict=True)
        if first.name == "dot_general":
            own = zip(first.inputs, inputs, strict=True)
            self.weights += [new for old, new in own if old not in self._around.batch]
        return True


def _stacked(around: Surroundings, written: Written, each: _Each) -> Value:
    """The values along a new first dim. Those that were cut from one array are that array."""
    if all(value.constant for value in each):
        data = np.stack([np.asarray(value.data, value.dtype) for value in each])
        return Value.like(data, data)
    if (whole := _cut_from([around.producers.get(value) for value in each], each)) is None:
        return written.call(lambda *arrays: [jnp.stack(arrays)], *each)[0]
    source, dim = whole

    def first(array: Any) -> list[jax.Array]:
        return [jnp.moveaxis(array, dim, 0).reshape(len(each), *each[0].shape)]

    return written.call(first, source)[0]


def _cut_from(ops: Sequence[Op | None], each: _Each) -> tuple[Value, int] | None:
    """The array and the dim, if the values are its entries in order."""
    first = ops[0]
    if first is None or not first.inputs or first.inputs[0].size != each[0].size * len(each):
        return None
    source = first.inputs[0]
    if first.name in ("unstack", "split") and first.outputs == each:
        dim = first.params["axis"]
        return (source, dim) if source.shape[dim] == len(each) else None
    if not all(op and op.name == "slice" and op.inputs[0] is source for op in ops):
        return None
    starts = np.array([op.params["start_indices"] for op in ops if op])
    dim = int(starts[-1].argmax())
    in_order = np.array_equal(starts[:, dim], np.arange(source.shape[dim]))
    return (source, dim) if in_order else None
