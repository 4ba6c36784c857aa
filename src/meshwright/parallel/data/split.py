"""Exact gradient accumulation: a loss split in three, so that micro-batches add up to the batch.

The *head* computes, on the whole batch, the sums that need no trained weight, such as a mask's
count. The *body* runs on each micro-batch and gives its share of the *partial sums*. The *tail*
turns those, added up, into the loss and `aux`. Where the loss is linear in them, their cotangents
are known before any micro-batch runs. Where it is not, a first pass collects them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from meshwright.errors import Error
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Op, Value, rename, substitute, unique
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.linearity import Form
from meshwright.ir.ops.table import form_after
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.ir.rows.facts import Rows
from meshwright.ir.rows.retracing import with_derivatives
from meshwright.ir.rows.tails import interacting_terms, is_share
from meshwright.ir.trace import splice
from meshwright.parallel.data.counterparts import counterparts

Combine = Literal["sum", "mean", "max", "min", "rows", "only"]
COMBINE: dict[Form, Combine] = {Form.LINEAR: "sum", Form.MAX: "max", Form.MIN: "min"}


@dataclasses.dataclass(frozen=True)
class PartialSum:
    """A value of the whole batch, and how to put it together from the micro-batches' shares.

    A "mean" is weighted by rows, and the body has already multiplied its share by that weight.
    """

    value: Value
    combine: Combine
    dim: int = 0
    inner: int = 1
    """With `dim`, where the rows of a "rows" partial sum lie."""
    output: int | None = None
    """If set, the share is this output of the loss as traced for the micro-batch itself."""
    term: bool = False
    """Whether the share is this value, as traced for the micro-batch itself."""

    @property
    def exact(self) -> bool:
        return self.output is None and not self.term


@dataclasses.dataclass(frozen=True)
class Split:
    analysis: BatchAnalysis
    counts: tuple[Value, ...]
    partial_sums: tuple[PartialSum, ...]
    tail: Graph
    """From `(*inputs, *counts, *sums)` to `(loss, *aux)`."""
    own_state: bool
    """Whether the new state comes from the micro-batch's own trace."""

    @property
    def whole(self) -> LossGraph:
        return self.analysis.whole

    @property
    def two_pass(self) -> bool:
        return self.analysis.two_pass

    @property
    def separable(self) -> bool:
        """Whether the body may also run on parts of a micro-batch, one for each replica."""
        return not self.own_state and all(partial.exact for partial in self.partial_sums)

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
        """The indices of the partial sums that have a cotangent."""
        read = self.loss_tail.read()
        inputs = self.tail.inputs[len(self.tail.inputs) - len(self.partial_sums) :]
        return tuple(
            i
            for i, (partial, value) in enumerate(zip(self.partial_sums, inputs, strict=True))
            if value in read
            and (partial.combine != "rows" or self.two_pass)
            and jnp.issubdtype(value.dtype, jnp.inexact)
        )

    def body(self, rows: int) -> Graph:
        """From `(*inputs, *counts)` to `(*shares, *state)`, for a micro-batch of `rows` rows."""
        whole = self.whole
        shared = [partial.value for partial in self.partial_sums if partial.exact]
        wanted = [*shared, *(() if self.own_state else whole.state)]
        own = None if self.separable else self._own_trace(rows)
        exact = len(shared) == len(self.partial_sums)
        prints = _prints(self.analysis, rowed=True) if exact else []
        terms = [partial.value for partial in self.partial_sums if partial.term]
        twins = counterparts(self.analysis, own, rows, terms) if own and terms else {}
        reused = [value for value in twins if value not in terms]
        given = [*whole.graph.inputs, *self.counts]
        if wanted or prints:
            assert self.analysis.rows is not None
            part = extract(self.analysis.graph, [*given, *reused], wanted, effects=prints)
            part = self.analysis.rows.resize(part, rows)
            part = with_derivatives(part, (whole.variables[path] for path in whole.trained))
        else:
            part = Graph((*(own or whole.graph).inputs, *self.counts), (), ())
        if own is None:
            return part

        names = dict(zip(own.inputs, part.inputs, strict=False))
        names |= zip(part.inputs[len(given) :], map(twins.__getitem__, reused), strict=False)
        outputs, results = rename(own.outputs, names), iter(rename(part.outputs, names))
        ops = substitute((*own.ops, *part.ops) if reused else (*part.ops, *own.ops), names)
        shares = []
        for partial in self.partial_sums:
            if partial.output is None:
                share = twins[partial.value] if partial.term else next(results)
            else:
                share = outputs[partial.output]
            if partial.combine == "mean":
                weigh = _weighted(share, rows / whole.batch.rows)
                ops += weigh.ops
                share = weigh.outputs[0]
            shares.append(share)
        state = outputs[1 + len(whole.aux) :] if self.own_state else results
        joined = Graph(part.inputs[: len(given)], tuple(ops), (*shares, *state))
        effects = ops[: len(part.ops)] if exact else True
        return extract(joined, joined.inputs, joined.outputs, effects=effects)

    def joined(self, body: Graph) -> Graph:
        """The loss's tail, reading a body's inputs, and its shares in place of their sums."""
        own = (*body.inputs, *body.outputs[: len(self.partial_sums)])
        pairs = zip(self.loss_tail.inputs, own, strict=True)
        names = {a: b for a, b in pairs if (a.shape, a.dtype) == (b.shape, b.dtype)}
        ops = tuple(substitute(self.loss_tail.ops, names))
        return Graph(own, ops, rename(self.loss_tail.outputs, names))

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
    sums = tuple(PartialSum(value, "only", output=i) for i, value in enumerate(results))
    tail = Graph((*whole.graph.inputs, *results), (), results)
    return Split(
        BatchAnalysis(whole, analysis.retrace, exact=False), (), sums, tail, own_state=True
    )


def split(analysis: BatchAnalysis, smallest: int) -> Split:
    """Split a loss for micro-batches, of which the smallest has `smallest` rows."""
    whole, rows = analysis.whole, analysis.rows
    results = [whole.loss, *whole.aux]
    counts = [] if rows is None else _early_counts(analysis, rows)
    shared = [] if rows is None else _shared_sums(analysis, rows, set(counts))
    terms = _terms(analysis, [*counts, *(partial.value for partial in shared)])
    own = _own_sums(analysis, smallest, bool(terms)) if analysis.inexact else {}
    shared = [*(x for x in shared if all(x.value is not term.value for term in terms)), *terms]

    outputs = [own[i].value if i in own else value for i, value in enumerate(results)]
    offered = [
        *whole.graph.inputs,
        *counts,
        *(partial.value for partial in (*shared, *own.values())),
    ]
    prints = [] if analysis.inexact else _prints(analysis, rowed=False)
    tail = extract(analysis.graph, offered, outputs, effects=prints)
    read = tail.read()
    sums = (*(partial for partial in shared if partial.value in read), *own.values())
    inputs = (*whole.graph.inputs, *counts, *(partial.value for partial in sums))
    own_state = analysis.inexact is not None or analysis.state_reads_rows
    return Split(analysis, tuple(counts), sums, Graph(inputs, tail.ops, tail.outputs), own_state)


def _terms(analysis: BatchAnalysis, exact: Sequence[Value]) -> list[PartialSum]:
    """For `Task(exact=False)`, the terms of the loss that are averaged over the micro-batches."""
    whole, rows = analysis.whole, analysis.rows
    if analysis.exact or rows is None:
        return []
    terms = interacting_terms(whole.graph, rows, whole.loss)
    tail = extract(whole.graph, [*whole.graph.inputs, *exact, *terms], [whole.loss])
    if analysis.varies(tail) or terms == [whole.loss]:
        return []
    return [PartialSum(value, "mean", term=True) for value in terms]


def _prints(analysis: BatchAnalysis, *, rowed: bool) -> list[Op]:
    """The prints that show each micro-batch's own rows, or else those of the whole batch."""
    rows = analysis.rows
    assert rows is not None

    def by_microbatch(op: Op) -> bool:
        facts = [*map(rows.fact, op.inputs)]
        own = bool(op.outputs) or all(f.form.fixed and f.position is None for f in facts)
        return own and rows.touches(op) and not any(fact.mixed for fact in facts)

    return [op for op in analysis.whole.graph.ops if op.effect and by_microbatch(op) == rowed]


def _early_counts(analysis: BatchAnalysis, rows: Rows) -> list[Value]:
    """The counts that the body or the cotangents need.

    One that runs the model, such as a frozen teacher's entropy, is a partial sum where it can be.
    """
    feeding = {analysis.whole.loss}
    for op in reversed(analysis.whole.graph.ops):
        if rows.touches(op) or not feeding.isdisjoint(op.outputs):
            feeding.update(op.inputs)

    def only_added(count: Value) -> bool:
        reached = analysis.whole.graph.reached([count])
        for op in analysis.whole.graph.ops:
            if reached.isdisjoint(op.inputs):
                continue
            forms = [rows.fact(value).form for value in op.inputs]
            meets = not feeding.isdisjoint(op.outputs) and not all(f.fixed for f in forms)
            forms = [Form.LINEAR if v in reached else rows.fact(v).form for v in op.inputs]
            if rows.touches(op) or (meets and form_after(op, forms) is Form.OTHER):
                return False
        return True

    counts = (value for value in rows.counts if value in feeding)
    return [value for value in counts if value not in analysis.from_model or not only_added(value)]


def _shared_sums(analysis: BatchAnalysis, rows: Rows, counts: set[Value]) -> list[PartialSum]:
    """Every value that micro-batches can compute exactly. The tail takes the last ones it can."""
    sums = []
    for value in (value for op in analysis.graph.ops for value in op.outputs):
        fact = rows.fact(value)
        if value in counts or value not in analysis.from_model or not is_share(rows, value):
            continue
        if fact.dim is None:
            sums.append(PartialSum(value, COMBINE[rows.partial_sums[value]]))
        else:
            inner = fact.inner or value.shape[fact.dim] // rows.count
            sums.append(PartialSum(value, "rows", fact.dim, inner))
    return sums


def _own_sums(analysis: BatchAnalysis, smallest: int, by_terms: bool) -> dict[int, PartialSum]:
    """The outputs in which rows interact, by index: each micro-batch computes its own."""
    whole, rows = analysis.whole, analysis.rows
    affected = analysis.from_model
    if rows is not None:
        loss = extract(whole.graph, whole.graph.inputs, [whole.loss])
        mixed = (v for op in loss.ops if rows.touches(op) for v in op.outputs if rows.fact(v).mixed)
        affected = whole.graph.reached([*mixed, *analysis.statistics])
    other = analysis.other or _trace_microbatch(analysis, smallest)
    sums = {} if by_terms else {0: PartialSum(Value.like(whole.loss), "mean", output=0)}
    for i, (value, twin) in enumerate(zip(whole.aux, other.aux, strict=True), start=1):
        if by_terms if value is whole.loss else value not in affected:
            continue
        dims = [a for a, (n, m) in enumerate(zip(value.shape, twin.shape, strict=True)) if n != m]
        if not dims:
            combine = "mean" if value is whole.loss else _own_combine(analysis, value)
            sums[i] = PartialSum(Value.like(value), combine, output=i)
        elif len(dims) == 1 and value.shape[dims[0]] % whole.batch.rows == 0:
            inner = (rows and rows.fact(value).inner) or value.shape[dims[0]] // whole.batch.rows
            sums[i] = PartialSum(Value.like(value), "rows", dims[0], inner, output=i)
    return sums


def _own_combine(analysis: BatchAnalysis, value: Value) -> Combine:
    """A plain sum, largest or smallest over rows stays one. Anything else is averaged."""
    rows, graph = analysis.rows, analysis.whole.graph
    if rows is None:
        return "mean" if jnp.issubdtype(value.dtype, jnp.inexact) else "sum"
    tail = extract(graph, unique([*graph.inputs, *rows.partial_sums]), [value])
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
