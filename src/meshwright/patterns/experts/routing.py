"""Rewriting a loss's mixtures as the operation `experts`, before anything else reads the loss."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from meshwright.ir import bodies
from meshwright.ir.experts import EXPERTS
from meshwright.ir.extract import prune
from meshwright.ir.graph import Graph, Op
from meshwright.ir.loss import LossGraph
from meshwright.patterns.experts.dense import dense
from meshwright.patterns.experts.dispatched import dispatched
from meshwright.patterns.experts.loops import stacked_loops, written_out_scans
from meshwright.patterns.experts.picked import Picks
from meshwright.patterns.experts.ragged import sortings
from meshwright.patterns.experts.surroundings import ROUTERS, Surroundings, UnroutedError
from meshwright.patterns.experts.taken import taken

Rewrite = Callable[[Surroundings], Iterable[tuple[Op, Sequence[Op]]]]
"""Gives operations of a graph, each with those that take its place."""


_SUMS = {"dot_general": (dispatched, dense), "reduce_sum": (dense,), "gather": (taken,)}
"""The operations that may combine the experts' results, each with its recognisers."""


def with_experts(loss: LossGraph) -> LossGraph:
    """Sorted tokens first become picked weights, and a loop over experts a dense mixture."""
    if not any(map(_may_route, loss.graph.walk())):
        return loss
    graph, misses = loss.graph, list[str]()
    for rewrite in (_unsorted, written_out_scans, stacked_loops, _picked, _summed):
        graph = _rewritten(loss, graph, rewrite, misses)
    routes = any(op.name == EXPERTS for op in graph.walk())
    unrouted = tuple(dict.fromkeys(misses))
    return dataclasses.replace(loss, graph=graph if routes else loss.graph, unrouted=unrouted)


def with_rows_kept_apart(loss: LossGraph) -> LossGraph:
    """The loss as written, but known to treat each token by itself where it sorts them all."""

    def wrapped(around: Surroundings) -> Iterator[tuple[Op, Sequence[Op]]]:
        for each in (each for each in sortings(around) if each.by_token):
            yield from ((op, [each.as_written(op)]) for op in each.replaced)

    return dataclasses.replace(loss, graph=_rewritten(loss, loss.graph, wrapped, []))


def _may_route(op: Op) -> bool:
    return op.name in ROUTERS or (op.name == "gather" and op.inputs[0].ndim > 2)


def _unsorted(around: Surroundings) -> Iterator[tuple[Op, Sequence[Op]]]:
    for each in (each for each in sortings(around) if each.replaced):
        yield from each.replaced.items()
        yield from ((op, [op, *added]) for op, added in each.added.items() if added)


def _picked(around: Surroundings) -> Iterator[tuple[Op, Sequence[Op]]]:
    return Picks(around).mixtures()


def _summed(around: Surroundings) -> Iterator[tuple[Op, Sequence[Op]]]:
    for op in around.graph.ops:
        if op.name in _SUMS and around.routers.keys() & op.inputs:
            try:
                if found := next(filter(None, (find(around, op) for find in _SUMS[op.name])), None):
                    around.finished.update(op.outputs)
                    yield op, found
            except UnroutedError as reason:
                around.misses.append(f"{reason} ({op.name} at {op.line})")


def _rewritten(loss: LossGraph, graph: Graph, rewrite: Rewrite, misses: list[str]) -> Graph:
    batch = bodies.reached(graph, loss.leaves)
    varied = bodies.varied(graph, (loss.variables[path] for path in loss.parameters))

    def walk(graph: Graph) -> Graph:
        found: dict[Op, Sequence[Op]] = dict(rewrite(Surroundings(graph, batch, varied, misses)))
        for op in (op for op in graph.ops if op.name in ("scan", "cond") and op not in found):
            if (inner := tuple(map(walk, op.bodies))) != op.bodies:
                found[op] = [op.replace(bodies=inner)]
        if not found:
            return graph
        ops = tuple(new for op in graph.ops for new in found.get(op, [op]))
        return prune(Graph(graph.inputs, ops, graph.outputs), effects=True)

    return walk(graph)
