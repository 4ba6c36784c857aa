"""Exact metrics over a data set: several batches' results pooled as if they were one batch.

Each batch gives its sums over rows. Those are added, and so are the constants that count its rows
or tokens. The last few operations of the loss then run once, on the pooled values.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from meshwright.ir.extract import extract, without_unread
from meshwright.ir.graph import Graph, Value, rename, substitute, unique
from meshwright.ir.loss import LossGraph
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.ir.rows.facts import Rows
from meshwright.parallel.data.split import COMBINE


@dataclasses.dataclass(frozen=True)
class Pooling:
    analysis: BatchAnalysis
    """A loss whose `aux` is the values to pool."""
    kinds: tuple[str | int, ...]
    """How to pool each: "sum", "max", "min", "same", or the dim on which to join its rows."""
    sizes: tuple[tuple[Value, int], ...]
    """The constants that grow as a power of the row count, with that power: 1 or -1."""
    tail: Graph
    """From the pooled values, then the pooled sizes, to `(loss, *aux)`."""

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for batches that can be pooled together."""
        return self.kinds, tuple(p for _, p in self.sizes), tuple(op.name for op in self.tail.ops)


def pooling(analysis: BatchAnalysis) -> Pooling | None:
    """How to pool this loss, or `None` if a row's share depends on the other rows."""
    whole, rows = analysis.whole, analysis.rows
    if rows is None or analysis.other is None:
        return None
    results = [whole.loss, *whole.aux]
    early = [value for op in whole.graph.ops if rows.touches(op) for value in op.outputs]
    tail = without_unread(extract(whole.graph, [*whole.graph.inputs, *early], results))
    sized = [value for value in tail.constants() if rows.sized(value)]
    # What is the same for every batch, such as a weight penalty, is computed with the batch.
    pooled = tail.reached([*early, *sized])
    read = [value for op in tail.ops if not pooled.isdisjoint(op.outputs) for value in op.inputs]
    fixed = [value for value in (*read, *results) if value not in pooled and not value.constant]
    wanted = unique([*(value for value in tail.inputs if value in pooled), *fixed])

    kinds = tuple(kind for value in wanted if (kind := _kind(rows, value)) is not None)
    sizes = tuple((value, _power(rows, value, analysis.other.batch.rows)) for value in sized)
    if len(kinds) < len(wanted) or not all(power for _, power in sizes):
        return None
    tail = extract(tail, wanted, results)
    free = {value: Value.like(value) for value in sized}
    ops, outputs = substitute(tail.ops, free), rename(tail.outputs, free)
    tail = Graph((*wanted, *free.values()), tuple(ops), outputs)
    if any(map(rows.sized, tail.constants())):  # One is inside a loop or a branch.
        return None
    other = _returning(analysis.other, [rows.twins[value] for value in wanted])

    def retrace(count: int) -> LossGraph:
        if count != other.batch.rows:
            raise ValueError(f"No trace for {count} rows.")
        return other

    return Pooling(BatchAnalysis(_returning(whole, wanted), retrace, analysis), kinds, sizes, tail)


def _kind(rows: Rows, value: Value) -> str | int | None:
    fact = rows.fact(value)
    if fact.mixed or (fact.counted and value not in rows.plain) or fact.position is not None:
        return None
    if fact.dim is not None:
        return fact.dim if (fact.inner or 1) * rows.count == value.shape[fact.dim] else None
    return COMBINE[rows.partial_sums[value]] if value in rows.partial_sums else "same"


def _power(rows: Rows, value: Value, other: int) -> int:
    if value.shape != rows.twins[value].shape:
        return 0
    here, there = (np.asarray(v.data, np.float64) for v in (value, rows.twins[value]))
    ratio = other / rows.count
    return next((p for p in (1, -1) if np.allclose(here * ratio**p, there, 1e-6, 0)), 0)


def _returning(loss: LossGraph, values: Sequence[Value]) -> LossGraph:
    graph = extract(loss.graph, loss.graph.inputs, [loss.loss, *values, *loss.state], effects=True)
    return dataclasses.replace(loss, graph=graph, aux_tree=list)
