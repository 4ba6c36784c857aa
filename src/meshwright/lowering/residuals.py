"""Min-cut rematerialisation: which residuals a forward program saves for the backward one.

JAX's derivative rules save every intermediate of an activation function or a normalisation. Within
one program XLA fuses those away, but a program's outputs all reach memory. The fewest bytes to keep
are a minimum cut between what is costly to compute and what the later program reads.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir.graph import Graph, Op, Scope, Value
from meshwright.ir.layers import scoped_body
from meshwright.ir.ops.table import record_of

_SOURCE, _SINK = 0, 1
_ENDLESS = 2**30  # SciPy counts flow in 32 bits.


def fewest_bytes(
    ops: Sequence[Op], offered: Sequence[Value], needed: Collection[Value]
) -> list[Value]:
    """Of `offered`, the smallest set from which cheap operations derive those that are `needed`.

    Values that are not offered count as free. Of equal sets, it is the one that derives least.
    """
    if not (wanted := [value for value in offered if value in needed]):
        return []
    # A value is an edge from its node to the next, and to cut that edge is to keep the value.
    node = {value: 2 + 2 * i for i, value in enumerate(offered)}
    unit = 1 + 2 * sum(value.nbytes for value in wanted) // _ENDLESS
    edges = {(n, n + 1): min(1 + value.nbytes // unit, _ENDLESS) for value, n in node.items()}
    derived = {value: op for op in ops if _is_cheap(op) for value in op.outputs}
    for value, n in node.items():
        inputs = derived[value].inputs if value in derived else None
        starts = [_SOURCE] if inputs is None else [node[v] + 1 for v in inputs if v in node]
        edges.update({(start, n): _ENDLESS for start in starts})
    edges.update({(node[value] + 1, _SINK): _ENDLESS for value in wanted})

    late = _beyond_the_cut(edges, 2 + 2 * len(offered))
    return [value for value, n in node.items() if n not in late and n + 1 in late]


def _beyond_the_cut(edges: Mapping[tuple[int, int], int], size: int) -> set[int]:
    """The nodes on the sink's side of the minimum cut that lies nearest to the sink."""
    from scipy.sparse import csgraph, csr_array  # Slow to load, and only pipelines need it.

    ends = np.array(list(edges), np.int32).T
    room = csr_array((list(edges.values()), ends), (size, size), np.int32)
    left = (room - csgraph.maximum_flow(room, _SOURCE, _SINK).flow) > 0
    return set(csgraph.breadth_first_order(left.T, _SINK, return_predecessors=False).tolist())


def _is_cheap(op: Op) -> bool:
    how = record_of(op).rederive
    return how == "exact" or (how == "close" and all(map(is_inexact, op.outputs)))


def with_lean_loops(graph: Graph) -> Graph:
    """`graph`, with scans whose backward pass derives whatever is cheap from the rest.

    A loop stacks all that its steps save, and XLA cannot fuse that away either.
    """
    scope = Scope(_is_costly, prevent_cse=False)
    ops = tuple(scoped_body(op, scope) if _can_be_lean(op) else op for op in graph.ops)
    return Graph(graph.inputs, ops, graph.outputs)


def _can_be_lean(op: Op) -> bool:
    if op.name != "scan" or op.scopes or op.effect or op.params.get("written_out"):
        return False
    # `jax.checkpoint` would run a `while` again, whatever its policy.
    return not any(inner.name.endswith("while") for inner in op.bodies[0].walk())


def _is_costly(primitive: Any, *inputs: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`, which is shown no outputs."""
    truncates = not jnp.issubdtype(params.get("new_dtype", float), jnp.inexact)
    return truncates or not record_of(primitive).rederive
