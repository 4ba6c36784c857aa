"""Replacing each recognised region of a graph, in loops and branches too, by one operation."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from meshwright.ir import bodies
from meshwright.ir.extract import extract, prune
from meshwright.ir.graph import Graph, Op, Value, unique
from meshwright.ir.ops.dims import Dims
from meshwright.ir.trace import splice
from meshwright.patterns.factors import Layout, roots
from meshwright.patterns.formula import Formula
from meshwright.patterns.regions import NearMiss, Neighbourhood, Region, grow, softmaxes


class Finding(NamedTuple):
    """A matmul that feeds a softmax, and what came of it."""

    dot: Op
    times: int
    """How often the loops around it run it."""
    outcome: Op | str
    """The operation for its region, or why there is none."""


class Recognised(NamedTuple):
    graph: Graph
    findings: Sequence[Finding]


def recognise(graph: Graph, accept: Callable[[Op], Op | None]) -> Recognised:
    """`accept` sees the operation for each region. It gives what to run, or `None` for no change.

    The operation takes the formula's operands. Its `params` are the `formula`, the `dims` and the
    `reference`: the user's own operations, as a graph.
    """
    findings: list[Finding] = []
    fused = _Fuser(accept, findings, 1).graph(graph, {}, set())
    return Recognised(graph if fused is graph else prune(fused, effects=True), findings)


@dataclasses.dataclass(frozen=True)
class _Fuser:
    accept: Callable[[Op], Op | None]
    findings: list[Finding]
    times: int

    def graph(self, graph: Graph, outside: Mapping[Value, Op], static: set[Value]) -> Graph:
        if not any(op.name == "exp" for op in graph.walk()):
            return graph
        written, graph = graph, _with_iotas(graph)
        producers, static = {**outside, **graph.producers()}, set(static)
        for op in graph.ops:
            if all(value.constant or value in static for value in op.inputs) and not op.effect:
                static.update(op.outputs)
        ops = [self._nested(op, producers, static) if op.bodies else op for op in graph.ops]
        readers = collections.defaultdict(list)
        for op in ops:
            for value in op.inputs:
                readers[value].append(op)
        order = {op: i for i, op in enumerate(ops)}
        around = Neighbourhood(ops, order, producers, readers, set(graph.outputs), static)
        later, replaced = softmaxes(around), dict[Op, Sequence[Op]]()
        for dot in list(later):
            try:
                region = grow(around, dot, later.pop(dot), later)
                found = _fused(region, around)
                new = self.accept(found)
            except NearMiss as reason:
                self.findings.append(Finding(dot, self.times, str(reason)))
                continue
            self.findings.append(Finding(dot, self.times, new or found))
            if new is not None:
                replaced |= dict.fromkeys(region.members, ()) | {dot: (new, *region.rest)}
                for value in (value for op in region.members for value in op.outputs):
                    del producers[value]
        if not replaced and tuple(ops) == graph.ops:
            return written
        ops = [new for op in ops for new in replaced.get(op, (op,))]
        return Graph(graph.inputs, in_order(ops), graph.outputs)

    def _nested(self, op: Op, producers: Mapping[Value, Op], static: set[Value]) -> Op:
        """A mask that is made once for all the layers of a scan is followed out of it."""
        if op.name == "cond":
            new = tuple(self.graph(body, {}, set()) for body in op.bodies)
            return op if new == op.bodies else op.replace(bodies=new)
        if op.name != "scan":
            return op
        (body,) = op.bodies
        consts = dict(zip(body.inputs[: bodies.carried(op).start], op.inputs, strict=False))
        outside = {**producers, **{v: producers[x] for v, x in consts.items() if x in producers}}
        inner = dataclasses.replace(self, times=self.times * op.params["length"])
        new_body = inner.graph(
            body, outside, static | {v for v, x in consts.items() if x in static}
        )
        if new_body is body:
            return op
        made = {*body.inputs, *new_body.producers()}
        read = (value for each in new_body.ops for value in each.inputs)
        free = unique(value for value in read if value not in made and not value.constant)
        return op.replace(
            inputs=(*free, *op.inputs),
            params={**op.params, "consts": op.params["consts"] + len(free)},
            bodies=(Graph((*free, *body.inputs), new_body.ops, new_body.outputs),),
        )


def _with_iotas(graph: Graph) -> Graph:
    """A running sum of ones counts positions. Keras makes its causal mask of two."""
    producers = graph.producers()

    def rewritten(op: Op) -> Sequence[Op]:
        if op.name != "cumsum" or op.params["reverse"] or op.outputs[0].row_dim is not None:
            return [op]
        (out,), made = op.outputs, producers.get(op.inputs[0])
        one = made.inputs[0] if made and made.name == "broadcast_in_dim" else out
        if not one.constant or one.shape or one.data != 1:
            return [op]
        shape, dim = out.shape, op.params["axis"]
        counts, last = splice(lambda: [lax.broadcasted_iota(out.dtype, shape, dim) + 1], []).ops
        return [counts, last.replace(outputs=(out,))]

    return Graph(graph.inputs, tuple(x for op in graph.ops for x in rewritten(op)), graph.outputs)


def _fused(region: Region, around: Neighbourhood) -> Op:
    formula, dot = region.formula, region.members[0]
    inputs = tuple(node.value for node in formula.operands)
    own = [*region.members, *(op for op in region.copied if op in around.order)]
    finished = {op.inputs[0]: op.outputs[0] for op in region.rest}
    written = Graph((), tuple(sorted(set(own), key=around.order.__getitem__)), ())
    reference = extract(written, unique(inputs), [finished.get(v, v) for v in region.outputs])
    dims = Dims(
        tuple(_labels(formula, node.layout) for node in formula.operands),
        tuple(_labels(formula, layout) for layout in formula.layouts),
    )
    params: dict[str, Any] = {"formula": formula, "dims": dims, "reference": reference}
    return dot.replace(
        name=formula.kind, inputs=inputs, outputs=(*region.outputs,), params=params, primitive=None
    )


def _labels(formula: Formula, layout: Layout) -> tuple[int | None, ...]:
    """Each dim goes by its major factor."""
    return tuple(formula.factors.index(roots((dim,))[0]) if dim else None for dim in layout)


def in_order(ops: Sequence[Op]) -> tuple[Op, ...]:
    """The operations, with each that comes before one of its inputs put off until that is made."""
    missing = {value for op in ops for value in op.outputs}
    waiting: dict[Value, list[Op]] = collections.defaultdict(list)

    def placed(first: Op) -> Iterator[Op]:
        pending = collections.deque([first])
        while pending:
            op = pending.popleft()
            if (needed := next((v for v in op.inputs if v in missing), None)) is not None:
                waiting[needed].append(op)
                continue
            yield op
            missing.difference_update(op.outputs)
            pending.extend(each for value in op.outputs for each in waiting.pop(value, ()))

    ordered = tuple(each for op in ops for each in placed(op))
    assert len(ordered) == len(ops)
    return ordered
