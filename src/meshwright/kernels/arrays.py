"""Arrays whose dims are a formula's factors, and the way to and from the graph's own shapes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.patterns.factors import Factor, Factors, Layout, flat, roots

Sizes = Mapping[Factor, int]


class Named(NamedTuple):
    array: jax.Array
    dims: Factors

    def size(self, factor: Factor) -> int:
        return self.array.shape[self.dims.index(factor)]

    def aligned(self, dims: Sequence[Factor]) -> jax.Array:
        """With these dims, which include its own. Those that it lacks have size 1."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        new = [i for i, dim in enumerate(dims) if dim not in self.dims]
        return lax.expand_dims(lax.transpose(self.array, order), new)

    def spread(self, dims: Sequence[Factor], sizes: Sizes) -> jax.Array:
        """Likewise, but repeated along those that it lacks."""
        return jnp.broadcast_to(self.aligned(dims), [sizes[dim] for dim in dims])

    def grouped(self, groups: Iterable[Sequence[Factor]], sizes: Sizes) -> jax.Array:
        """With one dim for each group of factors."""
        groups = list(groups)
        spread = self.spread([dim for group in groups for dim in group], sizes)
        return spread.reshape([math.prod(sizes[dim] for dim in group) for group in groups])


def named(array: Any, layout: Layout, mode: str = "edge") -> Named:
    """An array of the graph. A slice of a factor is padded to the whole, as by `jnp.pad`."""
    own = flat(layout)
    array = jnp.asarray(array).reshape([factor.size for factor in own])
    for dim, factor in enumerate(own):
        array = window(array, dim, -factor.start, factor.root.size, mode)
    return Named(array, roots(layout))


def unnamed(array: jax.Array, layout: Layout, shape: Sequence[int]) -> jax.Array:
    """The way back, from an array whose dims are `roots(layout)`."""
    for dim, factor in enumerate(flat(layout)):
        array = window(array, dim, factor.start, factor.size)
    return array.reshape(shape)


def window(array: jax.Array, dim: int, start: int, size: int, mode: str = "edge") -> jax.Array:
    """`size` positions from `start`, which may reach past either end."""
    length = array.shape[dim]
    before, after = max(-start, 0), max(start + size - length, 0)
    if size - before - after != length:
        array = lax.slice_in_dim(array, start + before, start + size - after, axis=dim)
    if before or after:
        widths = [(before, after) if i == dim else (0, 0) for i in range(array.ndim)]
        array = jnp.pad(array, widths, mode)
    return array
