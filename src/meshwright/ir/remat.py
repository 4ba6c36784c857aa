"""Activation checkpointing: which layers the backward pass recomputes, and what they keep."""

import functools
import itertools
from collections.abc import Collection

import jax
from jax.extend.core import Primitive

from meshwright.ir.bodies import stacked
from meshwright.ir.graph import Graph, Op, Scope
from meshwright.ir.layers import Backbone, scoped
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.ir.slicing import split_scan

SUMMED = "meshwright summed"
"""Names a matmul whose terms the devices have added up, so that they need not do so again."""
ATTENDED = "meshwright attended"
"""Names what an attention kernel gives, so that it need not run again."""


def is_attended(primitive: Primitive, *inputs: object, **params: object) -> bool:
    """A policy for `jax.checkpoint`. JAX gives no name to what cuDNN's forward pass saves."""
    return params.get("name") == ATTENDED or primitive.name == "dot_product_attention_fwd_wrapper"


# What each setting of `remat` keeps of a layer, besides its inputs.
POLICIES = {
    "full": None,
    "selective": functools.reduce(
        jax.checkpoint_policies.save_from_both_policies,
        (
            jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
            jax.checkpoint_policies.save_only_these_names(SUMMED),
            is_attended,
        ),
    ),
}


def rematerialize(
    backbone: Backbone, remat: str, layers: int | None = None, cuts: Collection[int] = ()
) -> Graph:
    """The graph with each layer in a scope of its own, so that its forward pass is recomputed.

    With `layers`, only so many are, from the start and from each of the indices in `cuts`.
    """
    if remat == "none":
        return backbone.graph
    starts = {0, *cuts, *(each.index for each in backbone.boundaries if not each.inside)}
    found: dict[Op, tuple[Scope, float]] = {}
    left = 0.0
    for start, stop in itertools.pairwise([*sorted(starts), None]):
        ops = backbone.ops[start:stop]
        left = (layers or float("inf")) if start == 0 or start in cuts else left
        found |= dict.fromkeys(ops, (Scope(POLICIES[remat]), left))
        left -= max((_layers_in(backbone, op) for op in ops), default=0)

    def rewritten(op: Op, floating: list[Op]) -> list[Op]:
        scope, left = found[op]
        # A fused loss's tiles are its recomputation.
        if op.scopes or left <= 0 or op.name == "cross_entropy":
            return scoped([*floating, op], op.scopes)
        if op.name != "scan":
            return scoped([*floating, op], (scope,))
        before, first, after = (
            split_scan(op, int(left)) if left < _layers_in(backbone, op) else ([], op, [])
        )
        # The steps of a scan are its layers. A loop already stops XLA from merging them.
        each = Scope(POLICIES[remat], prevent_cse=False)
        return [*floating, *before, scoped_body(first, each), *after]

    return backbone.arranged(backbone.ops, rewritten)


def _layers_in(backbone: Backbone, op: Op) -> int:
    """A layer counts if it has a matmul, unlike an embedding or a norm."""
    if not backbone.weights.isdisjoint(stacked(op)):
        return int(op.params["length"])
    return any(record_of(inner).kind is Kind.MATMUL for inner in Graph((), (op,), ()).walk())


def scoped_body(op: Op, scope: Scope) -> Op:
    """A loop with its body in `scope`, but for what has scopes of its own."""
    (body,) = op.bodies
    ops = tuple(new for inner in body.ops for new in scoped([inner], inner.scopes or (scope,)))
    return op.replace(bodies=(Graph(body.inputs, ops, body.outputs),))
