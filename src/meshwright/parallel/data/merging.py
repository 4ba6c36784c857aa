"""Bucketed collectives: many arrays reduced or all-gathered as one message, for CPU processes.

XLA merges small collectives on accelerators, but between CPU processes each array is a message of
its own, and each message costs milliseconds. These functions run under `shard_map`.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

Names = tuple[str, ...]


def reduce(arrays: Sequence[jax.Array], dims: Sequence[int | None], axes: Names) -> list[jax.Array]:
    """Sum each array over some axes. Given a dim, a device keeps only its part along it."""
    count = lax.axis_size(axes)
    results: dict[int, jax.Array] = {}
    for members in _by_type(arrays):
        blocks = [_blocks(arrays[i], dims[i], count) for i in members]
        # Gloo's all-to-all is faster than its own reductions.
        summed = lax.all_to_all(jnp.concatenate(blocks, 1), axes, 0, 0).sum(0)
        results.update(zip(members, _pieces(summed, [b.shape[1] for b in blocks]), strict=True))
    whole = [i for i, dim in enumerate(dims) if dim is None]
    results.update(
        zip(whole, gather([results[i] for i in whole], [0] * len(whole), axes), strict=True)
    )
    return [
        results[i][: array.size].reshape(array.shape)
        if dim is None
        else results[i].reshape(*array.shape[:dim], -1, *array.shape[dim + 1 :])
        for i, (array, dim) in enumerate(zip(arrays, dims, strict=True))
    ]


def gather(arrays: Sequence[jax.Array], dims: Sequence[int], axes: Names) -> list[jax.Array]:
    """Join the replicas' parts of each array along its dim."""
    results = {}
    for members in _by_type(arrays):
        joined = lax.all_gather(jnp.concatenate([arrays[i].ravel() for i in members]), axes)
        for i, piece in zip(
            members, _pieces(joined, [arrays[i].size for i in members]), strict=True
        ):
            shape, dim = arrays[i].shape, dims[i]
            stacked = jnp.moveaxis(piece.reshape(len(joined), *shape), 0, dim)
            results[i] = stacked.reshape(*shape[:dim], len(joined) * shape[dim], *shape[dim + 1 :])
    return [results[i] for i in range(len(arrays))]


def _by_type(arrays: Sequence[jax.Array]) -> list[list[int]]:
    types = dict.fromkeys(array.dtype for array in arrays)
    return [[i for i, array in enumerate(arrays) if array.dtype == dtype] for dtype in types]


def _blocks(array: jax.Array, dim: int | None, count: int) -> jax.Array:
    """The array as one row for each replica."""
    if dim is None:
        return jnp.pad(array.ravel(), (0, -array.size % count)).reshape(
            count, -(-array.size // count)
        )
    shape = (*array.shape[:dim], count, array.shape[dim] // count, *array.shape[dim + 1 :])
    return jnp.moveaxis(array.reshape(shape), dim, 0).reshape(count, array.size // count)


def _pieces(joined: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    return list(jnp.split(joined, list(itertools.accumulate(sizes))[:-1], axis=-1))
