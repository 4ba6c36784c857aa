"""Running an opaque kernel on fewer rows, by taking it from a trace of the loss for that many.

Its parameters hold shapes, grids and programs that only the user's code can write again.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.table import record_of
from meshwright.ir.trace import CUSTOM_CALLS, custom_rule, splice, with_rule


@dataclasses.dataclass(frozen=True, eq=False)
class Retracing:
    whole: LossGraph
    retrace: Callable[[int], LossGraph]
    _found: dict[int, dict[int, Op]] = dataclasses.field(default_factory=dict)

    def resized(self, op: Op, rows: int) -> Op:
        """`op` for `rows` rows. Its values have that many, and its parameters are the batch's.

        A kernel that refuses so few, as for its block size, runs on more: the last one repeated.
        """
        count = self.whole.batch.rows
        powers = (2**i for i in range(count.bit_length()) if rows < 2**i < count)
        for size in (rows, *powers, count):
            twin = self._kernels(size).get(id(op.params))
            shapes = [_resized(value, rows, size).shape for value in (*op.inputs, *op.outputs)]
            if twin and shapes == [value.shape for value in (*twin.inputs, *twin.outputs)]:
                break
        assert twin is not None
        op = op.replace(params=twin.params, bodies=twin.bodies)
        return op if size == rows else _padded(op, rows, size)

    def _kernels(self, rows: int) -> dict[int, Op]:
        """The operations for so many rows, by the identity of the whole batch's parameters."""
        if rows not in self._found:
            own = list(_opaque(self.whole.graph))
            try:
                twins = (
                    own if rows == self.whole.batch.rows else [*_opaque(self.retrace(rows).graph)]
                )
            except Exception:  # The user never asked for this count.
                twins = []
            same = [op.name for op in own] == [op.name for op in twins]
            pairs = zip(own, twins, strict=True) if same else ()
            self._found[rows] = {id(op.params): twin for op, twin in pairs}
        return self._found[rows]


def with_derivatives(graph: Graph, trained: Iterable[Value]) -> Graph:
    """`graph`, with the rules that can be traced only for the inputs that do get a gradient.

    Left to JAX they would be traced under `shard_map`, where Equinox's loops reject their inputs.
    """
    if not any(op.name in CUSTOM_CALLS for op in graph.walk()):
        return graph
    varied = bodies.varied(graph, trained)

    def rewrite(op: Op) -> Op:
        wrt = [i for i, value in enumerate(op.inputs) if value in varied]
        if op.name in CUSTOM_CALLS and wrt:
            return with_rule(op, wrt, custom_rule(op, wrt))
        return op.replace(bodies=tuple(map(walk, op.bodies)))

    def walk(graph: Graph) -> Graph:
        return Graph(graph.inputs, tuple(map(rewrite, graph.ops)), graph.outputs)

    return walk(graph)


def _opaque(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        if record_of(op).reference:
            yield op
        else:
            yield from (inner for body in op.bodies for inner in _opaque(body))


def _padded(op: Op, rows: int, size: int) -> Op:
    """A call that runs `op`, which takes `size` rows, for `rows` of them."""
    given = tuple(value if value.constant else Value.like(value) for value in op.inputs)
    made = tuple(_resized(value, rows, size) for value in op.outputs)
    before = splice(lambda *x: [*map(functools.partial(_take, rows, size), op.inputs, x)], given)
    after = splice(lambda *x: [*map(functools.partial(_take, size, rows), op.outputs, x)], made)
    ops = (*before.ops, op.replace(inputs=before.outputs, outputs=made, scopes=()), *after.ops)
    body = Graph(tuple(v for v in given if not v.constant), ops, after.outputs)
    inputs = tuple(value for value in op.inputs if not value.constant)
    return op.replace(name="rowwise", inputs=inputs, params={}, primitive=None, bodies=(body,))


def _resized(value: Value, rows: int, size: int) -> Value:
    shape = (n * size // rows if dim == value.row_dim else n for dim, n in enumerate(value.shape))
    return Value(tuple(shape), value.dtype, weak=value.weak)


def _take(rows: int, size: int, like: Value, array: jax.Array) -> jax.Array:
    """The first `size` of an array's `rows` rows, with the last repeated if it has too few."""
    if (dim := like.row_dim) is None:
        return array
    before, length, after = array.shape[:dim], array.shape[dim], array.shape[dim + 1 :]
    inner = like.row_inner or length // rows
    by_row = array.reshape(*before, length // (rows * inner), rows, inner, *after)
    taken = by_row[(slice(None),) * (dim + 1) + (np.minimum(np.arange(size), rows - 1),)]
    return taken.reshape(*before, length * size // rows, *after)
