"""Activation functions with a derivative of their own, such as `relu`, on other shapes."""

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.table import dims_of, resized
from meshwright.patterns.factors import is_elementwise

_MOVES = ("broadcast_in_dim", "transpose")


def rule_of(op: Op) -> Dims | None:
    """An operation's dim labels. Under `vmap`, an activation function may transpose its result."""
    if op.name != "custom":
        return None if op.bodies else dims_of(op)
    # With no other source, whatever it broadcasts is one number.
    inner = [x for body in op.bodies for x in body.ops]
    arrays = any(value.shape for body in op.bodies for value in body.constants())
    if arrays or not all(is_elementwise(x) or x.name in _MOVES for x in inner):
        return None
    primal = op.bodies[0]
    labels = {value: tuple(range(value.ndim)) for value in primal.inputs if value.shape}
    if len({value.shape for value in labels}) != 1 or len(op.outputs) > 1:
        return None
    for each in (x for x in primal.ops if not labels.keys().isdisjoint(x.inputs)):
        own, *others = {labels[value] for value in each.inputs if value in labels}
        if others or each.name == "broadcast_in_dim":
            return None
        order = each.params.get("permutation", range(len(own)))
        labels[each.outputs[0]] = tuple(own[dim] for dim in order)
    made = labels.get(primal.outputs[0])
    return (made and Dims(tuple(labels.get(value, ()) for value in primal.inputs), (made,))) or None


def on_shape(op: Op, shape: tuple[int, ...]) -> Graph:
    """Such a function on arrays of another shape, with no transposes."""
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> Value:
        if value not in copies:
            copies[value] = Value(shape, value.dtype) if value.shape else value
        return copies[value]

    def inner(op: Op) -> Op:
        op = resized(op, [*map(copy, op.inputs)], [*map(copy, op.outputs)])
        key = {"broadcast_in_dim": "broadcast_dimensions", "transpose": "permutation"}.get(op.name)
        return op.replace(params={**op.params, key: (*range(op.inputs[0].ndim),)}) if key else op

    def body(graph: Graph) -> Graph:
        ops = tuple(map(inner, graph.ops))
        return Graph((*map(copy, graph.inputs),), ops, (*map(copy, graph.outputs),))

    inputs = tuple(Value(shape if x.shape else (), x.dtype) for x in op.inputs)
    outputs = tuple(map(copy, op.outputs))
    call = op.replace(inputs=inputs, outputs=outputs, bodies=(*map(body, op.bodies),), scopes=())
    return Graph(inputs, (call,), outputs)
