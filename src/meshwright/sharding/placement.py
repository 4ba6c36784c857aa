"""Host-to-device and device-to-host transfers of sharded arrays, across processes too."""

import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from meshwright.sharding.lazy import LazyRows

Array = jax.Array | np.ndarray
"""An array on devices or on the host."""


class Shaped(Protocol):
    """An array, or a description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def is_key(array: Shaped) -> bool:
    """Whether an array, or its description, holds typed random keys."""
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def bits(array: jax.Array) -> jax.Array:
    """An array of plain numbers. Typed keys can be neither read on the host nor sent."""
    return jax.random.key_data(array) if is_key(array) else array


def from_bits(data: jax.Array, like: jax.Array) -> jax.Array:
    """The inverse of `bits`, for an array of the type of `like`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if is_key(like) else data


def replicated(mesh: Mesh) -> NamedSharding:
    """The layout that puts a whole copy on each device."""
    return NamedSharding(mesh, P())


def place(array: Array | LazyRows, layout: Sharding) -> jax.Array:
    """Copy an array into a layout shard by shard. Every process passes the same array.

    The result shares no memory with `array`, so it may be donated, and of a memory map each
    process reads only its own shards.
    """
    if isinstance(array, jax.Array) and is_key(array):
        return from_bits(place(bits(array), layout), array)
    if isinstance(array, jax.Array):
        if array.sharding.device_set == layout.device_set and len(layout.device_set) > 1:
            moved: jax.Array = jax.device_put(array, layout, may_alias=False)
            return moved
        array = to_host(array)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.make_array_from_callback(
        array.shape, layout, lambda index: np.array(array[index], dtype, order="C"), dtype
    )


def to_host(array: jax.Array) -> np.ndarray:
    """The whole of an array. If it spans processes, all of them must call this."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        array = gathered(array)
    return np.asarray(array)


def gathered(array: jax.Array) -> jax.Array:
    """An array whole on each device of its mesh."""
    assert isinstance(array.sharding, NamedSharding)
    return _gather(array.sharding.mesh)(array)


def local_copy(array: jax.Array) -> jax.Array:
    """The whole of an array, in a new buffer on this process's default device."""
    return from_bits(jnp.asarray(to_host(bits(array)).copy()), array)


@functools.cache
def _gather(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=replicated(mesh))
