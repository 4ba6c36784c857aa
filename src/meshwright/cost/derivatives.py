"""The VJP of one operation, as JAX traces it.

JAX differentiates a program operation by operation. Doing the same here gives the same backward
pass, tells which forward operation each part belongs to, and traces equal layers only once.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from meshwright.cost.rules import Counter
from meshwright.frontends.base import is_inexact
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Op, Value, rename, substitute
from meshwright.ir.ops.flops import Work
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.ir.trace import bind, differentiate

Needs = dict[Value, bool]
"""Values that a backward pass reads. True where a matmul reads one, which needs it in memory."""


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """`forward` gives the outputs, then the residuals, and `backward` is what reads them."""

    forward: Graph
    backward: Graph
    residuals: Needs
    reached: tuple[int, ...]
    """The inputs that get a gradient."""
    reads: tuple[int, ...]
    """The inputs and outputs, numbered in that order, from which the residuals follow."""

    def work(self, op: Op, count: Counter) -> Work:
        """What differentiating adds to the operation's own work."""
        return count.graph(self.forward) + count.graph(self.backward) + count.op(op) * -1

    def needs(self, op: Op) -> Needs:
        """What the backward pass reads, if it derives the residuals as it goes."""
        values = (*op.inputs, *op.outputs)
        return {values[i]: False for i in self.reads}

    def written_out(self, op: Op) -> tuple[list[Op], Needs]:
        """The forward graph in place of `op`, and the residuals among its values."""
        inputs = dict(zip(self.forward.inputs, op.inputs, strict=True))
        ops = [
            inner.replace(scopes=(*op.scopes, *inner.scopes))
            for inner in substitute(self.forward.ops, inputs)
        ]
        for inner, outer in zip(rename(self.forward.outputs, inputs), op.outputs, strict=False):
            ops.append(Op("copy", (inner,), (outer,), {}, scopes=op.scopes))
        return ops, {inputs.get(value, value): whole for value, whole in self.residuals.items()}


def is_compound(op: Op) -> bool:
    """Whether an operation runs a function, and so may keep values that only it can see."""
    return bool(op.bodies) or any(True for _ in core.jaxprs_in_params(op.params))


def derivative(op: Op, wrt: tuple[int, ...]) -> Derivative | None:
    """The derivative for the inputs at `wrt`, or `None` if JAX cannot trace one."""
    if op.bodies:
        _, forward, backward = op.bodies
        gradients = zip(op.params["wrt"], backward.outputs, strict=True)
        return _narrowed(
            forward, backward, len(op.outputs), {i: g for i, g in gradients if i in wrt}
        )
    inputs = tuple((value.shape, value.dtype, value.weak) for value in op.inputs)
    key = (op.primitive, tuple(op.params.items()), inputs, len(op.outputs), wrt)
    # The values inside a compound operation are counted one by one, so they cannot be shared.
    return _traced(*key) if is_compound(op) else _remembered(*key)


def _traced(
    primitive: Any, params: Any, inputs: Sequence[Any], results: int, wrt: tuple[int, ...]
) -> Derivative | None:
    abstract = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in inputs]
    try:
        forward, backward = differentiate(
            lambda *x: bind(primitive, dict(params), x), abstract, wrt
        )
    except Exception:  # A primitive may refuse in any way. Callers say that it was left out.
        return None
    return _narrowed(forward, backward, results, dict(zip(wrt, backward.outputs, strict=True)))


_remembered = functools.lru_cache(maxsize=4096)(_traced)


def _narrowed(
    forward: Graph, backward: Graph, results: int, gradients: dict[int, Value]
) -> Derivative:
    """Leave out the gradients that are zero, and all that no other gradient needs."""
    outputs, saved = forward.outputs[:results], forward.outputs[results:]
    varied = backward.reached(backward.inputs[len(saved) :])
    gradients = {
        i: value for i, value in gradients.items() if value in varied and is_inexact(value)
    }
    backward = extract(backward, backward.inputs, list(gradients.values()))
    read, operands = backward.read(), _operands(backward)
    residuals: Needs = {}
    for value, argument in zip(saved, backward.inputs, strict=False):
        if argument in read:
            residuals[value] = residuals.get(value, False) or argument in operands
    forward = extract(forward, forward.inputs, [*outputs, *residuals])
    visible = (*forward.inputs, *outputs)
    sources = extract(forward, visible, list(residuals)).read()
    reads = tuple(i for i, value in enumerate(visible) if value in sources)
    return Derivative(forward, backward, residuals, tuple(gradients), reads)


def _operands(graph: Graph) -> set[Value]:
    """The values that a matmul reads, as they are or through a view."""
    found: set[Value] = set()
    for op in reversed(graph.ops):
        kind = record_of(op).kind
        if kind is Kind.MATMUL or (kind is Kind.VIEW and not found.isdisjoint(op.outputs)):
            found.update(op.inputs)
    return found
