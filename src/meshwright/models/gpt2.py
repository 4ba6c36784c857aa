"""GPT-2 (Radford et al., 2019): a pre-norm decoder with learned positions and a tied head."""

import dataclasses
import math

import jax
from flax import nnx

from meshwright.errors import Error
from meshwright.models.attention import Cache, Places, causal_attention
from meshwright.models.embedding import embedding
from meshwright.models.published import Published
from meshwright.models.settings import (
    MAX_ENTRIES,
    MAX_LAYERS,
    MAX_WIDTH,
    check_positive,
    check_share,
    check_sizes,
)

_WEIGHT_SCALE = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The sizes of a GPT-2. The defaults are those of the 124M model."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12
    #: By default, four times the width.
    mlp_width: int | None = None
    dropout: float = 0.0
    #: By default, both are `dropout`.
    attention_dropout: float | None = None
    embedding_dropout: float | None = None
    norm_epsilon: float = 1e-5
    tied_head: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, MAX_ENTRIES, "vocabulary", "context")
        check_sizes(self, MAX_WIDTH, "width", "heads")
        check_sizes(self, MAX_LAYERS, "layers")
        if self.width % self.heads:
            raise Error(
                f"heads={self.heads} does not divide width={self.width}. "
                "Make the width a multiple of the heads."
            )
        if self.mlp_width is not None:
            check_sizes(self, MAX_WIDTH, "mlp_width")
        check_positive(self, "norm_epsilon")
        check_share(self, "dropout", "attention_dropout", "embedding_dropout")


class GPT2(Published):
    """Maps token ids `[..., sequence]` to logits `[..., sequence, vocabulary]`.

    It takes `segments` as `Llama` does.

    >>> config = GPT2Config(vocabulary=11, context=8, width=4, heads=2, layers=1)
    >>> GPT2(config, rngs=nnx.Rngs(0))(jax.numpy.zeros((3, 5), "int32")).shape
    (3, 5, 11)
    """

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        normal = nnx.initializers.normal(_WEIGHT_SCALE)
        self.tokens = embedding(config.vocabulary, config.width, _WEIGHT_SCALE, rngs)
        self.positions = embedding(config.context, config.width, _WEIGHT_SCALE, rngs)
        self.dropout = _dropout(config, rngs, config.embedding_dropout)
        # One trace serves every block. Under a trace, each draw from `rngs` costs time in
        # proportion to all that was traced before it, which is slow for a deep model.
        block = nnx.jit(lambda key: Block(config, rngs=nnx.Rngs(key)))
        self.blocks = nnx.List(
            [block(key) for key in jax.random.split(rngs.params(), config.layers)]
        )
        self.norm = _norm(config, rngs)
        if not config.tied_head:
            self.head = nnx.Linear(
                config.width, config.vocabulary, use_bias=False, kernel_init=normal, rngs=rngs
            )

    def __call__(
        self, tokens: jax.Array, segments: jax.Array | None = None, *, cache: Cache | None = None
    ) -> jax.Array:
        length, places = tokens.shape[-1], Places.of(tokens, segments, cache)
        if not jax.export.is_symbolic_dim(length) and length > self.config.context:
            raise Error(
                f"A sequence of {length} tokens is longer than the model's context of "
                f"{self.config.context}. Shorten it, or build the model with a larger context."
            )
        # A look-up traces with a symbolic length, where a slice would need a bound on it.
        x = self.dropout(self.tokens(tokens) + self.positions(places.positions))
        for number, block in enumerate(self.blocks):
            x = block(x, places, number)
        x = self.norm(x)
        return self.tokens.attend(x) if self.config.tied_head else self.head(x)


class Block(nnx.Module):
    """Attention, then a two-layer perceptron, each added to the residual stream."""

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = _norm(config, rngs)
        self.attention = Attention(config, rngs=rngs)
        self.mlp_norm = _norm(config, rngs)
        self.mlp = MLP(config, rngs=rngs)
        self.dropout = _dropout(config, rngs)

    def __call__(self, x: jax.Array, places: Places, layer: int) -> jax.Array:
        x = x + self.dropout(self.attention(self.attention_norm(x), places, layer))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Attention(nnx.Module):
    """Causal self-attention. The projections are separate, so that each can be split by heads."""

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.query = _linear(config.width, config.width, rngs)
        self.key = _linear(config.width, config.width, rngs)
        self.value = _linear(config.width, config.width, rngs)
        self.out = _residual_linear(config.width, config, rngs)
        self.dropout = _dropout(config, rngs, config.attention_dropout)

    def __call__(self, x: jax.Array, places: Places, layer: int) -> jax.Array:
        size = x.shape[-1] // self.heads
        query, key, value = (
            project(x).reshape(*x.shape[:-1], self.heads, size)
            for project in (self.query, self.key, self.value)
        )
        mixed = causal_attention(query, key, value, self.dropout, places, layer)
        return self.out(mixed.reshape(x.shape))


class MLP(nnx.Module):
    """Widens, applies GELU's tanh form, and narrows again."""

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        wide = config.mlp_width or 4 * config.width
        self.up = _linear(config.width, wide, rngs)
        self.down = _residual_linear(wide, config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x), approximate=True))


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs, scale: float = _WEIGHT_SCALE) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(scale), rngs=rngs)


def _residual_linear(inputs: int, config: GPT2Config, rngs: nnx.Rngs) -> nnx.Linear:
    # Smaller in a deeper model, so that the stream's variance does not grow with the depth.
    return _linear(inputs, config.width, rngs, _WEIGHT_SCALE / math.sqrt(2 * config.layers))


def _norm(config: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)


def _dropout(config: GPT2Config, rngs: nnx.Rngs, rate: float | None = None) -> nnx.Dropout:
    rate = config.dropout if rate is None else rate
    # Without dropout the model holds no random stream.
    return nnx.Dropout(rate, rngs=rngs if rate else None)
