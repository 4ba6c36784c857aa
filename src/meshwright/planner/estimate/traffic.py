"""The collectives of context and expert parallelism, for a micro-batch."""

import math
from collections.abc import Callable, Iterator

from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.experts import BY_ROW, EXPERTS
from meshwright.ir.graph import Graph, Op, Value
from meshwright.parallel.context.sequence import SequenceSplit
from meshwright.parallel.expert.dispatch import sent_share
from meshwright.parallel.tensor.propagation import Collective, Kind
from meshwright.patterns.factors import roots
from meshwright.patterns.formula import ATTENTION, Formula

Transfer = tuple[Collective, float]
"""A collective, and how many times its value's bytes the group's devices have between them."""


def _both_ways(kind: Kind, value: Value, op: Op, times: float = 1) -> Iterator[Transfer]:
    yield Collective(kind, value, op), times
    if is_inexact(value):
        back: Kind = "reduce_scatter" if kind == "all_gather" else kind
        yield Collective(back, value, op, backward=True), times


def context_transfers(
    sequence: SequenceSplit, tensor: int, row_dim: Callable[[Value], int | None]
) -> Iterator[Transfer]:
    """Around each attention, and wherever else the whole sequence is needed."""
    for op, value in sequence.gathers:
        yield from _both_ways("all_gather", value, op)
    for op, work in sequence.found.work.items():
        if op.name != ATTENTION:
            continue
        formula: Formula = op.params["formula"]
        dim = row_dim(formula.scores.value)
        others = (formula.query, *(() if dim is None else roots((formula.layout[dim],))[:1]))
        heads = [factor for factor in formula.outer if factor not in others]
        by_heads = math.prod(x.size for x in heads) % (tensor * sequence.degree) == 0
        layouts = (*(node.layout for node in formula.operands), *formula.layouts)
        arrays = zip((*op.inputs, *op.outputs), layouts, (*work.inputs, *work.outputs), strict=True)
        for value, layout, blocks in arrays:
            own = math.prod(x.size for x in heads if x in roots(layout))
            if blocks and by_heads:
                copies = sequence.degree / math.gcd(max(own // tensor, 1), sequence.degree)
                yield from _both_ways("all_to_all", value, op, copies)
            elif blocks:
                kind: Kind = "all_to_all" if formula.query in roots(layout) else "all_gather"
                yield from _both_ways(kind, value, op)


def expert_transfers(graph: Graph, devices: int) -> Iterator[Transfer]:
    """One round, in which each of the devices has as many tokens as the graph."""
    for op in (op for op in bodies.forward_ops(graph) if op.name == EXPERTS):
        share = sent_share(op, devices) * devices
        pairs = zip((*op.inputs, *op.outputs), ("pair", *op.params["roles"], "token"), strict=True)
        for value, role in ((value, role) for value, role in pairs if role in BY_ROW):
            # A device gets the part of a pair that is for its own experts.
            yield from _both_ways(
                "all_to_all", value, op, share * (devices if role == "token" else 1)
            )
