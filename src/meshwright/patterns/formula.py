"""`Formula`: a matmul and all that follows it up to reductions over one index, the *inner* one.

That index is the keys of attention or the vocabulary of a loss. Along every other index of the
matmul's result, the *outer* ones, positions are independent, so a formula can run in tiles. Its
nodes are the user's own operations, as in FlexAttention's `score_mod` (Dong et al. 2024).
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.ir.graph import Op, Value
from meshwright.ir.interpreter import apply
from meshwright.patterns.factors import Factor, Factors, Layout, roots

ATTENTION, CROSS_ENTROPY = "attention", "cross_entropy"


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One array of a formula.

    | kind | what it is | `layout` is that of |
    | --- | --- | --- |
    | operand | a value from outside | the value |
    | number | a constant scalar | |
    | iota | the positions along a dim | that dim |
    | draw | random bits, from a key | the dims that each key draws |
    | map | an elementwise operation | |
    | reduce | a reduction | the inner dim |
    | pick | one entry along the inner dim, by index | the inner dim |
    | lookup | a table's entries, by index | the entries |
    | dot | a matmul | the dims that it sums |
    """

    kind: Literal["operand", "number", "iota", "draw", "map", "reduce", "pick", "lookup", "dot"]
    value: Value
    """What it stands for in the graph, up to a relabelling."""
    args: tuple["Node", ...] = ()
    layout: Layout = ()
    op: Op | None = None

    @property
    def name(self) -> str:
        """That of its operation."""
        return self.op.name if self.op else ""

    @functools.cached_property
    def number(self) -> float | None:
        """Its value, if that is one constant."""
        if self.kind == "number":
            return float(np.asarray(self.value.data).item())
        numbers = [arg.number for arg in self.args]
        if self.op is None or self.kind != "map" or None in numbers:
            return None
        args = [np.asarray(x, v.dtype) for x, v in zip(numbers, self.op.inputs, strict=True)]
        with jax.ensure_compile_time_eval():
            return float(apply(self.op, args)[0]) if is_real(self.value.dtype) else None

    @functools.cached_property
    def varies(self) -> frozenset[Factor]:
        """The factors along which it may differ. Ask only once the formula is complete."""
        given = frozenset[Factor]().union(*(arg.varies for arg in self.args))
        own = frozenset(roots(self.layout))
        return given | own if self.kind in ("operand", "iota", "draw") else given - own


def is_real(dtype: Any) -> bool:
    return dtype == np.bool_ or any(jnp.issubdtype(dtype, x) for x in (np.floating, np.integer))


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they read, in an order in which they can run."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for arg in node.args:
                visit(arg)
            found[node] = None

    for node in nodes:
        visit(node)
    return list(found)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    scores: Node
    """The first matmul. Its arguments are the queries or tokens, and then the keys or weights."""
    layout: Layout
    """That of the scores."""
    inner: Factor
    results: Sequence[Node]
    layouts: Sequence[Layout]
    """Those of the results."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.results)

    @functools.cached_property
    def operands(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "operand"]

    @functools.cached_property
    def outer(self) -> Factors:
        return tuple(factor for factor in roots(self.layout) if factor is not self.inner)

    @functools.cached_property
    def factors(self) -> Factors:
        """The outer ones, the inner one, and then those of the matmuls' other sides."""
        layouts = (*(node.layout for node in self.nodes), *self.layouts)
        others = (factor for layout in layouts for factor in roots(layout))
        return tuple(dict.fromkeys((*self.outer, self.inner, *others)))

    @functools.cached_property
    def query(self) -> Factor | None:
        """The longest outer factor along which the keys are the same: the sequence, as a rule."""
        own = [factor for factor in self.outer if factor not in self.scores.args[1].varies]
        return max(reversed(own), key=lambda factor: factor.size, default=None)

    @functools.cached_property
    def mixtures(self) -> list[Node]:
        """The matmuls of weights over the inner factor by values, which attention ends in."""
        dots = (
            node for node in self.nodes if node.kind == "dot" and self.inner in roots(node.layout)
        )
        return [node for node in dots if not node.varies.issubset(self.outer)]

    @property
    def kind(self) -> str:
        return ATTENTION if self.mixtures else CROSS_ENTROPY

    @functools.cached_property
    def from_scores(self) -> set[Node]:
        found = {self.scores}
        for node in self.nodes:
            if not found.isdisjoint(node.args):
                found.add(node)
        return found
