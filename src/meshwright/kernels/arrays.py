"""Arrays whose dims are a formula's factors, and the way to and from the graph's own shapes."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.patterns.factors import Factor, Factors, Layout, flat, roots

Sizes = Mapping[Factor, int]


def zeros_after(anchor: Any, like: Any, dtype: Callable[[Any], Any] = np.dtype) -> Any:
    """A tree of zeros that XLA makes only once it has `anchor`, and not for all layers at once."""
    zero, _ = lax.optimization_barrier((jnp.zeros((), np.int8), anchor))
    return jax.tree.map(lambda x: jnp.broadcast_to(zero.astype(dtype(x.dtype)), x.shape), like)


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


def named(array: Any, layout: Layout, blocks: Sizes | None = None, mode: str = "edge") -> Named:
    """An array of the graph. A slice of a factor is padded to the whole, as by `jnp.pad`.

    Of the factors in `blocks`, the array has a device's block, which is of the whole already.
    """
    own, blocks = flat(layout), blocks or {}
    array = jnp.asarray(array).reshape([blocks.get(x.root, x.size) for x in own])
    for dim, factor in enumerate(own):
        if factor.root not in blocks:
            array = window(array, dim, -factor.start, factor.root.size, mode)
    return Named(array, roots(layout))


def unnamed(array: jax.Array, layout: Layout, shape: Sequence[int], blocks: Sizes) -> jax.Array:
    """The way back, from an array whose dims are `roots(layout)`."""
    for dim, factor in enumerate(flat(layout)):
        if factor.root not in blocks:
            array = window(array, dim, factor.start, factor.size)
    return array.reshape(shape)


class Split(NamedTuple):
    """The factors that some devices split, each in so many parts. None means copies."""

    devices: int
    parts: Mapping[Factor, int]

    def reaches(self, dims: Factors) -> bool:
        return not self.parts.keys().isdisjoint(dims)

    def origins(self, factors: Factors, sizes: Sizes) -> np.ndarray:
        """For each device, where its part of these sizes starts. See `Tile.origin`."""
        found = np.zeros((self.devices, len(factors) + 1), np.int32)
        for device, place in enumerate(itertools.product(*map(range, self.parts.values()))):
            for factor, index in zip(self.parts, place, strict=True):
                found[device, factors.index(factor)] = index * sizes[factor]
        return found


def dealt(operand: Named, splits: Sequence[Split], padding: str) -> jax.Array:
    """Each device's part, along new leading dims."""
    (array, dims), lead = operand, 0
    for split in splits:
        for factor, count in split.parts.items():
            if factor in dims:
                at, size = lead + dims.index(factor), math.ceil(operand.size(factor) / count)
                array = window(array, at, 0, size * count, padding)
                array = array.reshape(*array.shape[:at], count, size, *array.shape[at + 1 :])
                array = jnp.moveaxis(array, at, lead)
            else:
                array = jnp.expand_dims(array, lead)
            lead += 1
    counts, own = [n for split in splits for n in split.parts.values()], array.shape[lead:]
    merged = [math.prod(split.parts.values()) for split in splits]
    array = jnp.broadcast_to(array, (*counts, *own)).reshape((*merged, *own))
    return jnp.broadcast_to(array, (*(split.devices for split in splits), *own))


def joined(array: jax.Array, dims: Factors, splits: Sequence[Split], sizes: Sizes) -> jax.Array:
    """The way back from `dealt`, to these sizes."""
    parts = {factor: n for split in splits for factor, n in split.parts.items()}
    array = array.reshape(*parts.values(), *array.shape[len(splits) :])
    for lead, factor in reversed(list(enumerate(parts))):
        at = lead + dims.index(factor)
        array = jnp.moveaxis(array, lead, at)
        array = array.reshape(*array.shape[:at], -1, *array.shape[at + 2 :])
        array = window(array, at, 0, sizes[factor])
    return array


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
