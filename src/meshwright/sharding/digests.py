"""Checksums of arrays, from a sample of each, so that a model of any size costs a few reads.

A digest is a sum over elements. So it is the same for any layout in memory, and the digests of an
array's shards add up to that of the whole.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshwright.sharding.placement import Array, is_key, to_host

SAMPLE = 4096
"""About how many elements of a larger array are read."""

_MODULUS = 2**64


def digest(array: Array) -> int:
    """The digest of a whole array. If it spans processes, all of them must call this."""
    if isinstance(array, jax.Array):
        array = jax.random.key_data(array) if is_key(array) else array
        if not array.is_fully_addressable and array.ndim:
            grid = np.ix_(*_positions(array.shape))
            return _sum(to_host(array[grid]), grid, array.shape)
    array = np.asarray(array)
    return block_digest(array, [0] * array.ndim, array.shape)


def block_digest(
    block: np.ndarray, starts: Sequence[int], shape: Sequence[int], rounded: DTypeLike | None = None
) -> int:
    """The share of a block that begins at `starts`, with its values first `rounded` to a type."""
    inside = [
        each[(each >= start) & (each < start + size)]
        for each, start, size in zip(_positions(tuple(shape)), starts, block.shape, strict=True)
    ]
    values = np.asarray(
        block[np.ix_(*(x - start for x, start in zip(inside, starts, strict=True)))]
    )
    if rounded is not None and not np.iscomplexobj(values):
        with np.errstate(over="ignore"):
            values = values.astype(rounded)
    return _sum(values, np.ix_(*inside), shape)


def added(digests: Iterable[int]) -> int:
    return sum(digests) % _MODULUS


def summary(value: object) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=1024)
def _positions(shape: tuple[int, ...]) -> list[np.ndarray]:
    """Along each dim, three runs of neighbours, which lie on few pages of a file in any order."""
    found, room = {}, float(SAMPLE)
    for done, dim in enumerate(np.argsort(shape, kind="stable")):
        size, share = shape[dim], room ** (1 / (len(shape) - done))
        whole = size <= share or np.prod(shape) <= SAMPLE
        run = np.arange(size if whole else min(max(int(share / 3), 1), size))
        found[dim] = np.unique([run, run + (size - len(run)) // 2, run + size - len(run)])
        room /= max(len(found[dim]), 1)
    return [found[dim] for dim in range(len(shape))]


def _sum(values: np.ndarray, grid: Sequence[np.ndarray], shape: Sequence[int]) -> int:
    if jnp.issubdtype(values.dtype, jnp.inexact):  # One value, stored in any type, counts the same.
        bits = values.astype(np.complex64).ravel().view(np.uint64)
    else:
        bits = values.astype(np.int64).ravel().view(np.uint64)
    places = np.ravel(np.ravel_multi_index(tuple(grid), tuple(shape)) if bits.size and shape else 0)
    return int(_mixed(_mixed(places.astype(np.uint64) + np.uint64(1)) ^ bits).sum())


def _mixed(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood 2014). Checkpoints hold its results."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))
