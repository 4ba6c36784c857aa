"""Drawing part of an array of random bits, equal to that part of what one device draws.

With JAX's default generator each element is a hash of the key and the element's index.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from meshwright.ir.graph import Op


def hashes_its_index(op: Op) -> bool:
    return bool(
        op.name == "random_bits"
        and op.params["bit_width"] <= 32
        and op.inputs[0].dtype == jax.random.key_dtype("threefry2x32")
        and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    )


def bits_at(key: jax.Array, places: Iterable[tuple[jax.Array, int]], dtype: Any) -> jax.Array:
    """The bits at the index that is the sum of each position times its stride. All broadcast."""
    high = low = jnp.uint32(0)
    for position, stride in places:
        upper, lower = _product(position.astype(np.uint32), stride)
        low = low + lower
        high = high + upper + (low < lower)
    words = jax.random.key_data(key)
    first, second = threefry2x32_p.bind(
        *jnp.broadcast_arrays(words[..., 0], words[..., 1], high, low)
    )
    return jnp.asarray(first ^ second).astype(dtype)


def _product(position: jax.Array, stride: int) -> tuple[jax.Array, jax.Array]:
    """The upper and lower 32 bits, without 64-bit integers."""
    top, middle, bottom = map(np.uint32, (stride >> 32, stride >> 16 & 0xFFFF, stride & 0xFFFF))
    upper, lower = position >> 16, position & 0xFFFF
    first = upper * bottom + (lower * bottom >> 16)
    second = lower * middle + (first & 0xFFFF)
    carried = upper * middle + (first >> 16) + (second >> 16)
    return position * top + carried, position * np.uint32(stride & 0xFFFFFFFF)
