"""Llama (Touvron et al., 2023): a decoder with rotary positions, grouped queries and gated MLPs."""

import dataclasses

import jax
from flax import nnx

from meshwright.errors import Error, whole_number
from meshwright.models.attention import causal_attention
from meshwright.models.embedding import embedding
from meshwright.models.rotary import RotaryScaling, rotate
from meshwright.models.settings import (
    MAX_ENTRIES,
    MAX_LAYERS,
    MAX_WIDTH,
    check_positive,
    check_share,
    check_sizes,
    checked_size,
)

_WEIGHT_SCALE = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The sizes of a Llama. The defaults are those of Llama 2 7B."""

    vocabulary: int = 32000
    #: The length that the model is meant for. It computes longer sequences too.
    context: int = 4096
    width: int = 4096
    mlp_width: int = 11008
    layers: int = 32
    heads: int = 32
    #: By default, as many as `heads`.
    key_heads: int | None = None
    #: By default, `width / heads`.
    head_size: int | None = None
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None
    norm_epsilon: float = 1e-5
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False

    def __post_init__(self) -> None:
        check_sizes(self, MAX_ENTRIES, "vocabulary", "context")
        check_sizes(self, MAX_WIDTH, "width", "mlp_width", "heads")
        check_sizes(self, MAX_LAYERS, "layers")
        check_positive(self, "rotary_base", "norm_epsilon")
        check_share(self, "attention_dropout")
        if self.key_heads is not None and self.heads % whole_number("key_heads", self.key_heads):
            raise Error(
                f"key_heads={self.key_heads} does not divide heads={self.heads}. "
                "Make the heads a multiple of the key heads."
            )
        size = self.width / self.heads
        if self.head_size is not None:
            size = checked_size("head_size", self.head_size, MAX_WIDTH)
        if size % 2:
            raise Error(
                f"A head has {size:g} dimensions, and rotary positions turn them in pairs. "
                "Set an even head_size, or make the width a multiple of twice the heads."
            )


class Llama(nnx.Module):
    """Maps token ids `[..., sequence]` to logits `[..., sequence, vocabulary]`.

    >>> config = LlamaConfig(vocabulary=11, width=8, mlp_width=16, layers=1, heads=2, key_heads=1)
    >>> Llama(config, rngs=nnx.Rngs(0))(jax.numpy.zeros((3, 5), "int32")).shape
    (3, 5, 11)
    """

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.tokens = embedding(config.vocabulary, config.width, _WEIGHT_SCALE, rngs)
        # One trace serves every block, which keeps a deep model quick to trace.
        block = nnx.jit(lambda key: Block(config, rngs=nnx.Rngs(key)))
        self.blocks = nnx.List(map(block, jax.random.split(rngs.params(), config.layers)))
        self.norm = _norm(config, rngs)
        if not config.tied_head:
            self.head = _linear(config.width, config.vocabulary, False, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.tokens.attend(x) if self.config.tied_head else self.head(x)


class Block(nnx.Module):
    """Attention, then a gated perceptron, each added to the residual stream."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = _norm(config, rngs)
        self.attention = Attention(config, rngs=rngs)
        self.mlp_norm = _norm(config, rngs)
        self.mlp = MLP(config, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Attention(nnx.Module):
    """Causal self-attention, in which a group of query heads shares each key and value head."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.size = config.head_size or config.width // config.heads
        queries, keys = config.heads * self.size, (config.key_heads or config.heads) * self.size
        self.query = _linear(config.width, queries, config.attention_bias, rngs)
        self.key = _linear(config.width, keys, config.attention_bias, rngs)
        self.value = _linear(config.width, keys, config.attention_bias, rngs)
        self.out = _linear(queries, config.width, config.attention_bias, rngs)
        rate = config.attention_dropout
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)

    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = (
            project(x).reshape(*x.shape[:-1], project.out_features // self.size, self.size)
            for project in (self.query, self.key, self.value)
        )
        rotary = self.config.rotary_base, self.config.rotary_scaling
        mixed = causal_attention(rotate(query, *rotary), rotate(key, *rotary), value, self.dropout)
        return self.out(mixed.reshape(*x.shape[:-1], self.out.in_features))


class MLP(nnx.Module):
    """Widens twice, gates one by the SiLU of the other, and narrows again."""

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.gate = _linear(config.width, config.mlp_width, config.mlp_bias, rngs)
        self.up = _linear(config.width, config.mlp_width, config.mlp_bias, rngs)
        self.down = _linear(config.mlp_width, config.width, config.mlp_bias, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def _linear(inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs) -> nnx.Linear:
    normal = nnx.initializers.normal(_WEIGHT_SCALE)
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=normal, rngs=rngs)


def _norm(config: LlamaConfig, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)
