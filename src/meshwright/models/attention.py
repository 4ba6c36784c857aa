"""Causal attention as plain matmuls. A plan chooses its kernel, as it does for any model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.errors import Error


@dataclasses.dataclass
class Cache:
    """Each layer's keys and values for `size` positions, which a call fills from `start` on."""

    size: int
    start: Any = 0
    layers: dict[int, tuple[jax.Array, jax.Array]] = dataclasses.field(default_factory=dict)

    def joined(self, layer: int, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Add these, and return all that the layer has."""
        empty = jnp.zeros((*key.shape[:-3], self.size, *key.shape[-2:]), key.dtype)
        keys, values = self.layers.get(layer, (empty, empty))
        self.layers[layer] = (
            jax.lax.dynamic_update_slice_in_dim(keys, key, self.start, -3),
            jax.lax.dynamic_update_slice_in_dim(values, value, self.start, -3),
        )
        return self.layers[layer]


@dataclasses.dataclass(frozen=True)
class Places:
    """Where the tokens of a call stand: alone in their rows, packed, or after a cache's."""

    positions: jax.Array
    """`[sequence]`, or `[..., sequence]` if they are packed."""
    segments: jax.Array | None = None
    cache: Cache | None = None

    @classmethod
    def of(cls, tokens: jax.Array, segments: jax.Array | None, cache: Cache | None) -> "Places":
        positions = jnp.arange(tokens.shape[-1])
        if segments is None:
            return cls(positions if cache is None else cache.start + positions, None, cache)
        if segments.shape != tokens.shape:
            raise Error(
                f"segments has the shape {segments.shape}, and the tokens {tokens.shape}. "
                "Give each token the number of its document."
            )
        before = jnp.concatenate([segments[..., :1], segments[..., :-1]], -1)
        starts = jax.lax.cummax(jnp.where(segments != before, positions, 0), tokens.ndim - 1)
        return cls(positions - starts, segments)

    @property
    def length(self) -> Any:
        """How many keys there are."""
        return self.positions.shape[-1] if self.cache is None else self.cache.size

    def visible(self, window: int | None) -> jax.Array:
        """Whether each query sees each key."""
        keys = jnp.arange(self.length)
        queries = (keys if self.cache is None else self.positions)[:, None]
        seen = queries >= keys
        if window is not None:
            seen &= queries - keys < window
        if self.segments is not None:
            seen &= self.segments[..., None, :, None] == self.segments[..., None, None, :]
        return seen


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """`x`, kept smoothly within `cap` of zero."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    dropout: nnx.Dropout,
    places: Places,
    layer: int,
    *,
    window: int | None = None,
    cap: float | None = None,
    variance: float | None = None,
) -> jax.Array:
    """Attend over arrays of `[..., sequence, heads, size]`, with `dropout` on the weights.

    Keys and values may have fewer heads. Each then serves a group of neighbouring query heads. The
    scores are divided by the root of `variance`, which by default is a head's size.
    """
    heads, size = query.shape[-2:]
    if places.cache is not None:
        key, value = places.cache.joined(layer, key, value)
    if (group := heads // key.shape[-2]) > 1:
        # Repeated keys can be split among more devices than there are key heads.
        key, value = (jnp.repeat(array, group, axis=-2) for array in (key, value))
    scores = jnp.einsum("...qhd,...khd->...hqk", query / math.sqrt(variance or size), key)
    # In 16 bits the softmax would lose the small weights.
    scores = soft_cap(scores.astype(jnp.promote_types(scores.dtype, jnp.float32)), cap)
    weights = jax.nn.softmax(jnp.where(places.visible(window), scores, -jnp.inf))
    return jnp.einsum("...hqk,...khd->...qhd", dropout(weights.astype(value.dtype)), value)
