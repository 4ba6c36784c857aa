"""A device's FLOPs, residuals and tensor collectives for a micro-batch, segment by segment."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from meshwright.cost.activations import Residual, residuals_of
from meshwright.cost.backward import Backward, reverse
from meshwright.cost.rules import Counter
from meshwright.hardware.targets import Target
from meshwright.ir.graph import Op, Value
from meshwright.ir.layers import rematerialize
from meshwright.lowering.fusion import fused_loss
from meshwright.parallel.tensor.layouts import TensorSplit
from meshwright.parallel.tensor.propagation import Collective
from meshwright.patterns.formula import CROSS_ENTROPY
from meshwright.patterns.fusing import Recognised
from meshwright.planner.cuts import chain_of
from meshwright.planner.estimate.kernels import SIDES, Work, works
from meshwright.planner.review import example_analysis
from meshwright.task import TracedTask

Array = np.ndarray[Any, Any]
Amount = tuple[float, float]
"""A part that is fixed, and a part that shrinks with a device's share of the example's rows."""

FORWARD, BACKWARD, WEIGHTS, AGAIN = PHASES = range(4)
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
# The sides that are assumed of a kernel whose matmuls we cannot see.
_OPAQUE_SIDE = 128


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
        self.task, self.fuse = task, fuse
        self.loss = task.loss_graph(task.example, True)
        found = fused_loss(self.loss, target) if fuse else Recognised(self.loss.graph, ())
        self.graph, self.findings = found.graph, found.findings
        self.chain = chain_of(self.loss)
        self.backward = functools.cache(self._backward)
        self.residuals = functools.cache(self._residuals)
        self.recomputed = functools.cache(self._recomputed)
        self.runs = functools.cache(self._runs)
        self.share = functools.cache(functools.partial(Share, self))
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

    def by_layer(self, segments: Array) -> Array:
        """For each segment, along the last dim, the sum over the layer that it is part of."""
        lengths = np.diff([*self.chain.layers, segments.shape[-1]])
        return np.repeat(np.add.reduceat(segments, self.chain.layers, -1), lengths, -1)

    def _recomputed(self, remat: str) -> set[Value] | None:
        """The values that the backward pass computes again. `None` stands for all."""
        if remat == "full":
            return None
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
        again, rows = self.recomputed(remat), list[tuple[int, range, float, list[int]]]()
        fused: dict[Any, list[int]] = collections.defaultdict(list)
        for at, work in enumerate(self.works):
            op = work.within or work.op
            recomputed = op.name != CROSS_ENTROPY if again is None else op.outputs[0] in again
            repeated = work.redone + recomputed
            if work.matmuls:
                counts = (1, *work.backward_matmuls, repeated)
                rows += [(i, work.span, work.times * n, [at]) for i, n in enumerate(counts) if n]
                continue
            for phase in (FORWARD, *[AGAIN] * repeated):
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
        for item in residuals_of(self.backward(remat), self.loss.leaves, Counter(), apart):
            near = (*(item.ops[0].outputs if item.ops else ()), item.value)
            found.append((item, next((made[v] for v in near if v in made), range(1))))
        for op in self.graph.ops if apart else ():
            if op.params.get("expected"):  # The forward pass takes the gradients.
                own = (Residual(op.inputs[i], (op,)) for i in op.params["kernel"].wrt)
                found += [(item, self.spans[op]) for item in own]
        return found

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


class Share:
    """One device's part of a workload, under one tensor degree."""

    def __init__(self, workload: Workload, layouts: TensorSplit) -> None:
        self._load, self.layouts, self._tensor = workload, layouts, layouts.degree
        self._segments = len(workload.chain.segments)
        self.kernels = functools.cache(self._kernels)
        self.collectives = functools.cache(self._collectives)
        self.activations = functools.cache(self._activations)
        self.tiles = functools.cache(self._tiles)

    def nbytes(self, values: Iterable[Value]) -> Amount:
        """The bytes of these values on a device."""
        found, split, row_dim = [0.0, 0.0], self.layouts.split, self._load.row_dim
        for value in values:
            parts = self._tensor if value in split else 1
            found[row_dim(value) is not None] += value.nbytes / parts
        return found[0], found[1]

    @functools.cached_property
    def largest(self) -> Array:
        """For each segment, the `Amount` of the largest activation that it writes."""
        found = np.zeros((self._segments, 2))
        for work in self._load.works:
            size = self.nbytes(work.within.outputs if work.within else work.moved[-1:])
            if sum(size) > found[work.span[0]].sum():
                found[work.span.start : work.span.stop] = size
        return found.T

    def _tiles(self, kind: str) -> Array:
        """For each segment: a tile's bytes, the `Amount` of all tiles, and of the gradients.

        A mask that a library holds counts as one tile.
        """
        found = np.zeros((self._segments, 5))
        for op, span in self._load.spans.items():
            kernel, own = op.params["kernel"], [0.0] * 5
            if op.name == kind and not kernel.library:
                scores, inputs = kernel.formula.scores.value, [op.inputs[i] for i in kernel.wrt]
                tile = kernel.tile_bytes * scores.dtype.itemsize / 4
                own = [tile, *self.nbytes([scores]), *self.nbytes(inputs)]
            elif op.name == kind and (mask := kernel.library.mask):
                own[0] = own[1 + (mask.row_dim is not None)] = mask.nbytes
            found[span.start : span.stop] = np.maximum(found[span.start], own)
        return found.T

    @functools.cached_property
    def handed(self) -> Array:
        """For each segment, the `Amount` that the weights' gradients need if they are put off."""
        found = np.zeros((self._segments, 2))
        for work in self._load.works:
            if work.matmuls and work.weights and not work.within:
                size = self.nbytes((*work.gradients, *work.op.outputs))
                found[work.span.start : work.span.stop] += np.multiply(size, work.times)
        return found.T

    def _activations(self, remat: str, apart: bool) -> Array:
        """For each segment, the `Amount` that it keeps for the backward pass."""
        # A matmul keeps its input as it read it, so what is gathered for one is kept whole.
        gathered = {x.value for x in self._gathers} if remat == "none" else set()
        found = np.zeros((self._segments, 2))
        for item, span in self._load.residuals(remat, apart):
            copies = item.copies / len(span) * (self._tensor if item.value in gathered else 1)
            found[span.start : span.stop] += np.multiply(self.nbytes([item.value]), copies)
        return found.T

    @functools.cached_property
    def _gathers(self) -> list[Collective]:
        forward = (x for x in self.layouts.collectives if not x.backward)
        return [x for x in forward if x.kind == "all_gather" and x.value in self.layouts.split]

    @functools.cached_property
    def _amounts(self) -> list[tuple[float, ...]]:
        """For each work: whether it is in 16 bits, then the other columns of `kernels`."""
        found = []
        for work in self._load.works:
            op = work.op
            rows = any(self._load.row_dim(v) is not None for v in (*op.outputs, *op.inputs))
            divided = op in self.layouts.divided or op.outputs[0] in self.layouts.split
            part = work.computed / (self._tensor if divided else 1)
            fixed, scaled = (0, part) if rows else (part, 0)
            counts = (work.matmuls, work.elements, work.draws)
            amounts = [x for count in counts for x in (count * fixed, count * scaled)]
            sides = self._inverse_sides(op) if work.matmuls else (0, 0)
            half = bool(work.matmuls) and work.half
            found.append(
                (half, *sides, *amounts, *(x * work.computed for x in self.nbytes(work.moved)))
            )
        return found

    def _kernels(self, remat: str) -> Table:
        """Columns: 16 bits or not; the sum of 1/side; FLOPs, elements, draws and bytes."""
        runs = self._load.runs(remat)
        return Table(runs.bins, runs.times, (runs.terms @ self._terms).T, self._segments)

    @functools.cached_property
    def _terms(self) -> Array:
        """The columns of `kernels` for each work, and then what its derivative adds to those."""
        own = np.array(self._amounts, float).reshape(-1, 11)
        # A derivative reads what the forward pass did, and also writes its gradients.
        more = np.zeros_like(own)
        more[:, 5:7] = own[:, 5:7]
        more[:, 9:] = np.reshape([self.nbytes(x.gradients) for x in self._load.works], (-1, 2))
        return np.vstack([own, more])

    def _collectives(self, remat: str) -> Table:
        """Columns: the index in `COLLECTIVES`, and the `Amount` of the whole value's bytes."""
        again, rows = self._load.recomputed(remat), []
        places = {work.op: work for work in self._load.works}
        for collective in self.layouts.collectives:
            op, value = collective.op, collective.value
            work = places.get(op) or self._neighbours.get(value)
            span = work.span if work else self._load.chain.made.get(value, range(1))
            times = work.times if work else 1 / len(span)
            size = (value.nbytes, 0) if self._load.row_dim(value) is None else (0, value.nbytes)
            columns = (COLLECTIVES.index(collective.kind), *size)
            rows.append((BACKWARD if collective.backward else FORWARD, span, times, columns))
            if not collective.backward and (again is None or value in again):
                rows.append((AGAIN, span, times, columns))
        return Table.of(rows, 3, self._segments)

    @functools.cached_property
    def _neighbours(self) -> dict[Value, Work]:
        """For a collective whose own operation is free, a work that runs as often."""
        return {v: work for work in self._load.works for v in (*work.op.inputs, *work.op.outputs)}

    def _inverse_sides(self, op: Op) -> Amount:
        """The sum of 1/side over a matmul's three sides. One of them may hold the rows."""
        if op.name not in SIDES:
            return 1 / _OPAQUE_SIDE, 0
        values, sides = (*op.inputs[:2], op.outputs[0]), SIDES[op.name](op)
        split, halved = self.layouts.split, None
        if op in self.layouts.divided:
            # The weight's layout tells how the work is divided. The others may be gathered.
            ranked = sorted(range(3), key=lambda i: self._load.row_dim(values[i]) is not None)
            halved = next(((i, split[values[i]]) for i in ranked if values[i] in split), None)
        found = [0.0, 0.0]
        for dims in sides:
            first = dims[0][0] if dims else 0
            size = math.prod(values[i].shape[dim] for i, dim in dims if i == first)
            rows = any(self._load.row_dim(values[i]) == dim for i, dim in dims)
            found[rows] += (self._tensor if halved in dims else 1) / max(size, 1)
        return found[0], found[1]
