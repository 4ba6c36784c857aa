"""Sharding propagation along one dim: from a few seeds, forward and backward until it settles."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

from meshwright.ir import bodies
from meshwright.ir.experts import EXPERTS
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.table import record_of
from meshwright.parallel.spmd.blocks import Blocks, Work, work_along

_Wants = dict[Value, list[Blocks | None]]


def is_entered(op: Op) -> bool:
    """Whether an operation's bodies are partitioned with it."""
    return bool(op.bodies) and op.name != EXPERTS and not record_of(op).reference


class Propagation:
    """Which values are split. Any choice gives the right result, as the writer converts them.

    A `floating` value, such as a mask, is split only if all its readers want the same blocks:
    computing it whole is cheaper than gathering it.
    """

    def __init__(
        self,
        graph: Graph,
        floating: Collection[Value],
        given: Mapping[Value, Blocks],
        seeds: Mapping[Op, Work],
    ) -> None:
        self.graph, self._floating = graph, floating
        self.blocks: dict[Value, Blocks] = dict(given)
        self.work: dict[Op, Work] = {}
        """Every operation that runs on blocks. Any other takes its inputs whole."""
        self._changed = True
        for op, work in seeds.items():
            self._assign(op, work)
        while self._changed:
            self._changed = False
            self._forward(graph)
            self._wants = self._backward(graph, [None] * len(graph.outputs))

    def take_in_blocks(self, value: Value) -> None:
        """Split an input of the graph, if all its readers want the same plain blocks of it."""
        blocks, *others = set(self._wants.get(value) or [None])
        if blocks and not (others or blocks.padded or blocks.runs(value) > 1):
            self.blocks[value] = blocks

    def needs(self, op: Op) -> Sequence[Blocks | None]:
        return self.work[op].inputs if op in self.work else [None] * len(op.inputs)

    def ops(self, graph: Graph | None = None) -> Iterator[Op]:
        """Every operation that it has looked at."""
        for op in (graph or self.graph).ops:
            yield op
            for body in (*bodies.tests(op), *bodies.results(op)) if is_entered(op) else ():
                yield from self.ops(body)

    def _assign(self, op: Op, work: Work) -> None:
        self.work[op], self._changed = work, True
        self.blocks |= {v: x for v, x in zip(op.outputs, work.outputs, strict=True) if x}

    def _forward(self, graph: Graph) -> None:
        for op in graph.ops:
            if is_entered(op):
                self._enter_forward(op)
            elif op not in self.work and not self.blocks.keys().isdisjoint(op.inputs):
                held = ((i, v, self.blocks.get(v)) for i, v in enumerate(op.inputs))
                # A few positions, such as a pooled token, are cheap to have everywhere.
                ways = [(v, work_along(op, i, x)) for i, v, x in held if x and x.length > x.size]
                if passing := [(bool(x.reduce), -v.size, x) for v, x in ways if x]:
                    self._assign(op, min(passing, key=lambda way: way[:2])[2])

    def _backward(self, graph: Graph, returned: Sequence[Blocks | None]) -> _Wants:
        wants: _Wants = collections.defaultdict(list)
        for value, blocks in zip(graph.outputs, returned, strict=True):
            wants[value].append(blocks)
        for op in reversed(graph.ops):
            wanted = [self._wanted(value, wants) for value in op.outputs]
            if is_entered(op):
                self._enter_backward(op, wanted)
            elif op not in self.work:
                places = enumerate(wanted, len(op.inputs))
                if work := next(
                    filter(None, (x and work_along(op, i, x) for i, x in places)), None
                ):
                    self._assign(op, work)
            for value, blocks in zip(op.inputs, self.needs(op), strict=True):
                wants[value].append(blocks)
        return wants

    def _wanted(self, value: Value, wants: _Wants) -> Blocks | None:
        each = wants.get(value, [])
        if value in self._floating and len(set(each)) > 1:
            return None
        return next((blocks for blocks in each if blocks and blocks.covers), None)

    def _enter_forward(self, op: Op) -> None:
        self._settle(op, [self.blocks.get(value) for value in op.inputs], ())
        for body in (*bodies.tests(op), *bodies.results(op)):
            self._forward(body)
        for body in bodies.results(op):
            pairs = zip(body.outputs, op.outputs, strict=True)
            self._settle(op, (), [handed(self.blocks.get(a), a, b) for a, b in pairs])

    def _enter_backward(self, op: Op, wanted: Sequence[Blocks | None]) -> None:
        self._settle(op, (), wanted)
        for body in bodies.results(op):
            wants = self._backward(body, self.returned(op, body))
            inputs: list[Blocks | None] = [None] * len(op.inputs)
            for value, i in bodies.arguments(op, body).items():
                if value not in self._floating or op.name == "custom":
                    inputs[i] = handed(self._wanted(value, wants), value, op.inputs[i])
            self._settle(op, inputs, ())

    def returned(self, op: Op, body: Graph) -> list[Blocks | None]:
        """The blocks in which a body must give its results."""
        made = self.work[op].outputs if op in self.work else [None] * len(op.outputs)
        return [handed(*each) for each in zip(made, op.outputs, body.outputs, strict=False)]

    def _settle(
        self, op: Op, inputs: Sequence[Blocks | None], outputs: Sequence[Blocks | None]
    ) -> None:
        """Adopt these for whatever is still whole. What a loop carries has one layout."""
        if not any((*inputs, *outputs)):
            return
        body = bodies.results(op)[0]
        old = self.work.get(op) or Work([None] * len(op.inputs), [None] * len(op.outputs))
        taken, made = list(old.inputs), list(old.outputs)
        for inner, i in bodies.arguments(op, body).items() if inputs else ():
            if handed(inputs[i], op.inputs[i], inner):
                taken[i] = taken[i] or inputs[i]
        for i, blocks in enumerate(outputs):
            if handed(blocks, op.outputs[i], body.outputs[i]):
                made[i] = made[i] or blocks
        for out, i in enumerate(bodies.carried(op)):
            taken[i] = made[out] = taken[i] or made[out]
        if (new := Work(taken, made)) != old:
            self._assign(op, new)
            for each in (*bodies.tests(op), *bodies.results(op)):
                for inner, i in bodies.arguments(op, each).items():
                    if blocks := handed(taken[i], op.inputs[i], inner):
                        self.blocks[inner] = blocks


def handed(blocks: Blocks | None, source: Value, target: Value) -> Blocks | None:
    """The blocks of a value as it enters or leaves a body. A scan's own dim cannot be split."""
    if blocks is None or (dim := blocks.dim + target.ndim - source.ndim) < 0:
        return None
    return blocks.along(dim)
