"""Indices that constants alone give, and the gathers and scatters by them that only repeat rows."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from meshwright.ir.graph import Op, Value
from meshwright.ir.interpreter import apply
from meshwright.patterns.experts.surroundings import Surroundings


class Repeats(NamedTuple):
    """Indices that, read as a matrix of this shape, count the rows along `dim`."""

    shape: tuple[int, int]
    dim: int

    def gathered(self, table: jax.Array, rank: int) -> jax.Array:
        rows = table.reshape(self.shape[self.dim], *table.shape[rank:])
        dims = [self.dim, *range(2, rows.ndim + 1)]
        return lax.broadcast_in_dim(rows, (*self.shape, *rows.shape[1:]), dims)

    def summed(self, updates: jax.Array) -> jax.Array:
        return updates.reshape(*self.shape, *updates.shape[1:]).sum(1 - self.dim, updates.dtype)


class Static:
    """Evaluates what constants alone give, among a graph's operations and those that are `made`."""

    def __init__(self, around: Surroundings) -> None:
        self._around, self.made = around, dict[Value, Op]()
        self.array = functools.cache(self._array)

    def __contains__(self, value: Value) -> bool:
        op = self._producer(value)
        if op is None or value in self._around.batch or value in self._around.varied or op.bodies:
            return value.constant
        return all(each in self for each in op.inputs)

    def is_iota(self, value: Value) -> bool:
        return value in self and np.array_equal(self.array(value), np.arange(value.size))

    def repeats(self, indices: Value, sizes: Sequence[int]) -> Repeats | None:
        """How the indices into dims of these sizes repeat each row, if they do."""
        if not sizes or indices not in self:
            return None
        strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        places = self.array(indices).reshape(-1, len(sizes)) @ strides
        rows, every = math.prod(sizes), np.arange(len(places))
        times, rest = divmod(len(places), rows)
        if rest or not times:
            return None
        if np.array_equal(places, every // times):
            return Repeats((rows, times), 0)
        return Repeats((times, rows), 1) if np.array_equal(places, every % rows) else None

    def _producer(self, value: Value) -> Op | None:
        return self.made.get(value) or self._around.producers.get(value)

    def _array(self, value: Value) -> np.ndarray:
        if (op := self._producer(value)) is None:
            return np.asarray(value.data, value.dtype)
        with jax.ensure_compile_time_eval():
            return np.asarray(apply(op, [*map(self.array, op.inputs)])[op.outputs.index(value)])


def indexed_dims(op: Op) -> int:
    """How many leading dims a gather or a scatter indexes, if it takes the others whole. Else 0."""
    numbers, table = op.params["dimension_numbers"], op.inputs[0]
    if op.name == "gather":
        indexed, dropped, windows = (
            numbers.start_index_map,
            numbers.collapsed_slice_dims,
            op.outputs[0],
        )
        kept = numbers.offset_dims
    else:
        indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        windows, kept = op.inputs[2], numbers.update_window_dims
    rank, first = len(indexed), windows.ndim - len(kept)
    leading = tuple(indexed) == tuple(dropped) == tuple(range(rank))
    whole = (
        tuple(kept) == tuple(range(first, windows.ndim))
        and windows.shape[first:] == table.shape[rank:]
    )
    return rank if leading and whole else 0
