"""A loss in three parts, so that micro-batches add up to the whole batch.

The *head* computes, on the whole batch, the sums that need no trained weight, such as a mask's
count. The *body* runs on each micro-batch and gives its share of the *totals*. The *tail* turns the
totals into the loss and `aux`. Because the loss is linear in the totals, their cotangents are known
before any micro-batch runs.
"""

import dataclasses
import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np

from meshwright.errors import Error
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Value, rename, substitute, unique
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.linearity import Form
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.ir.rows.facts import Rows
from meshwright.ir.trace import splice

Combine = Literal["sum", "mean", "max", "min", "rows", "only"]
COMBINE: dict[Form, Combine] = {Form.LINEAR: "sum", Form.MAX: "max", Form.MIN: "min"}


@dataclasses.dataclass(frozen=True)
class Total:
    """A value of the whole batch, and how to put it together from the micro-batches' shares.

    A "mean" is weighted by rows, and the body has already multiplied its share by that weight.
    """

    value: Value
    combine: Combine
    axis: int = 0
    inner: int = 1
    """With `axis`, where the rows of a "rows" total lie."""
    output: int | None = None
    """If set, the share is this output of the loss as traced for the micro-batch itself."""


@dataclasses.dataclass(frozen=True)
class Split:
    analysis: BatchAnalysis
    counts: tuple[Value, ...]
    totals: tuple[Total, ...]
    tail: Graph
    """From `(*inputs, *counts, *totals)` to `(loss, *aux)`."""
    own_state: bool
    """Whether the new state comes from the micro-batch's own trace."""

    @property
    def whole(self) -> LossGraph:
        return self.analysis.whole

    @property
    def separable(self) -> bool:
        """Whether the body may also run on parts of a micro-batch, one for each replica."""
        return not self.own_state and all(total.output is None for total in self.totals)

    @functools.cached_property
    def head(self) -> Graph:
        """From the inputs to the counts."""
        return extract(self.whole.graph, self.whole.graph.inputs, self.counts)

    @functools.cached_property
    def loss_tail(self) -> Graph:
        """The part of the tail that computes the loss."""
        return extract(self.tail, self.tail.inputs, self.tail.outputs[:1])

    @functools.cached_property
    def differentiated(self) -> tuple[int, ...]:
        """The indices of the totals that have a cotangent."""
        read = self.loss_tail.read()
        inputs = self.tail.inputs[len(self.tail.inputs) - len(self.totals) :]
        return tuple(
            i
            for i, (total, value) in enumerate(zip(self.totals, inputs, strict=True))
            if value in read
            and total.combine != "rows"
            and jnp.issubdtype(value.dtype, jnp.inexact)
        )

    def body(self, rows: int) -> Graph:
        """From `(*inputs, *counts)` to `(*shares, *state)`, for a micro-batch of `rows` rows."""
        whole = self.whole
        shared = [total.value for total in self.totals if total.output is None]
        wanted = [*shared, *(() if self.own_state else whole.state)]
        own = None if self.separable else self._own_trace(rows)
        if wanted:
            assert self.analysis.rows is not None
            given = [*whole.graph.inputs, *self.counts]
            part = extract(whole.graph, given, wanted, effects=own is None)
            part = self.analysis.rows.resize(part, rows)
        else:
            part = Graph((*(own or whole.graph).inputs, *self.counts), (), ())
        if own is None:
            return part

        ops, results = list(part.ops), iter(part.outputs)
        names = dict(zip(own.inputs, part.inputs, strict=False))
        outputs = rename(own.outputs, names)
        ops += substitute(own.ops, names)
        shares = []
        for total in self.totals:
            share = next(results) if total.output is None else outputs[total.output]
            if total.combine == "mean":
                weigh = _weighted(share, rows / whole.batch.rows)
                ops += weigh.ops
                share = weigh.outputs[0]
            shares.append(share)
        state = outputs[1 + len(whole.aux) :] if self.own_state else results
        joined = Graph(part.inputs, tuple(ops), (*shares, *state))
        return extract(joined, joined.inputs, joined.outputs, effects=True)

    def _own_trace(self, rows: int) -> Graph:
        whole = self.whole
        if rows == whole.batch.rows:
            return whole.graph
        loss = _trace_microbatch(self.analysis, rows)
        if loss.changed != whole.changed or len(loss.aux) != len(whole.aux):
            raise Error(
                f"The loss returns other aux or changes other state for {rows} rows than for "
                f"{whole.batch.rows}. Make it the same for both, or use microbatches=1."
            )
        return loss.graph


def unsplit(analysis: BatchAnalysis, *, mark_rows: bool) -> Split:
    """The split of a batch that runs as a whole: the body is everything."""
    whole = analysis.whole
    if mark_rows and analysis.rows is not None:
        whole = dataclasses.replace(
            whole, graph=analysis.rows.resize(whole.graph, whole.batch.rows)
        )
    results = tuple(map(Value.like, (whole.loss, *whole.aux)))
    totals = tuple(Total(value, "only", output=i) for i, value in enumerate(results))
    tail = Graph((*whole.graph.inputs, *results), (), results)
    return Split(BatchAnalysis(whole, analysis.retrace), (), totals, tail, own_state=True)


def split(analysis: BatchAnalysis, smallest: int) -> Split:
    """Split a loss for micro-batches, of which the smallest has `smallest` rows."""
    whole, rows = analysis.whole, analysis.rows
    results = [whole.loss, *whole.aux]
    own = {} if analysis.reason is None else _own_totals(analysis, smallest)
    counts = [] if rows is None else _early_counts(analysis, rows)
    shared = [] if rows is None else _shared_totals(analysis, rows, set(counts))

    outputs = [own[i].value if i in own else value for i, value in enumerate(results)]
    offered = [*whole.graph.inputs, *counts, *(total.value for total in (*shared, *own.values()))]
    tail = extract(whole.graph, offered, outputs, effects=analysis.reason is None)
    read = tail.read()
    totals = (*(total for total in shared if total.value in read), *own.values())
    inputs = (*whole.graph.inputs, *counts, *(total.value for total in totals))
    own_state = analysis.reason is not None or analysis.state_reads_rows
    return Split(analysis, tuple(counts), totals, Graph(inputs, tail.ops, tail.outputs), own_state)


def _early_counts(analysis: BatchAnalysis, rows: Rows) -> list[Value]:
    """The counts that the body or the cotangents need."""
    feeding = {analysis.whole.loss}
    for op in reversed(analysis.whole.graph.ops):
        if rows.touches(op) or not feeding.isdisjoint(op.outputs):
            feeding.update(op.inputs)
    return [value for value in rows.counts if value in feeding]


def _shared_totals(analysis: BatchAnalysis, rows: Rows, counts: set[Value]) -> list[Total]:
    """Every value that micro-batches can compute exactly. The tail takes the last ones it can."""
    totals = []
    for value in (value for op in analysis.whole.graph.ops for value in op.outputs):
        fact = rows.fact(value)
        if fact.mixed or value in counts or value not in analysis.from_model:
            continue
        if value in rows.totals:
            totals.append(Total(value, COMBINE[rows.totals[value]]))
        elif fact.axis is not None and fact.position is None and not fact.never:
            inner = fact.inner or value.shape[fact.axis] // rows.count
            totals.append(Total(value, "rows", fact.axis, inner))
    return totals


def _own_totals(analysis: BatchAnalysis, smallest: int) -> dict[int, Total]:
    """The outputs in which rows interact, by index: each micro-batch computes its own."""
    whole, rows = analysis.whole, analysis.rows
    affected = analysis.from_model
    if rows is not None:
        loss = extract(whole.graph, whole.graph.inputs, [whole.loss])
        mixed = (v for op in loss.ops if rows.touches(op) for v in op.outputs if rows.fact(v).mixed)
        affected = whole.graph.reached([*mixed, *analysis.statistics])
    other = analysis.other or _trace_microbatch(analysis, smallest)
    totals = {0: Total(Value.like(whole.loss), "mean", output=0)}
    for i, (value, twin) in enumerate(zip(whole.aux, other.aux, strict=True), start=1):
        if value is not whole.loss and value not in affected:
            continue
        axes = [a for a, (n, m) in enumerate(zip(value.shape, twin.shape, strict=True)) if n != m]
        if not axes:
            combine = "mean" if value is whole.loss else _own_combine(analysis, value)
            totals[i] = Total(Value.like(value), combine, output=i)
        elif len(axes) == 1 and value.shape[axes[0]] % whole.batch.rows == 0:
            inner = (rows and rows.fact(value).inner) or value.shape[axes[0]] // whole.batch.rows
            totals[i] = Total(Value.like(value), "rows", axes[0], inner, output=i)
    return totals


def _own_combine(analysis: BatchAnalysis, value: Value) -> Combine:
    """A plain sum, largest or smallest over rows stays one. Anything else is averaged."""
    rows, graph = analysis.rows, analysis.whole.graph
    if rows is None:
        return "mean" if jnp.issubdtype(value.dtype, jnp.inexact) else "sum"
    tail = extract(graph, unique([*graph.inputs, *rows.totals]), [value])
    normalised = any(map(rows.sized, tail.constants())) or not tail.read().isdisjoint(rows.counts)
    return "mean" if normalised else COMBINE.get(rows.fact(value).form, "mean")


def _trace_microbatch(analysis: BatchAnalysis, rows: int) -> LossGraph:
    try:
        return analysis.retrace(rows)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise Error(
            f"The loss works for {analysis.whole.batch.rows} rows, but not for a micro-batch of "
            f"{rows}: {error}\nLet it take the row count from the batch, or use microbatches=1."
        ) from error


def _weighted(value: Value, weight: float) -> Graph:
    dtype = jnp.promote_types(value.dtype, np.float32)
    return splice(lambda share: [share.astype(dtype) * weight], [value])
