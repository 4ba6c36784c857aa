"""Causal attention, by cuDNN's fused kernel where that applies and by plain matmuls elsewhere."""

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
    if (dropout.rate == 0 or dropout.deterministic) and _can_fuse(query):
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn"
        )
    scores = jnp.einsum("...qhd,...khd->...hqk", query / math.sqrt(size), key)
    causal = jnp.arange(length)[:, None] >= jnp.arange(length)
    # In 16 bits the softmax would lose the small weights.
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
    return jnp.einsum("...hqk,...khd->...qhd", dropout(weights.astype(value.dtype)), value)


def _can_fuse(query: jax.Array) -> bool:
    """Whether the kernel takes such queries, on every NVIDIA GPU from Ampere on."""
    if query.ndim not in (3, 4) or any(map(jax.export.is_symbolic_dim, query.shape)):
        return False
    length, _, size = query.shape[-3:]
    fits = size <= 128 and size % 8 == 0 and length % 2 == 0
    return fits and query.dtype in (jnp.bfloat16, jnp.float16) and _has_cudnn()


def _has_cudnn() -> bool:
    device = jax.local_devices()[0]
    cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return cuda and float(device.compute_capability) >= 8
