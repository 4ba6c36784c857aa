"""The residuals of a scan, which stacks all that its steps save where XLA cannot fuse it away."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive

from meshwright.ir.experts import EXPERTS
from meshwright.ir.graph import Graph, Op, Scope
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.ir.remat import is_attended, scoped_body
from meshwright.parallel.data.gathers import GATHER


def with_lean_loops(graph: Graph) -> Graph:
    """`graph`, with scans whose backward pass derives whatever is cheap from the rest."""
    scope = Scope(_is_costly, prevent_cse=False)
    ops = tuple(scoped_body(op, scope) if _can_be_lean(op) else op for op in graph.ops)
    return Graph(graph.inputs, ops, graph.outputs)


def _can_be_lean(op: Op) -> bool:
    if op.name != "scan" or op.scopes or op.effect or op.params.get("written_out"):
        return False
    # `jax.checkpoint` would run a `while` again, whatever its policy.
    return not any(inner.name.endswith(("while", EXPERTS)) for inner in op.bodies[0].walk())


def _is_costly(primitive: Primitive, *inputs: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`, which is shown no outputs.

    It saves neither a gathered weight nor any rearrangement of one.
    """
    if is_attended(primitive, **params):
        return True
    record = record_of(primitive)
    moves = primitive is GATHER or record.alias or (record.fuses and record.kind is Kind.OTHER)
    truncates = not jnp.issubdtype(params.get("new_dtype", float), jnp.inexact)
    return truncates or not (record.rederive or moves)
