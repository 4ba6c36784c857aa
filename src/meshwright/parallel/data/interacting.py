"""Data parallelism by hand for rows that interact, with a collective wherever they do.

XLA would do that by itself, but the sequence and the experts are split under `shard_map`.
"""

import dataclasses
from collections.abc import Sequence

from meshwright.ir.graph import Graph, Value
from meshwright.ir.loss import LossGraph
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.data.split import PartialSum
from meshwright.parallel.spmd.blocks import Blocks
from meshwright.parallel.spmd.partition import Partitioner
from meshwright.parallel.spmd.propagation import Propagation
from meshwright.sharding.axes import ROWS


def for_one_replica(
    loss: LossGraph, body: Graph, sums: Sequence[PartialSum], group: Group, replicas: int
) -> Graph:
    """A micro-batch's body as a replica runs it: from its own rows to its own shares."""
    rows = Blocks.even(0, group.rows, replicas)
    backbone = loss.backbone(body)
    leaves = zip(backbone.leaves, loss.batch.leaves, strict=True)
    given = {value: rows.along(x.row_axis) for value, x in leaves if x.row_axis is not None}
    made = (value for op in body.walk() for value in op.outputs)
    found = Propagation(body, set(made) - backbone.activations, given, {})

    def on_replica(value: Value, blocks: Blocks | None) -> Value:
        """With the marks by which lowering draws for a replica's rows, and masks their padding."""
        if blocks is None:
            return Value.like(value)
        own = Value(blocks.shape(value), value.dtype, weak=value.weak)
        inner = blocks.size // rows.size
        if blocks == rows.along(blocks.dim).scaled(inner):
            return dataclasses.replace(own, row_dim=blocks.dim, row_inner=inner)
        return own

    def is_drawn(value: Value) -> bool:
        blocks = found.blocks[value]
        return blocks.runs(value) == 1 and on_replica(value, blocks).row_dim is not None

    for op in [op for op in found.work if op.name == "random_bits"]:
        if not is_drawn(op.outputs[0]):
            del found.work[op], found.blocks[op.outputs[0]]
    returned = [rows.along(x.dim).scaled(x.inner) if x.combine == "rows" else None for x in sums]
    last = [None if x.combine in ("rows", "max", "min") else "first_only" for x in sums]
    state = [None] * (len(body.outputs) - len(sums))
    partitioner = Partitioner(ROWS, on_replica, lambda op, blocks: op)
    return partitioner.graph(found, body, [*returned, *state], last)
