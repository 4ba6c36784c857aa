"""cuDNN's attention on a CPU: JAX's own wrapper, derivative and partitioning around plain products.

Only the two calls into the library are replaced, and JAX has no public way to reach them.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from meshwright.models import attention


def install(monkeypatch):
    """Let causal attention be traced and run as it is on an NVIDIA GPU."""
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(attention, "_has_cudnn", lambda: True)


def _attend(query, key, value, scale):
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32")
    scores = jnp.where(jnp.tri(query.shape[1], dtype=bool), scores, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)
    return mixed.astype(query.dtype), jax.nn.logsumexp(scores, -1)


def _forward(query, key, value, *unused, scale, is_training, **settings):
    return _attend(query, key, value, scale)[: 1 + is_training]


def _backward(query, key, value, *others, scale, **settings):
    _, pull = jax.vjp(lambda *arrays: _attend(*arrays, scale)[0], query, key, value)
    return pull(others[-1])


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")
