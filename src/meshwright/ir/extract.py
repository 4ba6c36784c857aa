"""Subgraph extraction and dead-code elimination, inside scans too."""

import collections
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from meshwright.ir.bodies import carries
from meshwright.ir.graph import Graph, Op, Value


def extract(
    graph: Graph,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    *,
    effects: bool | Collection[Op] = False,
) -> Graph:
    """The graph that computes `outputs` from `inputs`, which may be any values of `graph`.

    With `effects`, prints and other operations with side effects stay, with all that they read:
    all of them, or those listed.
    """
    given = set(inputs)
    needed = set(outputs) - given
    kept: list[Op] = []
    for op in reversed(graph.ops):
        forced = op.effect and (effects if isinstance(effects, bool) else op in effects)
        if needed.isdisjoint(op.outputs) and not forced:
            continue
        if op.name in _NARROW and not op.effect:
            op = _NARROW[op.name](op, needed)
        if not given.isdisjoint(op.outputs):
            op = op.replace(outputs=tuple(Value.like(v) if v in given else v for v in op.outputs))
        needed.update(value for value in op.inputs if value not in given)
        kept.append(op)
    return Graph(tuple(inputs), tuple(reversed(kept)), tuple(outputs))


def prune(graph: Graph, *, effects: bool = False) -> Graph:
    """`graph` without its dead operations."""
    return extract(graph, graph.inputs, graph.outputs, effects=effects)


def without_unread(graph: Graph) -> Graph:
    """`graph` without the inputs that it never reads."""
    read = graph.read()
    return Graph(tuple(v for v in graph.inputs if v in read), graph.ops, graph.outputs)


def narrowed_inputs(graph: Graph) -> dict[Value, Value]:
    """Each input that only a cast to a smaller floating-point type reads, with the result."""
    reads = collections.Counter([*(v for op in graph.ops for v in op.inputs), *graph.outputs])
    inputs = {value for value in graph.inputs if reads[value] == 1}
    casts = [(*op.inputs, *op.outputs) for op in graph.ops if op.name == "convert_element_type"]
    return {
        wide: narrow
        for wide, narrow in casts
        if wide in inputs and narrow.nbytes < wide.nbytes
        if all(jnp.issubdtype(value.dtype, jnp.floating) for value in (wide, narrow))
    }


def narrow_scan(op: Op, needed: Collection[Value]) -> Op:
    """A scan that computes only the outputs in `needed`, and what it must carry for them."""
    (body,), consts, carry = op.bodies, op.params["consts"], op.params["carry"]
    live = {i for i, value in enumerate(op.outputs) if value in needed}
    while True:
        outputs = sorted(live)
        inner = extract(body, body.inputs, [body.outputs[i] for i in outputs])
        read = inner.read()
        live |= {i for i, (start, _) in enumerate(carries(op, body)) if start in read}
        if len(live) == len(outputs):
            break
    carried = {consts + i for i in outputs if i < carry}
    inputs = [i for i, value in enumerate(body.inputs) if value in read or i in carried]
    return op.replace(
        inputs=tuple(op.inputs[i] for i in inputs),
        outputs=tuple(op.outputs[i] for i in outputs),
        params={**op.params, "consts": sum(i < consts for i in inputs), "carry": len(carried)},
        bodies=(Graph(tuple(body.inputs[i] for i in inputs), inner.ops, inner.outputs),),
    )


def _narrow_call(op: Op, needed: Collection[Value]) -> Op:
    outputs = [i for i, value in enumerate(op.outputs) if value in needed]
    bodies = [extract(body, body.inputs, [body.outputs[i] for i in outputs]) for body in op.bodies]
    read = set().union(*(body.read() for body in bodies))
    skip = len(op.inputs) - len(bodies[0].inputs)  # The index of a `cond`.
    inputs = [i for i in range(len(op.inputs) - skip) if any(b.inputs[i] in read for b in bodies)]
    return op.replace(
        inputs=(*op.inputs[:skip], *(op.inputs[skip + i] for i in inputs)),
        outputs=tuple(op.outputs[i] for i in outputs),
        bodies=tuple(Graph(tuple(b.inputs[i] for i in inputs), b.ops, b.outputs) for b in bodies),
    )


_NARROW = {"scan": narrow_scan, "cond": _narrow_call, "recompute": _narrow_call}
