"""Prefetching FSDP's all-gathers: each layer's start while the layer before it computes.

A gather reads only weights, so XLA could start all of them at once, lift them out of the loop over
micro-batches, or let the backward pass share the forward pass's. An optimization barrier ties each
to an activation, which forbids all three. The same barrier ends earlier reduce-scatters, so that
whole gradients do not pile up. Inside a scan, XLA's collective pipelining does the prefetching.
"""

import dataclasses
from collections.abc import Collection

from jax import lax

from meshwright.ir.graph import Graph, Op, Value, rename, unique
from meshwright.ir.layers import Backbone
from meshwright.ir.trace import splice
from meshwright.parallel.data.gathers import GATHER, SCATTER


@dataclasses.dataclass
class _Layer:
    gathers: list[Op]
    first: Op
    """The first operation that needs one of them."""
    anchor: Op | None = None
    """The first that needs a matrix. Its inputs are in memory, so a barrier splits no fusion."""

    def takes(self, op: Op) -> bool:
        """A scan that was written out repeats its body's gathers."""
        new, others = op.params["gather"], [each.params["gather"] for each in self.gathers]
        return new.layer == others[0].layer and new not in others


def prefetched(graph: Graph, sources: Collection[Value]) -> Graph:
    """A forward or backward pass with its gathers placed. The pass's work flows from `sources`."""
    if all(op.primitive is not GATHER for op in graph.ops):
        return graph
    backbone = Backbone(graph, dict.fromkeys(sources, ""), sources)
    starts, flowing = _starts(backbone), graph.reached(sources)
    ops: list[Op] = []
    done: set[Op] = set()
    names: dict[Value, Value] = {}
    running: list[Value] = []
    earlier: list[Value] = []

    def write(*new: Op) -> None:
        ops.extend(op.replace(inputs=rename(op.inputs, names)) for op in new)
        running.extend(op.outputs[0] for op in new if op.primitive is SCATTER)
        done.update(new)

    for op in backbone.ops:
        if gathers := [each for each in starts.get(op, ()) if each not in done]:
            shards = [each.inputs[0] for each in gathers]
            write(*backbone.support(shards, done))
            waits = unique([*(value for value in op.inputs if value in flowing), *earlier])
            held = unique([*waits, *shards])
            barrier = splice(lambda *x: lax.optimization_barrier(x), rename(held, names))
            tied = dict(zip(held, barrier.outputs, strict=True))
            ops += [*barrier.ops, *(g.replace(inputs=rename(g.inputs, tied)) for g in gathers)]
            done.update(gathers)
            names |= {value: tied[value] for value in waits}
            earlier, running[:] = list(running), []
        write(*backbone.support(op.inputs, done), op)
    write(*(op for op in graph.ops if op not in done))
    return Graph(graph.inputs, tuple(ops), rename(graph.outputs, names))


def _starts(backbone: Backbone) -> dict[Op, list[Op]]:
    """The gathers that start beside each operation."""
    starts: dict[Op, list[Op]] = {}
    done: set[Op] = set()
    layer: _Layer | None = None
    start: Op | None = None
    for op in backbone.ops:
        for gather in (x for x in backbone.support(op.inputs, done) if x.primitive is GATHER):
            if layer is None or not layer.takes(gather):
                start = (layer.anchor or layer.first) if layer else op
                layer = _Layer([], op)
            layer.gathers.append(gather)
            starts.setdefault(start or op, []).append(gather)
            if layer.anchor is None and gather.outputs[0].ndim > 1:
                layer.anchor = op
        if any(inner.primitive is GATHER for body in op.bodies for inner in body.walk()):
            layer = None  # Nothing is held for as long as a stack of layers runs.
    return starts
