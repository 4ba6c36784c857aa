"""A loss's kernels and residuals, read once for all the plans that are tried."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from meshwright.cost.activations import Residual, graph_residuals, residuals_of
from meshwright.cost.backward import Backward, reverse
from meshwright.cost.rules import Counter
from meshwright.hardware.targets import Target
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.remat import rematerialize
from meshwright.lowering.fusion import fused_loss
from meshwright.lowering.step import findings_of
from meshwright.parallel.context.sequence import SequenceSplit, split_sequence
from meshwright.parallel.data.split import split
from meshwright.patterns.formula import CROSS_ENTROPY
from meshwright.patterns.fusing import Recognised
from meshwright.planner.cuts import chain_of
from meshwright.planner.estimate.kernels import works
from meshwright.planner.estimate.segments import Array, Segments
from meshwright.planner.review import example_analysis
from meshwright.task import TracedTask

Amount = tuple[float, float]
"""A part that is fixed, and a part that shrinks with a device's share of the example's rows."""

FORWARD, BACKWARD, WEIGHTS, AGAIN, NEEDLESS = PHASES = range(5)
"""The last is the end of a fully recomputed layer, which the backward pass does not read."""


_MAX_POOL = "reduce_window_max"
_COMPARISONS = ("gt", "ge", "lt", "le", "eq")


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that each belong to one phase of one segment. An `Amount` takes two columns."""

    bins: Array
    times: Array
    columns: Array
    segments: int

    @classmethod
    def of(
        cls, rows: Iterable[tuple[int, range, float, Sequence[float]]], width: int, segments: int
    ) -> "Table":
        flat = [
            (phase * segments + segment, times, *columns)
            for phase, span, times, columns in rows
            for segment in span
        ]
        array = np.array(flat, float).reshape(-1, 2 + width).T
        return cls(array[0].astype(int), array[1], np.ascontiguousarray(array[2:]), segments)

    def total(self, each: Array) -> Array:
        """The sums of a figure for each row, as `[phase, segment]`."""
        sums = np.bincount(self.bins, each * self.times, len(PHASES) * self.segments)
        return sums.astype(float).reshape(len(PHASES), -1)


class _Runs(NamedTuple):
    """The kernels of a step, as the rows of a `Table`. They are alike for any tensor degree."""

    bins: Array
    times: Array
    terms: Any
    """A sparse matrix that adds up the works of each."""


class Workload:
    """A task's loss, read once for all the plans that are tried."""

    def __init__(self, task: TracedTask, target: Target, fuse: bool) -> None:
        self.task = task = task.under(fuse)
        self.fuse = fuse
        self.loss = task.loss_graph(task.example, True)
        found = fused_loss(self.loss, target) if fuse else Recognised(self.loss.graph, ())
        self.graph, self.findings = found.graph, found.findings
        self.chain = chain_of(self.loss)
        self.segments = Segments(self.chain)
        self.backward = functools.cache(self._backward)
        self.residuals = functools.cache(self._residuals)
        self._recomputed = functools.cache(self._recomputed_by)
        self.runs = functools.cache(self._runs)
        self.sequence = functools.cache(self._sequence)
        self.row_dim = functools.cache(self._row_dim)
        self.works = works(self.backward("none"), self.loss.leaves, self.chain.made)
        analysis = example_analysis(task)
        self._rows = analysis.rows if analysis.whole is self.loss else None

    @functools.cached_property
    def flops(self) -> dict[bool, float]:
        """The matmuls of both passes for the whole batch, by whether they are in 16 bits."""
        found = {False: 0.0, True: 0.0}
        for work in self.works:
            if work.matmuls:
                passes = 1 + sum(work.backward_matmuls)
                found[work.half] += work.matmuls * passes * work.times * len(work.span)
        return found

    @functools.cached_property
    def operations(self) -> float:
        """A rough count for a whole step, with a hundred for the update of each weight."""
        others = sum((w.elements + w.draws) * w.times * len(w.span) for w in self.works)
        weights = sum(value.size for value in self.loss.variables.values())
        return float(sum(self.flops.values()) + 3 * others + 100 * weights)

    def _sequence(self, degree: int) -> SequenceSplit | None:
        if degree == 1:
            return None
        return split_sequence(
            self.loss, self.graph, self.findings or findings_of(self.task), degree
        )

    @functools.cached_property
    def tail(self) -> tuple[float, float]:
        """For two passes, the bytes of the rows' results and cotangents, and of the tail's work."""
        if self._rows is None:
            return 0, 0
        found = split(example_analysis(self.task), self.task.example.rows)
        tail, sums = found.loss_tail, [partial.value for partial in found.partial_sums]
        made = (value for op in tail.ops for value in op.outputs if self.row_dim(value) is not None)
        residuals = graph_residuals(tail, sums, [*sums, *self.loss.leaves])
        work = sum(x.nbytes for x in residuals) + 2 * max((x.nbytes for x in made), default=0)
        return 2 * sum(value.nbytes for value in sums), work

    def repeats(self, remat: str, op: Op, made: Iterable[Value]) -> list[int]:
        """The phase, if any, in which recomputation makes these values of `op` again."""
        if not self._recomputed(remat).isdisjoint(made):
            return [AGAIN]
        return [NEEDLESS] if remat == "full" and op.name != CROSS_ENTROPY else []

    def _recomputed_by(self, remat: str) -> set[Value]:
        found: set[Value] = set()
        pending = [self.backward(remat)]
        while pending:
            backward = pending.pop()
            for op in backward.recomputed:
                for inner in (op, *(x for body in op.bodies for x in body.walk())):
                    found.update(inner.outputs)
            pending += [body for step in backward.steps.values() for body in step.bodies]
        return found

    def _runs(self, remat: str) -> "_Runs":
        rows: list[tuple[int, range, float, list[int]]] = []
        fused: dict[Any, list[int]] = collections.defaultdict(list)
        for at, work in enumerate(self.works):
            op = work.within or work.op
            again = [*[AGAIN] * work.redone, *self.repeats(remat, op, op.outputs[:1])]
            if work.matmuls:
                counts = collections.Counter([FORWARD, *again])
                counts[BACKWARD], counts[WEIGHTS] = work.backward_matmuls
                rows += [(i, work.span, work.times * n, [at]) for i, n in counts.items() if n]
                continue
            for phase in (FORWARD, *again):
                fused[phase, work.span, work.times, work.kernel].append(at)
            if work.gradients or work.weights:
                fused[BACKWARD, work.span, work.times, work.kernel] += [at, at + len(self.works)]
        rows += [(phase, span, times, own) for (phase, span, times, _), own in fused.items()]
        numbered = ((*row[:3], [i]) for i, row in enumerate(rows))
        table = Table.of(numbered, 1, len(self.chain.segments))
        places = np.reshape([(i, at) for i, row in enumerate(rows) for at in row[3]], (-1, 2))
        shape = len(rows), 2 * len(self.works)
        terms = sparse.csr_array((np.ones(len(places)), tuple(places.astype(int).T)), shape)
        return _Runs(table.bins, table.times, terms[table.columns[0].astype(int)])

    def _backward(self, remat: str) -> Backward:
        loss = self.loss
        trained = [loss.variables[path] for path in loss.trained]
        return reverse(rematerialize(loss.backbone(self.graph), remat), trained, [loss.loss])

    def _residuals(self, remat: str, apart: bool) -> list[tuple[Residual, range]]:
        made, found = self.chain.made, []
        items = residuals_of(self.backward(remat), self.loss.leaves, Counter(), apart)
        if not apart and any(item.ops[1:] for item in items):  # In a loop, we choose them too.
            items = [item for item in items if not item.ops[1:]]
            items += [item for item, _ in self.residuals(remat, True) if item.ops[1:]]
        for item in items:
            near = (*(item.ops[0].outputs if item.ops else ()), item.value)
            found.append((item, next((made[v] for v in near if v in made), range(1))))
        return found

    @functools.cached_property
    def early_gradients(self) -> list[tuple[Residual, range]]:
        """Those that a fused loss takes in its forward pass."""
        ops = [op for op in self.graph.ops if op.params.get("expected")]
        wrt = ((op, op.inputs[i]) for op in ops for i in op.params["kernel"].wrt)
        return [(Residual(value, (op,)), self.spans[op]) for op, value in wrt]

    @functools.cached_property
    def surplus(self) -> list[tuple[Residual, range]]:
        """What XLA keeps besides the least residuals, where it chooses them itself.

        It compares a ReLU's input again rather than keep the mask, gives pooling its operand in
        memory, and computes no `tanh` or `erf` twice.
        """
        backward, found = self.backward("none"), []
        active = Graph((), tuple(backward.forward), ()).reached(self.loss.leaves)
        kept = {item.value for item, _ in self.residuals("none", False)}
        for op, origin in backward.forward.items():
            if origin not in backward.steps or active.isdisjoint(op.inputs):
                continue
            value, span = op.outputs[0], self.chain.made.get(origin.outputs[0], range(1))
            if op.name in _COMPARISONS and value in kept:
                found.append((Residual(value, (), op.inputs[0].dtype.itemsize - 1), span))
            elif op.name == _MAX_POOL and op.inputs[0] not in kept:
                found.append((Residual(op.inputs[0], ()), span))
            elif op.name in ("tanh", "erf", "erfc") and value not in kept:
                found.append((Residual(value, ()), span))
        return found

    @functools.cached_property
    def pools(self) -> Array:
        """Whether each segment's layer has a max pooling."""
        found = np.zeros(len(self.chain.segments), bool)
        found[[work.span[0] for work in self.works if work.op.name == _MAX_POOL]] = True
        return self.segments.by_layer(found, np.logical_or)

    @functools.cached_property
    def results(self) -> dict[Value, Value]:
        """For a value inside a function with its own derivative, the result of the same shape."""
        ops = (op for op in self.graph.walk() if op.name == "custom" and op.outputs)
        inner = ((op.outputs[0], x) for op in ops for body in op.bodies for x in body.walk())
        return {v: own for own, x in inner for v in x.outputs if v.shape == own.shape}

    @functools.cached_property
    def spans(self) -> dict[Op, range]:
        """The segments that run each fused operation."""
        return {work.within: work.span for work in self.works if work.within}

    def _row_dim(self, value: Value) -> int | None:
        if self._rows is not None:
            return self._rows.dim(value)
        # The loss takes only this many rows, so no second trace can show where they are.
        divides = value.shape and value.shape[0] % self.task.example.rows == 0
        return 0 if divides and value in self._on_batch else None

    @functools.cached_property
    def _on_batch(self) -> set[Value]:
        inside = [x for op in self.loss.graph.walk() for b in op.bodies for x in b.ops]
        return self.loss.graph.reached(self.loss.leaves) | {v for x in inside for v in x.outputs}
