"""Per-replica row slices: padding masks, and random draws that equal those of one device."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.ir.draws import bits_at, hashes_its_index
from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.table import dims_of
from meshwright.ir.trace import bind
from meshwright.parallel.data.partial_sums import Group, lengthened


@dataclasses.dataclass(frozen=True)
class RowSlice:
    """Part number `index` of a padded micro-batch, each part having `size` rows."""

    group: Group
    size: int
    index: Any = 0

    def is_contiguous(self, value: Value) -> bool:
        """Whether a value has rows, each in one piece along its dim."""
        if value.row_dim is None:
            return False
        return value.row_inner in (None, value.shape[value.row_dim] // self.size)

    def draws(self, op: Op) -> bool:
        """Whether `op` makes rows of random numbers that depend on the rows beside these."""
        everything = self.size == self.group.rows == self.group.padded
        if everything or op.name not in ("random_bits", "random_split"):
            return False
        dim = op.outputs[0].row_dim
        return dim is not None and dim >= op.inputs[0].ndim

    def draw(self, op: Op, key: Any) -> Any:
        """These rows of what one device would draw for the micro-batch."""
        out = op.outputs[0]
        assert out.row_dim is not None
        if hashes_its_index(op) and key.ndim == 0:
            return self.bits(out, key, [jnp.arange(size) for size in out.shape], out.shape)
        dim, length = out.row_dim, out.shape[out.row_dim]
        inner = length // self.size
        whole = (*out.shape[:dim], inner * self.group.rows, *out.shape[dim + 1 :])
        (drawn,) = bind(op.primitive, {**op.params, "shape": whole[key.ndim :]}, [key])
        padded = lengthened(drawn, dim, inner * self.group.padded)
        return lax.dynamic_slice_in_dim(padded, jnp.uint32(self.index * length), length, dim)

    def bits(self, out: Value, key: Any, places: Sequence[Any], shape: Sequence[int]) -> Any:
        """The random bits at these places along each dim of a replica's array of this shape."""
        places, whole = [x.astype(np.uint32) for x in places], list(shape)
        if (dim := out.row_dim) is not None:
            places[dim] += jnp.uint32(self.index * shape[dim])
            whole[dim] = shape[dim] // self.size * self.group.rows
        spread = (lax.broadcast_in_dim(x, out.shape, [i]) for i, x in enumerate(places))
        strides = (math.prod(whole[i + 1 :]) for i in range(out.ndim))
        return bits_at(key, zip(spread, strides, strict=True), out.dtype)

    def without_padding(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments of `op`, masked if it reduces over rows and some of them are padding.

        The padding repeats a real row, so what it computes is finite, and its cotangent is zero.
        """
        if self.group.padded == self.group.rows or not op.outputs:
            return args
        rowed = [i for i, value in enumerate(op.inputs) if value.row_dim is not None]
        rule = dims_of(op)
        if not rowed or rule is None or rule.reduce is None or op.outputs[0].row_dim is not None:
            return args
        if op.name.startswith("scatter"):
            rowed.reverse()  # The updates are masked, by the order of rows that either shows.
        masked = self._masked([op.inputs[i] for i in rowed], args[rowed[0]], rule.reduce)
        return [masked if i == rowed[0] else arg for i, arg in enumerate(args)]

    def real_gradient(self, value: Value, gradient: Any) -> Any:
        """A custom rule's gradient, without the padding's, which it may have made of nothing."""
        if self.group.padded == self.group.rows or value.row_dim is None:
            return gradient
        return self._masked([value], gradient, "sum")

    def _masked(self, values: Sequence[Value], array: Any, reduce: str) -> Any:
        """The array of the first value, with padding that `reduce` passes over."""
        value = values[0]
        assert value.row_dim is not None
        inners = [each.row_inner for each in values if each.row_inner]
        inner = inners[0] if inners else value.shape[value.row_dim] // self.size
        row = lax.broadcasted_iota(np.int32, value.shape, value.row_dim) // inner % self.size
        real = self.index * self.size + row < self.group.rows
        return jnp.where(real, array, neutral(reduce, value.dtype))


def neutral(reduce: str, dtype: Any) -> np.ndarray:
    if reduce == "sum" or dtype == np.bool_:
        return np.asarray(reduce == "min", dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(-np.inf if reduce == "max" else np.inf, dtype)
    limits = np.iinfo(dtype)
    return np.asarray(limits.min if reduce == "max" else limits.max, dtype)
