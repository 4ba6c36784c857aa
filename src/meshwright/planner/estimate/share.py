"""One device's part of a workload: its FLOPs, residuals and collectives, segment by segment."""

import collections
import functools
import math
from collections.abc import Iterable

import numpy as np

from meshwright.cost.activations import Residual
from meshwright.ir.experts import EXPERTS
from meshwright.ir.graph import Op, Value
from meshwright.parallel.expert.dispatch import KEPT
from meshwright.parallel.tensor.layouts import TensorSplit
from meshwright.parallel.tensor.propagation import Collective
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY
from meshwright.planner.estimate.kernels import SIDES, Work
from meshwright.planner.estimate.segments import Array
from meshwright.planner.estimate.traffic import Transfer, context_transfers, expert_transfers
from meshwright.planner.estimate.workload import BACKWARD, FORWARD, Amount, Table, Workload

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")

# The sides that are assumed of a kernel whose matmuls we cannot see.
_OPAQUE_SIDE = 128
# A tile's scores, and their gradient. Attention's tiles also have their weights and a mask.
_LIVE_TILES = {CROSS_ENTROPY: 2, ATTENTION: 3.5}


class Share:
    """One device's part of a workload, under one tensor degree and one context degree."""

    def __init__(self, workload: Workload, layouts: TensorSplit, context: int) -> None:
        self._load, self.layouts, self._tensor = workload, layouts, layouts.degree
        self.context, self._sequence = context, workload.sequence(context)
        self._unsplit = self._sequence.unsplit if self._sequence else set()
        """The values that each device computes for the whole sequence."""
        self._segments = len(workload.chain.segments)
        self.kernels = functools.cache(self._kernels)
        self.collectives = functools.cache(self._collectives)
        self.activations = functools.cache(self._activations)
        self.tiles = functools.cache(self._tiles)

    def nbytes(self, values: Iterable[Value]) -> Amount:
        """The bytes of these values on a device."""
        found, split, row_dim = [0.0, 0.0], self.layouts.split, self._load.row_dim
        for value in values:
            like = self._load.results.get(value, value)
            parts = self._tensor if value in split or like in split else 1
            parts *= self._blocks(value) if self._sequence else 1
            found[row_dim(value) is not None] += value.nbytes / parts
        return found[0], found[1]

    def _blocks(self, value: Value) -> int:
        """In how many parts the sequence splits a value. Inside kernels, all that has rows is."""
        if self._sequence is None or value in self._unsplit:
            return 1
        split = value in self._sequence.found.blocks or self._load.row_dim(value) is not None
        return self.context if split else 1

    @functools.cached_property
    def transients(self) -> Array:
        """For each segment, the `Amount` of the kernel whose backward pass holds the most."""
        kernels: dict[tuple[object, range], list[Value]] = collections.defaultdict(list)
        for work in self._load.works:
            if (op := work.within) is None:
                kernels[work.kernel, work.span] += work.transients
            else:  # Its gradients, and copies in another layout.
                own = (op.inputs[i] for i in op.params["kernel"].wrt)
                rows = [x for x in (*own, *op.outputs) if self._load.row_dim(x) is not None]
                kernels[op, work.span] = rows * 2
        found = np.zeros((self._segments, 2))
        for (_, span), values in kernels.items():
            if sum(size := self.nbytes(values)) > found[span[0]].sum():
                found[span.start : span.stop] = size
        return self._load.segments.by_layer(found.T, np.maximum)

    def _tiles(self, kind: str) -> Array:
        """For each segment: the bytes that one tile needs, and the `Amount` for all at once.

        A mask that a library holds counts once for each pass.
        """
        found = np.zeros((self._segments, 3))
        for op, span in self._load.spans.items():
            kernel, own = op.params["kernel"], [0.0] * 3
            if op.name == kind and not kernel.library:
                scores = kernel.formula.scores.value
                own = [kernel.tile_bytes * scores.dtype.itemsize / 4, *self.nbytes([scores])]
                own = [_LIVE_TILES[kind] * x for x in own]
            elif op.name == kind and (mask := kernel.library.mask):
                own[0] = own[1 + (mask.row_dim is not None)] = 2 * mask.nbytes
            found[span.start : span.stop] = np.maximum(found[span.start], own)
        return self._load.segments.by_layer(found.T, np.maximum)

    @functools.cached_property
    def handed(self) -> Array:
        """For each segment, the `Amount` that the weights' gradients need if they are put off."""
        found = np.zeros((self._segments, 2))
        for work in self._load.works:
            if work.matmuls and work.weights and not work.within:
                size = self.nbytes(work.op.outputs)
                found[work.span.start : work.span.stop] += np.multiply(size, work.times)
        return found.T

    def _activations(self, remat: str, apart: bool) -> Array:
        """For each segment, the `Amount` that it keeps for the backward pass."""
        # Nothing is derived across a change of layout, and one precedes each split matmul.
        apart &= self._tensor == 1 or remat != "none"
        items = self._load.residuals(remat, apart)
        if remat != "none":
            return self._by_segment(items)
        # A matmul keeps its input as it read it, so what is gathered for one is kept whole.
        gathered = {x.value for x in self._gathers}
        own = self._by_segment(x for x in items if x[0].value not in gathered)
        # What a split embedding gives is summed, and so kept, in the table's wider type.
        sums = (x for x in self.layouts.collectives if x.kind == "all_reduce" and not x.backward)
        wider = self._whole(x for x in sums if x.op.name == "gather")
        return np.asarray(own + self.gathered + wider)

    @functools.cached_property
    def gathered(self) -> Array:
        """For each segment, the `Amount` that its split matmuls gather in the forward pass."""
        return self._whole(self._gathers)

    @functools.cached_property
    def moved(self) -> Array:
        """For each segment, the `Amount` that its layer's backward pass gathers or sums.

        XLA starts those collectives early and ends them late, so all are live at once.
        """
        backward = (x for x in self.layouts.collectives if x.backward)
        return self._load.segments.by_layer(self._whole(backward))

    def _whole(self, collectives: Iterable[Collective]) -> Array:
        """The operands or results of collectives over `tensor`, whichever are larger."""
        found = np.zeros((self._segments, 2))
        for kind, value, op, _ in collectives:
            span, _ = self._place(op, value)
            parts = self._blocks(value) * (self._tensor / 2 if kind == "all_to_all" else 1)
            found[span.start : span.stop, int(self._load.row_dim(value) is not None)] += (
                value.nbytes / parts
            )
        return found.T

    @functools.cached_property
    def early_gradients(self) -> Array:
        return self._by_segment(self._load.early_gradients)

    @functools.cached_property
    def surplus(self) -> Array:
        return self._by_segment(self._load.surplus)

    def _by_segment(self, items: Iterable[tuple[Residual, range]]) -> Array:
        found = np.zeros((self._segments, 2))
        for item, span in items:
            copies = item.copies / len(span)
            copies *= KEPT if item.ops[1:] and any(x.name == EXPERTS for x in item.ops[:-1]) else 1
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
            # A sum over positions is divided as its terms are.
            own = op.outputs if op.outputs[0].size > 1 else op.inputs
            part /= max(map(self._blocks, own), default=1) if self._sequence else 1
            fixed, scaled = (0, part) if rows else (part, 0)
            counts = (work.matmuls, work.elements, work.draws)
            amounts = [x for count in counts for x in (count * fixed, count * scaled)]
            sides = self._inverse_sides(op) if work.matmuls else (0, 0)
            half = bool(work.matmuls) and work.half
            moved = (x * work.computed for x in self.nbytes(work.moved))
            library = bool(work.within and work.within.params["kernel"].library)
            found.append((half, *sides, *amounts, *moved, library))
        return found

    def _kernels(self, remat: str) -> Table:
        """Columns: 16 bits or not; sum of 1/side; FLOPs, elements, draws, bytes; a library's."""
        runs = self._load.runs(remat)
        return Table(runs.bins, runs.times, (runs.terms @ self._terms).T, self._segments)

    @functools.cached_property
    def _terms(self) -> Array:
        """The columns of `kernels` for each work, and then what its derivative adds to those."""
        own = np.array(self._amounts, float).reshape(-1, 12)
        # A derivative reads what the forward pass did, and also writes its gradients.
        more = np.zeros_like(own)
        more[:, 5:7] = own[:, 5:7]
        more[:, 9:11] = np.reshape([self.nbytes(x.gradients) for x in self._load.works], (-1, 2))
        return np.vstack([own, more])

    def _collectives(self, remat: str, axis: str, degree: int) -> Table:
        """Columns: the index in `COLLECTIVES`, and the `Amount` of the whole value's bytes."""
        rows = []
        for (kind, value, op, backward), times_bytes in self._transfers(axis, degree):
            span, times = self._place(op, value)
            nbytes = value.nbytes * times_bytes
            size = (nbytes, 0) if self._load.row_dim(value) is None else (0, nbytes)
            columns = (COLLECTIVES.index(kind), *size)
            rows.append((BACKWARD if backward else FORWARD, span, times, columns))
            made = [value] if axis == "tensor" else op.outputs
            again = () if backward else self._load.repeats(remat, op, made)
            rows += [(phase, span, times, columns) for phase in again]
        return Table.of(rows, 3, self._segments)

    def _transfers(self, axis: str, degree: int) -> Iterable[Transfer]:
        """Each collective, with the part of its value that one group of devices moves."""
        if axis == "tensor":
            return ((x, 1 / self._blocks(x.value)) for x in self.layouts.collectives)
        if axis == "expert":
            found = expert_transfers(self._load.graph, degree)
            return ((x, part / self.context) for x, part in found)
        assert self._sequence is not None
        found = context_transfers(self._sequence, self._tensor, self._load.row_dim)
        return (
            (x, part / (self._tensor if x.value in self.layouts.split else 1)) for x, part in found
        )

    def _place(self, op: Op, value: Value) -> tuple[range, float]:
        """The segments that run an operation's collective, and how often each does."""
        if work := self._works.get(op) or self._neighbours.get(value):
            return work.span, work.times
        span = self._load.chain.made.get(value, range(1))
        return span, 1 / len(span)

    @functools.cached_property
    def _works(self) -> dict[Op, Work]:
        own = {work.op: work for work in self._load.works}
        return own | {work.within: work for work in self._load.works if work.within}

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
        return found[0], found[1] * self.context
