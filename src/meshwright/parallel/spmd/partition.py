"""Writing the graph that one device runs, with the operations of `collectives.py` at its edges."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value, substitute, unique
from meshwright.ir.ops.table import is_unknown, record_of, resized
from meshwright.parallel.spmd.blocks import Blocks, Work, shares_key
from meshwright.parallel.spmd.propagation import Propagation, is_entered
from meshwright.sharding.axes import Role


@dataclasses.dataclass(frozen=True)
class Partitioner:
    role: Role
    value: Callable[[Value, Blocks | None], Value]
    """Makes the value that stands for one of the graph's on a device."""
    draw: Callable[[Op, Blocks], Op]
    """Makes a draw from a shared key give a device's own blocks."""

    def graph(
        self,
        found: Propagation,
        graph: Graph,
        returned: Sequence[Blocks | None],
        last: Sequence[str | None] = (),
    ) -> Graph:
        """`graph` with its outputs in these blocks, each passed through its operation in `last`."""
        writer = _Writer(self, found)
        inputs = tuple(map(writer.declare, graph.inputs))
        for op in graph.ops:
            writer.write(op)
        outputs = [writer.read(*pair) for pair in zip(graph.outputs, returned, strict=True)]
        for i, name in enumerate(last):
            outputs[i] = writer.add(name, outputs[i]) if name else outputs[i]
        return Graph(inputs, tuple(writer.ops), tuple(outputs))


class _Writer:
    def __init__(self, partitioner: Partitioner, found: Propagation) -> None:
        self._how, self._found = partitioner, found
        self.ops: list[Op] = []
        self._own: dict[Value, Value] = {}
        self._converted: dict[Any, Value] = {}
        self._reader = Op("", (), (), {})

    def declare(self, value: Value) -> Value:
        self._own[value] = self._how.value(value, self._found.blocks.get(value))
        return self._own[value]

    def read(self, value: Value, blocks: Blocks | None) -> Value:
        """A value in these blocks. Each scope converts it anew, so as not to save it whole."""
        held = self._found.blocks.get(value)
        if blocks == held:
            return self._own.get(value, value)
        if (key := (value, blocks, self._reader.scopes)) not in self._converted:
            name, source = ("own_block", None) if blocks else ("all_blocks", held)
            out = self._how.value(Value.like(value) if value.constant else value, blocks)
            self._converted[key] = self.add(name, self.read(value, source), out, blocks or held)
        return self._converted[key]

    def add(
        self,
        name: str,
        value: Value,
        out: Value | None = None,
        blocks: Blocks | None = None,
        reduce: str | None = None,
    ) -> Value:
        out = out or dataclasses.replace(value, data=None)
        params = {"role": self._how.role, "blocks": blocks, "reduce": reduce}
        reader = self._reader
        self.ops.append(Op(name, (value,), (out,), params, None, (), reader.scopes, reader.source))
        return out

    def write(self, op: Op) -> None:
        self._reader = op
        work = self._found.work.get(op) or Work([None] * len(op.inputs), [None] * len(op.outputs))
        inputs = [self.read(*pair) for pair in zip(op.inputs, work.inputs, strict=True)]
        expected = len(inputs) - len(op.params.get("expected", ()) if work.factors else ())
        for i, blocks in enumerate(work.inputs):
            if blocks and blocks.padded and (work.reduce or i >= expected):
                inputs[i] = self.add("without_padding", inputs[i], None, blocks, work.reduce)
        if own_rule := _may_have_own_rule(op):
            inputs = [
                self.add("real_gradient", value, None, blocks)
                if is_inexact(value) and not value.constant and (not blocks or blocks.padded)
                else value
                for value, blocks in zip(inputs, work.inputs, strict=True)
            ]
        self.ops.append(self._local(op, work, inputs, [*map(self.declare, op.outputs)]))
        for value, blocks in zip(op.outputs, work.outputs, strict=True):
            if work.reduce:
                self._own[value] = self.add("combined", self._own[value], reduce=work.reduce)
            elif own_rule and not blocks and is_inexact(value):
                self._own[value] = self.add("summed_gradient", self._own[value])
        self._reader = Op("", (), (), {})

    def _local(self, op: Op, work: Work, inputs: list[Value], outputs: list[Value]) -> Op:
        new = op.replace(inputs=tuple(inputs), outputs=tuple(outputs))
        if is_entered(op):
            return new.replace(bodies=self._bodies(op, work))
        if op.effect == "debug" and not op.outputs:
            return self._on_first(new)
        if op not in self._found.work:
            return new
        if work.factors:
            return new.replace(params={**op.params, "blocks": work})
        if op.name == "slice" and (blocks := work.outputs[0]):
            bounds = {"start_indices": 0, "limit_indices": outputs[0].shape[blocks.dim]}
            cut = {key: _with(op.params[key], blocks.dim, at) for key, at in bounds.items()}
            return new.replace(params={**op.params, **cut})
        new = resized(op, inputs, outputs)
        drawn = work.outputs[0] if shares_key(op, work) else None
        return self._how.draw(new, drawn) if drawn else new

    def _on_first(self, op: Op) -> Op:
        """All devices have the whole of what a print shows, so only one runs it."""
        is_first = self.add("first_only", Value((), np.dtype("int32"), np.int32(1)))
        given = unique(value for value in op.inputs if not value.constant)
        names = {value: dataclasses.replace(value) for value in given}
        shows = Graph((*names.values(),), (*substitute([op.replace(scopes=())], names),), ())
        branches = Graph((*map(Value.like, given),), (), ()), shows
        return op.replace(
            name="cond", inputs=(is_first, *given), params={}, primitive=None, bodies=branches
        )

    def _bodies(self, op: Op, work: Work) -> tuple[Graph, ...]:
        found, write = self._found, self._how.graph
        tests = [write(found, test, [None]) for test in bodies.tests(op)]
        results = [write(found, body, found.returned(op, body)) for body in bodies.results(op)]
        if op.name != "custom":
            return (*tests, *results)
        _, forward, backward = op.bodies
        first = _given(forward, work.inputs)
        residuals = [first.blocks.get(value) for value in forward.outputs[len(op.outputs) :]]
        pairs = zip(op.outputs, work.outputs, strict=True)
        second = _given(backward, [*residuals, *(x for value, x in pairs if is_inexact(value))])
        return (
            *results,
            write(first, forward, [*work.outputs, *residuals]),
            write(second, backward, [work.inputs[i] for i in op.params["wrt"]]),
        )


def _given(graph: Graph, inputs: Sequence[Blocks | None]) -> Propagation:
    pairs = zip(graph.inputs, inputs, strict=True)
    return Propagation(graph, (), {value: blocks for value, blocks in pairs if blocks}, {})


def _may_have_own_rule(op: Op) -> bool:
    """Such a rule, as one that clips, must see the true cotangent and not a device's term of it."""
    if op.name == "custom":
        return bool(op.params["vjp"])
    return bool(record_of(op).reference) or is_unknown(op)


def _with(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])
