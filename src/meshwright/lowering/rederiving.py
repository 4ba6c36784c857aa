"""Deriving values from residuals just in time, in a backward pass whose residuals we chose.

Such a value waits for no gradient. XLA would compute those of every layer first, or share the
forward pass's, and so hold all that our choice has saved. An optimization barrier ties each to the
cotangent of the kernel that reads it.
"""

from collections.abc import Collection

from jax import lax

from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph, Op, Value, rename, unique
from meshwright.ir.ops.table import record_of
from meshwright.ir.trace import splice


def just_in_time(
    graph: Graph, residuals: Collection[Value], cotangents: Collection[Value]
) -> Graph:
    """`graph`, in which each kernel derives its own operands once its cotangents are there."""
    flowing = graph.reached(cotangents)
    early = graph.reached(residuals) - flowing
    makers = {v: op for op in graph.ops if _is_cheap(op) for v in op.outputs if v in early}
    order = {op: index for index, op in enumerate(graph.ops)}
    ops: list[Op] = []
    for op in graph.ops:
        # A kernel's inputs are in memory, so a barrier there splits no fusion.
        is_kernel = not (_is_cheap(op) or op.bodies)
        waits = [value for value in op.inputs if value in flowing and is_kernel]
        support = sorted(_support(op, makers), key=order.__getitem__) if waits else []
        if all(record_of(each).alias for each in support):
            ops.append(op)
            continue
        read = (value for each in support for value in each.inputs)
        held = unique([*waits, *(v for v in read if v in early and v not in makers)])
        barrier = splice(lambda *x: lax.optimization_barrier(x), held)
        names = dict(zip(held, barrier.outputs, strict=True))
        ops += barrier.ops
        for each in support:
            copies = tuple(map(Value.like, each.outputs))
            ops.append(each.replace(inputs=rename(each.inputs, names), outputs=copies))
            names.update(zip(each.outputs, copies, strict=True))
        ops.append(op.replace(inputs=rename(op.inputs, names)))
    whole = Graph(graph.inputs, tuple(ops), graph.outputs)
    return extract(whole, graph.inputs, graph.outputs, effects=True)


def _is_cheap(op: Op) -> bool:
    record = record_of(op)
    return bool(record.fuses or record.alias) and not op.bodies


def _support(op: Op, makers: dict[Value, Op]) -> set[Op]:
    found: set[Op] = set()
    pending = list(op.inputs)
    while pending:
        if (maker := makers.get(pending.pop())) is not None and maker not in found:
            found.add(maker)
            pending += maker.inputs
    return found
