"""cuDNN's attention on a CPU: JAX's own wrapper, checks and derivative around plain matmuls.

Only the two calls into the library are replaced, and JAX has no public way to reach them.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir


def install(monkeypatch, float32=False):
    """Let JAX trace cuDNN's attention, as it does where the CUDA plugin is installed."""
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    if float32:
        check = fused.check_layout

        def in_16_bits(query, key, value, *others):
            check(
                *(jax.ShapeDtypeStruct(x.shape, "bfloat16") for x in (query, key, value)), *others
            )

        monkeypatch.setattr(fused, "check_layout", in_16_bits)
        low = fused.get_large_negative_number(jnp.bfloat16)
        monkeypatch.setattr(fused, "get_large_negative_number", lambda dtype: low.astype(dtype))


def _attend(query, key, value, bias, lengths, *, scale, mask_type, sliding_window_length, **others):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32")
    if bias.size:
        scores += bias
    behind = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    if fused.has_padding(mask_type):
        real = jnp.arange(key.shape[1]) < lengths[:, None, None, None]
        scores = jnp.where(real, scores, -jnp.inf)
    if mask_type in (fused.MaskType.CAUSAL, fused.MaskType.PADDING_CAUSAL):
        scores = jnp.where(behind >= 0, scores, -jnp.inf)
    if sliding_window_length:
        scores = jnp.where(behind < sliding_window_length, scores, -jnp.inf)
    # As cuDNN does, it gives no average to a query that sees no key.
    weights = jax.nn.softmax(scores, where=scores > -1e4)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
    return mixed.astype(query.dtype), jax.nn.logsumexp(scores, -1)


def _forward(*arrays, is_training, **settings):
    return _attend(*arrays[:4], arrays[5], **settings)[: 1 + is_training]


def _backward(*arrays, variadic_args, **settings):
    _, pull = jax.vjp(lambda *inputs: _attend(*inputs, arrays[5], **settings)[0], *arrays[:4])
    return pull(arrays[-1])[: 3 + variadic_args[1]]


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
