"""Gradient accumulation's arithmetic: dealing rows to micro-batches, combining partial sums."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.frontends.base import wide
from meshwright.parallel.data.split import PartialSum

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Group:
    """`count` micro-batches of `rows` rows each, starting at number `first`."""

    first: int
    count: int
    rows: int
    padded: int
    """The rows with the padding that lets the replicas share them equally."""


def groups(rows: int, microbatches: int, multiple: int = 1) -> list[Group]:
    """The micro-batches that are not empty: the longer ones, then those a row shorter."""
    each, longer = divmod(rows, microbatches)
    both = [(0, longer, each + 1), (longer, microbatches - longer, each)]
    return [Group(first, count, n, n + -n % multiple) for first, count, n in both if count and n]


def deal(array: Array, dim: int, parts: Sequence[Group]) -> list[Array]:
    """For each group, its micro-batches stacked on a new first dim. Number i has rows i, i+m...

    >>> deal(np.arange(5), 0, groups(5, 2, multiple=2))
    [array([[0, 2, 4, 4]]), array([[1, 3]])]
    """
    count, longest = sum(group.count for group in parts), parts[0].rows
    array = lengthened(array, dim, count * longest)
    shape = (*array.shape[:dim], longest, count, *array.shape[dim + 1 :])
    dealt = array.reshape(shape).transpose(dim + 1, *range(dim + 1), *range(dim + 2, len(shape)))
    stacks = ((dealt[group.first : group.first + group.count], group) for group in parts)
    return [lengthened(_part(x, dim + 1, slice(g.rows)), dim + 1, g.padded) for x, g in stacks]


def accumulated(so_far: jax.Array, gradient: jax.Array, overwritten: bool) -> jax.Array:
    """The gradient with one more micro-batch's.

    float8's next scales follow from the largest values seen, so the batch's are the largest.
    """
    return (jnp.maximum if overwritten else jnp.add)(so_far, gradient.astype(so_far.dtype))


def as_share(partial: PartialSum, value: jax.Array, rows: int) -> jax.Array:
    """A share of `rows` rows, with a new first dim: its rows, or else a single entry."""
    if partial.combine != "rows":
        return jnp.asarray(value)[None]
    dim, outer = partial.dim, value.shape[partial.dim] // (rows * partial.inner)
    shape = (*value.shape[:dim], outer, rows, partial.inner, *value.shape[dim + 1 :])
    return jnp.moveaxis(value.reshape(shape), dim + 1, 0)


def from_share(partial: PartialSum, share: jax.Array) -> jax.Array:
    """The inverse of `as_share`."""
    if partial.combine != "rows":
        return share[0]
    shape = partial.value.shape
    own = jnp.moveaxis(share, 0, partial.dim + 1)
    return own.reshape(*shape[: partial.dim], -1, *shape[partial.dim + 1 :])


def combine(partial: PartialSum, stacks: Sequence[jax.Array], parts: Sequence[Group]) -> jax.Array:
    """The whole batch's value, from each group's shares stacked as `[micro-batch, share, ...]`."""
    if partial.combine == "rows":
        longest = parts[0].rows
        pairs = zip(stacks, parts, strict=True)
        joined = jnp.concatenate([lengthened(x[:, : group.rows], 1, longest) for x, group in pairs])
        ordered = joined.swapaxes(0, 1).reshape(longest * len(joined), *joined.shape[2:])
        rows = ordered[: sum(group.count * group.rows for group in parts)]
        return jnp.moveaxis(rows, 0, partial.dim + 1).reshape(partial.value.shape)
    shares = jnp.concatenate(stacks)
    if partial.combine == "only":
        return shares[0, 0]
    if partial.combine in ("max", "min"):
        return (jnp.max if partial.combine == "max" else jnp.min)(shares, (0, 1))
    value = shares.sum((0, 1), dtype=wide(shares.dtype))
    rounded = partial.combine == "mean" and not jnp.issubdtype(partial.value.dtype, jnp.inexact)
    return (jnp.round(value) if rounded else value).astype(partial.value.dtype)


def _part(array: Array, dim: int, part: slice) -> Array:
    return array[(slice(None),) * dim + (part,)]


def lengthened(array: Array, dim: int, length: int) -> Array:
    """`array` with its last entry along a dim repeated as padding."""
    spare, xp = length - array.shape[dim], np if isinstance(array, np.ndarray) else jnp
    if not spare:
        return array
    last = _part(array, dim, slice(-1, None))
    shape = (*array.shape[:dim], spare, *array.shape[dim + 1 :])
    return xp.concatenate([array, xp.broadcast_to(last, shape)], dim)  # type: ignore[no-any-return]
