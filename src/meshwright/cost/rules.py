"""Counting the FLOPs of operations and graphs by their records."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op
from meshwright.ir.ops.flops import Work
from meshwright.ir.ops.record import Nesting
from meshwright.ir.ops.table import record_of


class Counter:
    """Counts with concrete shapes, in plain integers. A subclass counts with formulas."""

    def size(self, shape: Iterable[Any]) -> Any:
        """The product of some dimensions."""
        return math.prod(shape)

    def log2(self, size: Any) -> Any:
        """The logarithm, rounded up."""
        return max(size - 1, 0).bit_length()

    def dearest(self, choices: Sequence[Work]) -> Work:
        return Work(max(work.matmul for work in choices), max(work.flops for work in choices))

    def trips(self, op: Op) -> Any:
        """How often a `while` loop runs."""
        return 1

    def repeats(self, op: Op) -> Any:
        """How often an operation runs its body."""
        nesting = record_of(op).nesting
        if nesting is Nesting.SCAN:
            return self.size([op.params["length"]])
        return self.trips(op) if nesting is Nesting.WHILE else 1

    def unknown(self, op: Op) -> None:
        """Told of each operation that has neither a rule nor an estimate of its own."""

    def op(self, op: Op) -> Work:
        """The work of an operation, with that of its bodies."""
        if rule := record_of(op).flops:
            return rule(op, self)
        if op.bodies:
            step = self.dearest([self.graph(body) for body in bodies.results(op)])
            work: Work = sum(map(self.graph, bodies.tests(op)), step) * self.repeats(op)
            return work
        if (estimate := op.params.get("cost_estimate")) is not None:
            return Work(0, self.size([estimate.flops]))
        self.unknown(op)
        return Work()

    def graph(self, graph: Graph) -> Work:
        return sum(map(self.op, graph.ops), Work())


_CONCRETE = Counter()


def matmul_flops(op: Op) -> int:
    """Two for each multiply-add in matmuls and convolutions. A `while` loop counts once."""
    return int(_CONCRETE.op(op).matmul)


def flops(op: Op) -> int:
    """`matmul_flops`, and one for each element that is computed or that a reduction reads."""
    return int(_CONCRETE.op(op).flops)
