"""Hoisting a scan's running sums out of it, as in a cross-entropy that is computed in chunks.

The steps of such a loop are then plainly independent, and its sums are ordinary reductions.
"""

from typing import Any

import numpy as np
from jax import lax

from meshwright.ir.graph import Graph, Op, Value, rename, substitute
from meshwright.ir.trace import splice


def without_running_sums(graph: Graph) -> Graph:
    """`graph`, where each scan that only adds to scalars stacks its terms for a sum to follow."""
    ops = (new for op in graph.ops for new in (_stacked(op) if _only_adds(op) else [op]))
    return Graph(graph.inputs, tuple(ops), graph.outputs)


def _only_adds(op: Op) -> bool:
    if op.name != "scan" or not op.params["carry"]:
        return False
    (body,), consts = op.bodies, op.params["consts"]
    return all(_is_sum(body, body.inputs[consts + i], i) for i in range(op.params["carry"]))


def _is_sum(body: Graph, value: Value, output: int) -> bool:
    """Whether a carried scalar reaches its own output by additions, and reaches nothing else."""
    while value.ndim == 0:
        uses = [(op, i) for op in body.ops for i, read in enumerate(op.inputs) if read is value]
        if value in body.outputs:
            return not uses and body.outputs.count(value) == 1 and body.outputs[output] is value
        if len(uses) != 1:
            break
        ((op, side),) = uses
        adds = op.name == "add" or (op.name in ("sub", "convert_element_type") and side == 0)
        if not adds or op.outputs[0].dtype != value.dtype:
            break
        value = op.outputs[0]
    return False


def _stacked(op: Op) -> list[Op]:
    (body,), consts, count = op.bodies, op.params["consts"], op.params["carry"]
    carried = slice(consts, consts + count)
    zeros = {v: Value((), v.dtype, np.zeros((), v.dtype)) for v in body.inputs[carried]}
    inputs = tuple(value for value in body.inputs if value not in zeros)
    terms = [Value((op.params["length"],), value.dtype) for value in zeros]
    ops = [
        op.replace(
            inputs=(*op.inputs[:consts], *op.inputs[carried.stop :]),
            outputs=(*terms, *op.outputs[count:]),
            params={**op.params, "carry": 0},
            bodies=(Graph(inputs, (*substitute(body.ops, zeros),), rename(body.outputs, zeros)),),
        )
    ]
    for start, stack, total in zip(op.inputs[carried], terms, op.outputs, strict=False):
        *first, last = splice(_add_up, [start, stack]).ops
        added = (*first, last.replace(outputs=(total,)))
        ops += (new.replace(scopes=op.scopes, source=op.source, calls=op.calls) for new in added)
    return ops


def _add_up(start: Any, terms: Any) -> list[Any]:
    return [lax.add(start, terms.sum(dtype=terms.dtype))]
