"""Llama (Touvron et al., 2023): a decoder with rotary positions, grouped queries and gated MLPs.

Its settings also make it Qwen, Mistral, Mixtral or Gemma.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.frontends.base import wide
from meshwright.models.attention import Cache, Places, causal_attention, soft_cap
from meshwright.models.embedding import embedding
from meshwright.models.llama_config import LlamaConfig
from meshwright.models.published import Published
from meshwright.models.rotary import rotate

_WEIGHT_SCALE = 0.02


class Llama(Published):
    """Maps token ids `[..., sequence]` to logits `[..., sequence, vocabulary]`.

    With `segments`, each run of equal numbers is a document of its own: no attention crosses its
    ends, and its positions start at 0.

    >>> config = LlamaConfig(vocabulary=11, width=8, mlp_width=16, layers=1, heads=2, key_heads=1)
    >>> Llama(config, rngs=nnx.Rngs(0))(jax.numpy.zeros((3, 5), "int32")).shape
    (3, 5, 11)
    """

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.tokens = embedding(config.vocabulary, config.width, _WEIGHT_SCALE, rngs)
        # One trace serves every block of a kind, which keeps a deep model quick to trace.
        block = nnx.jit(lambda key, mix: Block(config, mix, rngs=nnx.Rngs(key)), static_argnums=1)
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.List(block(key, config.has_experts(n)) for n, key in enumerate(keys))
        self.norm = _norm(config, config.width, rngs)
        if not config.tied_head:
            self.head = _linear(config.width, config.vocabulary, False, rngs)

    def __call__(
        self, tokens: jax.Array, segments: jax.Array | None = None, *, cache: Cache | None = None
    ) -> jax.Array:
        config, places = self.config, Places.of(tokens, segments, cache)
        x = self.tokens(tokens)
        x = x * math.sqrt(config.width) if config.gemma else x
        for number, block in enumerate(self.blocks):
            x = block(x, places, number)
        x = self.norm(x)
        return soft_cap(
            self.tokens.attend(x) if config.tied_head else self.head(x), config.logit_cap
        )


class Block(nnx.Module):
    """Attention, then a gated perceptron or a mixture of them, each added to the stream."""

    def __init__(self, config: LlamaConfig, mixture: bool, *, rngs: nnx.Rngs) -> None:
        self.mixture, self.normalizes_results = mixture, config.gemma
        self.attention_norm = _norm(config, config.width, rngs)
        self.attention = Attention(config, rngs=rngs)
        self.mlp_norm = _norm(config, config.width, rngs)
        if mixture:
            self.experts = Experts(config, rngs=rngs)
        else:
            self.mlp = MLP(config, rngs=rngs)
        if config.gemma:
            self.after_attention = _norm(config, config.width, rngs)
            self.after_mlp = _norm(config, config.width, rngs)

    def __call__(self, x: jax.Array, places: Places, layer: int) -> jax.Array:
        mixed = self.attention(self.attention_norm(x), places, layer)
        x = x + (self.after_attention(mixed) if self.normalizes_results else mixed)
        changed = (self.experts if self.mixture else self.mlp)(self.mlp_norm(x))
        return x + (self.after_mlp(changed) if self.normalizes_results else changed)


class Attention(nnx.Module):
    """Causal self-attention, in which a group of query heads shares each key and value head."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.size = config.head_size or config.width // config.heads
        queries, keys = config.heads * self.size, (config.key_heads or config.heads) * self.size
        bias = config.attention_bias or config.query_key_value_bias
        self.query = _linear(config.width, queries, bias, rngs)
        self.key = _linear(config.width, keys, bias, rngs)
        self.value = _linear(config.width, keys, bias, rngs)
        self.out = _linear(queries, config.width, config.attention_bias, rngs)
        rate = config.attention_dropout
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)
        if config.query_key_norm:
            self.query_norm = _norm(config, self.size, rngs)
            self.key_norm = _norm(config, self.size, rngs)

    def __call__(self, x: jax.Array, places: Places, layer: int) -> jax.Array:
        config = self.config
        query, key, value = (
            project(x).reshape(*x.shape[:-1], project.out_features // self.size, self.size)
            for project in (self.query, self.key, self.value)
        )
        if config.query_key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        window = config.window if config.has_window(layer) else None
        base, scaling = config.rotary_base, config.rotary_scaling
        if window and config.window_rotary_base:
            base, scaling = config.window_rotary_base, None
        query, key = (rotate(each, base, scaling, places) for each in (query, key))
        mixed = causal_attention(
            query,
            key,
            value,
            self.dropout,
            places,
            layer,
            window=window,
            cap=config.score_cap,
            variance=config.score_variance,
        )
        return self.out(mixed.reshape(*x.shape[:-1], self.out.in_features))


class MLP(nnx.Module):
    """Widens twice, gates one by the SiLU or the GELU of the other, and narrows again."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.gate = _linear(config.width, config.mlp_width, config.mlp_bias, rngs)
        self.up = _linear(config.width, config.mlp_width, config.mlp_bias, rngs)
        self.down = _linear(config.mlp_width, config.width, config.mlp_bias, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(_activation(self.config)(self.gate(x)) * self.up(x))


class Experts(nnx.Module):
    """A mixture of gated perceptrons. It is written densely, and a plan routes it."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config, count = config, config.experts or 0
        inner = config.expert_width or config.mlp_width
        self.router = _linear(config.width, count, False, rngs)
        stack = functools.partial(_stack, count, rngs=rngs)
        self.gate, self.up = stack(config.width, inner), stack(config.width, inner)
        self.down = stack(inner, config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        config, logits = self.config, self.router(x)
        shares = jax.nn.softmax(logits.astype(wide(logits.dtype)))
        gates, chosen = jax.lax.top_k(shares, config.active_experts)
        gates = gates / gates.sum(-1, keepdims=True) if config.normalize_gates else gates
        marks = jax.nn.one_hot(chosen, logits.shape[-1], dtype=x.dtype)
        weights = (marks * gates.astype(x.dtype)[..., None]).sum(-2)
        gate, up = (jnp.einsum("...d,edf->...ef", x, w[...]) for w in (self.gate, self.up))
        each = jnp.einsum("...ef,efd->...ed", _activation(config)(gate) * up, self.down[...])
        return jnp.einsum("...e,...ed->...d", weights, each)


class OffsetNorm(nnx.Module):
    """An RMS norm that scales by one plus its weights."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.epsilon, self.scale = epsilon, nnx.Param(jnp.zeros(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(wide(x.dtype))
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        return (y * (1 + self.scale[...].astype(y.dtype))).astype(x.dtype)


def _activation(config: LlamaConfig) -> Callable[[jax.Array], jax.Array]:
    return jax.nn.gelu if config.gemma else jax.nn.silu


def _linear(inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs) -> nnx.Linear:
    normal = nnx.initializers.normal(_WEIGHT_SCALE)
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=normal, rngs=rngs)


def _stack(*shape: int, rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
    return nnx.Param(nnx.initializers.normal(_WEIGHT_SCALE)(rngs.params(), shape))


def _norm(config: LlamaConfig, size: int, rngs: nnx.Rngs) -> nnx.RMSNorm | OffsetNorm:
    if config.gemma:
        return OffsetNorm(size, config.norm_epsilon)
    return nnx.RMSNorm(size, epsilon=config.norm_epsilon, rngs=rngs)
