"""Inlining the bodies of nested operations, for a pass that must see inside them."""

from collections.abc import Sequence

from jax import lax

from meshwright.ir.graph import Graph, Op, Value, rename
from meshwright.ir.trace import splice


def inlined(graph: Graph, name: str) -> Graph:
    """`graph` without its "recompute" or "cond" operations. All branches run, and one is picked."""
    ops: list[Op] = []

    def write(graph: Graph, args: Sequence[Value]) -> tuple[Value, ...]:
        names = dict(zip(graph.inputs, args, strict=True))
        for op in graph.ops:
            inputs = rename(op.inputs, names)
            if op.name != name or op.effect:
                ops.append(op.replace(inputs=inputs))
            elif name == "recompute":
                names.update(zip(op.outputs, write(op.bodies[0], inputs), strict=True))
            else:
                branches = [write(body, inputs[1:]) for body in op.bodies]
                for value, *choices in zip(op.outputs, *branches, strict=True):
                    picked = splice(lambda *x: [lax.select_n(*x)], [inputs[0], *choices])
                    ops.extend(picked.ops)
                    names[value] = picked.outputs[0]
        return rename(graph.outputs, names)

    outputs = write(graph, graph.inputs)
    return Graph(graph.inputs, tuple(ops), outputs)
