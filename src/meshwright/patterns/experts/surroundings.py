"""What the recognisers know of a graph, and how they write new operations into it."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.trace import Flat, splice

ROUTERS = ("top_k", "approx_top_k", "argmax", "argmin", "sort")
"""The operations by which a router picks."""


def ranked_size(router: Op) -> int:
    """Among how many it picks."""
    dims = router.params.get("axes") or [
        router.params.get("dimension", router.params.get("axis", -1))
    ]
    return int(router.inputs[0].shape[dims[0]])


class UnroutedError(Exception):
    """Why a mixture must run as written."""


@dataclasses.dataclass(frozen=True, eq=False)
class Surroundings:
    """The loss's graph or one of its bodies, indexed."""

    graph: Graph
    batch: Collection[Value]
    """The values that depend on the batch."""
    varied: Collection[Value]
    """Those that have a derivative by some variable."""
    misses: list[str]
    finished: set[Value] = dataclasses.field(default_factory=set)
    """The results of the mixtures that have been found."""

    @functools.cached_property
    def producers(self) -> dict[Value, Op]:
        return self.graph.producers()

    @functools.cached_property
    def readers(self) -> dict[Value, list[Op | None]]:
        """`None` stands for being returned."""
        found: dict[Value, list[Op | None]] = collections.defaultdict(list)
        for value in self.graph.outputs:
            found[value].append(None)
        for op in self.graph.ops:
            for value in op.inputs:
                found[value].append(op)
        return found

    @functools.cached_property
    def routers(self) -> dict[Value, tuple[Op, ...]]:
        """For each value, the choices that it follows from with no layer in between."""
        found: dict[Value, tuple[Op, ...]] = {}
        for op in self.graph.ops:
            own = tuple(dict.fromkeys(x for value in op.inputs for x in found.get(value, ())))
            if op.name in ROUTERS and op.inputs[0] in self.batch:
                own = (op,)
            if own and not self.is_layer(op):
                found |= dict.fromkeys(op.outputs, own)
        return found

    def counted_dim(self, value: Value) -> int | None:
        """The dim along which a value counts from 0, if that is all that it does."""
        if (op := self.producers.get(value)) is None:
            return None
        if op.name == "iota":
            return int(op.params["dimension"])
        if op.name == "broadcast_in_dim" and (dim := self.counted_dim(op.inputs[0])) is not None:
            along = int(op.params["broadcast_dimensions"][dim])
            return along if value.shape[along] == op.inputs[0].shape[dim] else None
        source = op.inputs[0] if op.name == "convert_element_type" else self.unwrapped(op)
        return self.counted_dim(source) if source else None

    def columns(self, indices: Value) -> tuple[Value, ...]:
        """For each column of a gather's indices, what was joined to make it, or else `indices`."""
        joined = self.producers.get(indices)
        if joined and joined.name == "concatenate" and len(joined.inputs) == indices.shape[-1] > 1:
            return joined.inputs
        return (indices,) * int(indices.shape[-1])

    def unwrapped(self, op: Op) -> Value | None:
        """The index, if `op` is how JAX wraps a negative one."""
        test = self.producers.get(op.inputs[0]) if op.name == "select_n" else None
        if test is None or test.name != "lt" or test.inputs[0] is not op.inputs[1]:
            return None
        return op.inputs[1] if test.inputs[1].constant and not np.any(test.inputs[1].data) else None

    def is_layer(self, op: Op) -> bool:
        """Whether it multiplies by a weight, or may do so in a loop."""
        if op.name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            return any(value not in self.batch for value in op.inputs)
        return bool(op.bodies) and op.name != "custom"


class Written:
    """New operations, which stand where `like` did."""

    def __init__(self, like: Op) -> None:
        self.like, self.ops = like, list[Op]()

    def add(self, op: Op) -> Sequence[Value]:
        like = self.like
        self.ops.append(op.replace(scopes=like.scopes, source=like.source, calls=like.calls))
        return op.outputs

    def call(self, fn: Flat, *inputs: Value) -> Sequence[Value]:
        graph = splice(fn, inputs, differentiable=True)
        for op in graph.ops:
            self.add(op)
        return graph.outputs

    def ending_in(self, made: Value, out: Value) -> list[Op]:
        """The operations, with `out` in place of their result."""
        if not self.ops or made not in self.ops[-1].outputs:
            (made,) = self.call(lambda x: [x.copy()], made)
        last = self.ops[-1]
        outputs = tuple(out if value is made else value for value in last.outputs)
        return [*self.ops[:-1], last.replace(outputs=outputs)]


def op_signature(op: Op) -> Hashable:
    """Equal for operations that compute the same function."""
    kinds = tuple((value.shape, value.dtype) for value in (*op.inputs, *op.outputs))
    return op.name, repr(op.params), kinds, tuple(map(signature, op.bodies))


def signature(graph: Graph) -> Hashable:
    """Equal for graphs that compute the same function."""
    made = (value for op in graph.ops for value in op.outputs)
    numbers = {value: i for i, value in enumerate((*graph.inputs, *made))}

    def name(value: Value) -> Hashable:
        return np.asarray(value.data).tobytes() if value.constant else numbers[value]

    ops = tuple((op_signature(op), *map(name, op.inputs)) for op in graph.ops)
    return ops, tuple(map(name, graph.outputs))
