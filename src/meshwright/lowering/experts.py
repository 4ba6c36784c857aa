"""Running a mixture on one device: an expert's two passes, and the loops that route to them."""

from collections.abc import Sequence

import jax
from jax import lax

from meshwright.ir.experts import BY_ROW, as_rows
from meshwright.ir.graph import Graph, Op
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.trace import differentiate
from meshwright.lowering.vjp import Passes
from meshwright.parallel.expert.dispatch import Dispatch
from meshwright.parallel.expert.exchange import Routed
from meshwright.parallel.expert.grouped import Arrays, Expert, Gradients, Grouped
from meshwright.parallel.spmd.collectives import Place


def run_experts(op: Op, args: Sequence[jax.Array], run: Interpreter, place: Place) -> jax.Array:
    """`run` lowers the operations of the body. A stack that came whole is cut to the device's."""
    dispatch: Dispatch = op.params["dispatch"]
    (active, *operands), roles, count = as_rows(op, args), op.params["roles"], dispatch.experts
    operands = [
        lax.dynamic_slice_in_dim(x, place.index * count, count)
        if role == "stack" and len(x) > count
        else x
        for role, x in zip(roles, operands, strict=True)
    ]
    grouped = Grouped(dispatch, _expert(op, run), roles, op.params["wrt"])
    return Routed(grouped, place.axes)(active, operands).reshape(op.outputs[0].shape)


def _expert(op: Op, run: Interpreter) -> Expert:
    """Neither the weights nor the block's own rows are among the residuals: both are at hand."""
    (body,), roles, wrt = op.bodies, op.params["roles"], op.params["wrt"]
    order = sorted(range(len(roles)), key=lambda i: roles[i] in BY_ROW)
    fixed = sum(role not in BY_ROW for role in roles)
    ordered = Graph(tuple(body.inputs[i] for i in order), body.ops, body.outputs)
    graphs = differentiate(run.function(ordered), ordered.inputs, [order.index(i) for i in wrt])
    passes, plain = Passes(*graphs, 1, fixed, 0), Interpreter()
    result, *residuals = passes.forward.outputs
    given = dict(zip(passes.forward.inputs, order, strict=True))
    made = [value for value in residuals if value not in given]

    def forward(operands: Arrays) -> tuple[jax.Array, Arrays]:
        first, *rest = plain(passes.forward, [operands[i] for i in order])
        return first, [x for x, value in zip(rest, residuals, strict=True) if value in made]

    def backward(operands: Arrays, stored: Arrays, cotangent: jax.Array) -> Gradients:
        known = {value: operands[i] for value, i in given.items()}
        known |= zip(made, stored, strict=True)
        weights = [operands[i] for i in order[:fixed]]
        gradients = plain(passes.backward, [*weights, *(known[x] for x in residuals), cotangent])
        return dict(zip(wrt, gradients, strict=True))

    return Expert(forward, backward, result.abstract, [value.abstract for value in made])
