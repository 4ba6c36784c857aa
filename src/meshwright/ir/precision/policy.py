"""The mixed-precision policy: which values take the compute type, and which stay unrounded."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of

DType = np.dtype[Any]
Edges = dict[Value, list[tuple[Op | None, Value]]]

CAST = "convert_element_type"
HIGHEST = (lax.Precision.HIGHEST,) * 2


class Types:
    """The type that each value of a graph should have, in bodies too."""

    def __init__(self, graph: Graph, dtype: DType, weights: Iterable[Value]) -> None:
        self.narrow, self.wide = dtype, jnp.promote_types(dtype, np.float32)
        self._after: Edges = collections.defaultdict(list)
        self._before: Edges = collections.defaultdict(list)
        self._ops = ops = list(graph.walk())
        for op in ops:
            self._connect(op)

        self._learned = learned = _reach(weights, self._after)
        # Numbers, and what is computed from them alone, follow whatever they meet.
        arrays = [*graph.inputs, *(value for value in self._after if value.ndim)]
        given = _reach((value for value in arrays if value not in learned), self._after)
        self._weights = learned - given
        self.matmuls = {op for op in ops if self._is_narrowed(op)}
        lookups = [op for op in ops if op.name == "gather" and op.inputs[0] in self._weights]

        # A reduction gives a statistic, which is small and needs its digits.
        results = (op.outputs[0] for op in (*self.matmuls, *lookups))
        activations = _reach(results, self._after, self._carries)
        activations |= _reach(weights, self._after, self._carries) - given

        # Nor is what only a reduction or a softmax reads stored for a matmul.
        def feeds(op: Op) -> bool:
            return self._carries(op) and op.name != "exp"

        operands = [value for op in self.matmuls for value in op.inputs]
        self._stored = activations & _reach(operands, self._before, feeds, is_float)
        self._promoted = _reach(operands, self._before, feeds, lambda v: is_wider(v, dtype))

        casts = {op.outputs[0] for op in ops if op.name == CAST}
        sources = (v for v in given - learned if v in casts or is_wider(v, dtype))
        self.exact = _reach(
            sources,
            self._after,
            lambda op: record_of(op).retypable and op not in self.matmuls,
            lambda value: is_float(value) and value not in self._stored,
        )
        """The values that hold, or are computed from, data that has not been rounded."""

    def of(self, value: Value) -> Any:
        if value in self._stored:
            return self.narrow if value in self._promoted else value.dtype
        return self.wide if value in self.exact and value.dtype == self.narrow else value.dtype

    def widens_numbers(self) -> bool:
        """Whether an operation that becomes wider reads a number that may have lost digits."""
        return any(
            is_number(value) and value.dtype == self.narrow and value.data != 0
            for op in self._ops
            if not self.exact.isdisjoint(op.inputs) and self._stored.isdisjoint(op.outputs)
            for value in op.inputs
        )

    def _carries(self, op: Op) -> bool:
        reduces = record_of(op).kind is Kind.REDUCTION and op.name not in ("argmax", "argmin")
        return not reduces and not is_matmul(op)

    def _is_narrowed(self, op: Op) -> bool:
        """Whether an operation must run in the compute type, unlike a weighted sum of data."""
        if not is_matmul(op) or not is_float(op.outputs[0]):
            return False
        precise = op.params["precision"] == HIGHEST
        if precise and any(is_wider(value, self.narrow) for value in op.inputs):
            return False
        if op.name != "dot_general" or not self._weights.isdisjoint(op.inputs):
            return True
        (summed, _), (batch, _) = op.params["dimension_numbers"]
        outer = math.prod(op.inputs[0].shape[i] for i in summed) == 1
        vector = any(value.ndim == len(summed) + len(batch) for value in op.inputs)
        return not (outer or vector) or self._learned.issuperset(op.inputs)

    def _connect(self, op: Op) -> None:
        def link(source: Value, target: Value, shift: int = 0) -> bool:
            self._after[source].append((None if op.bodies else op, target))
            self._before[target].append((None if op.bodies else op, source))
            return False

        pairs: Iterable[tuple[Value, Value]] = itertools.product(op.inputs, op.outputs)
        if op.bodies:
            bodies.follow(op, lambda body: None, link, lambda start, end: link(end, start))
            pairs = ()
        if op.name == "custom":
            _, forward, backward = op.bodies
            sources = (*op.inputs, *forward.outputs)
            pairs = zip(sources, (*forward.inputs, *op.outputs, *backward.inputs), strict=False)
            # A cotangent is like its value, but asks nothing of it.
            cotangents = backward.inputs[len(forward.outputs) - len(op.outputs) :]
            for source, target in zip(filter(is_inexact, op.outputs), cotangents, strict=True):
                self._after[source].append((None, target))
        for source, target in pairs:
            link(source, target)


def _reach(
    start: Iterable[Value],
    edges: Edges,
    through: Callable[[Op], bool] = lambda op: True,
    only: Callable[[Value], bool] = lambda value: True,
) -> set[Value]:
    """The values that paths from `start` lead to, `through` some operations and `only` by some."""
    found = set(filter(only, start))
    pending = list(found)
    while pending:
        for op, value in edges.get(pending.pop(), ()):
            if value not in found and only(value) and (op is None or through(op)):
                found.add(value)
                pending.append(value)
    return found


def is_matmul(op: Op) -> bool:
    return record_of(op).kind is Kind.MATMUL


def is_float(array: Any) -> bool:
    return array.dtype is not None and bool(jnp.issubdtype(array.dtype, jnp.floating))


def is_number(value: Value) -> bool:
    return value.constant and not value.shape and is_float(value)


def is_wider(array: Any, dtype: DType) -> bool:
    return is_float(array) and array.dtype.itemsize > dtype.itemsize
