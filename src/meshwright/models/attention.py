"""Causal attention as plain matmuls. A plan chooses its kernel, as it does for any model."""

import math

import jax
import jax.numpy as jnp
from flax import nnx


def causal_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, dropout: nnx.Dropout
) -> jax.Array:
    """Attend over arrays of `[..., sequence, heads, size]`, with `dropout` on the weights.

    Keys and values may have fewer heads. Each then serves a group of neighbouring query heads.
    """
    length, heads, size = query.shape[-3:]
    if (group := heads // key.shape[-2]) > 1:
        # Repeated keys can be split among more devices than there are key heads.
        key, value = (jnp.repeat(array, group, axis=-2) for array in (key, value))
    scores = jnp.einsum("...qhd,...khd->...hqk", query / math.sqrt(size), key)
    causal = jnp.arange(length)[:, None] >= jnp.arange(length)
    # In 16 bits the softmax would lose the small weights.
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
    return jnp.einsum("...hqk,...khd->...qhd", dropout(weights.astype(value.dtype)), value)
