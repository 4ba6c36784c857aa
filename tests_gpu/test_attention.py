import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from meshwright.models.attention import causal_attention


def by_numpy(*arrays):
    """The result and the three gradients, in float64."""
    query, key, value, cotangent = (np.float64(x).swapaxes(-2, -3) for x in arrays)
    group, scale = query.shape[-3] // key.shape[-3], query.shape[-1] ** -0.5
    key, value = key.repeat(group, -3), value.repeat(group, -3)
    weights = np.tril(np.exp(scale * query @ key.mT))
    weights /= weights.sum(-1, keepdims=True)
    pulled = cotangent @ value.mT
    scores = scale * weights * (pulled - (pulled * weights).sum(-1, keepdims=True))
    repeated = scores.mT @ query, weights.mT @ cotangent
    shared = (x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3) for x in repeated)
    return [x.swapaxes(-2, -3) for x in (weights @ value, scores @ key, *shared)]


@pytest.mark.parametrize(
    ("dtype", "shape", "key_heads", "fused"),
    [
        ("bfloat16", (2, 1024, 4, 64), 4, True),
        ("bfloat16", (3, 250, 8, 128), 2, True),
        ("float16", (2, 128, 4, 64), 1, True),
        ("bfloat16", (6, 2, 8), 2, True),
        ("bfloat16", (2, 33, 4, 64), 4, False),
        ("bfloat16", (2, 32, 4, 12), 2, False),
        ("float32", (2, 32, 4, 64), 2, False),
    ],
)
def test_attention_and_its_gradients_are_right(dtype, shape, key_heads, fused):
    random, narrow = np.random.default_rng(0), (*shape[:-2], key_heads, shape[-1])
    arrays = [random.standard_normal(x).astype(dtype) for x in (shape, narrow, narrow, shape)]

    def both_passes(query, key, value, cotangent):
        mixed, pull = jax.vjp(lambda *x: causal_attention(*x, nnx.Dropout(0)), query, key, value)
        return mixed, *pull(cotangent)

    program = jax.jit(both_passes).lower(*arrays).compile()
    assert ("__cudnn$fmha" in program.as_text()) == fused
    # By default float32 is multiplied as TensorFloat-32, which has the digits of float16.
    rounding = float(jnp.finfo("bfloat16" if dtype == "bfloat16" else "float16").eps)
    for found, expected in zip(program(*arrays), by_numpy(*arrays), strict=True):
        error = np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)
        assert error < 2 * rounding
