"""An encoder-decoder transformer (Vaswani et al., 2017), with its norms before each part."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.errors import Error
from meshwright.models.settings import MAX_ENTRIES, MAX_LAYERS, MAX_WIDTH, check_sizes, checked_size

_LONGEST_WAVE = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig:
    """The sizes of an encoder-decoder. The defaults are those of the paper's base model.

    Args:
        tasks: How many task ids have an embedding. 0 means that there are none.
        tied_head: Whether the logits come from the target's embedding.
        transparent: Whether each decoder layer reads its own learned mix of the source's
            embedding and all encoder layers (Bapna et al., 2018), and not the last layer.
    """

    vocabulary: int = 32000
    width: int = 512
    heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.0
    tasks: int = 0
    tied_head: bool = True
    transparent: bool = False

    def __post_init__(self) -> None:
        check_sizes(self, MAX_ENTRIES, "vocabulary")
        check_sizes(self, MAX_WIDTH, "width", "heads")
        check_sizes(self, MAX_LAYERS, "encoder_layers", "decoder_layers")
        checked_size("tasks", self.tasks, MAX_ENTRIES, least=0)
        if self.width % self.heads:
            raise Error(
                f"heads={self.heads} does not divide width={self.width}. "
                "Make the width a multiple of the heads."
            )
        if not 0 <= self.dropout < 1:
            raise Error(f"dropout={self.dropout} is out of range. Use 0, or a share below 1.")


class EncoderDecoder(nnx.Module):
    """Maps source and target ids, each `[rows, length]`, to logits for each target position.

    The logits at a position depend on the target up to and including that position. All the
    optional arrays have the shape of their ids:

    - `*_padding` is true or 1 at positions that nothing may attend to.
    - `*_segments` numbers the examples that are packed into a row. Attention stays within one
      number, and positions restart where it changes.
    - `*_tasks` holds task ids, whose embeddings are added. It may also be `[rows]`.

    >>> layers = {"encoder_layers": 1, "decoder_layers": 1}
    >>> config = EncoderDecoderConfig(vocabulary=11, width=4, heads=2, **layers)
    >>> source, target = jnp.zeros((3, 7), "int32"), jnp.zeros((3, 5), "int32")
    >>> jax.eval_shape(lambda: EncoderDecoder(config, rngs=nnx.Rngs(0))(source, target)).shape
    (3, 5, 11)
    """

    def __init__(self, config: EncoderDecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.source = Embedding(config, rngs=rngs)
        self.encoder = nnx.List([EncoderLayer(config, rngs) for _ in range(config.encoder_layers)])
        self.encoder_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.target = Embedding(config, rngs=rngs)
        self.decoder = nnx.List([DecoderLayer(config, rngs) for _ in range(config.decoder_layers)])
        self.decoder_norm = nnx.LayerNorm(config.width, rngs=rngs)
        if not config.tied_head:
            self.head = nnx.Linear(config.width, config.vocabulary, use_bias=False, rngs=rngs)

    def __call__(
        self,
        source: jax.Array,
        target: jax.Array,
        *,
        source_padding: jax.Array | None = None,
        target_padding: jax.Array | None = None,
        source_segments: jax.Array | None = None,
        target_segments: jax.Array | None = None,
        source_tasks: jax.Array | None = None,
        target_tasks: jax.Array | None = None,
    ) -> jax.Array:
        _check_like("source", source, padding=source_padding, segments=source_segments)
        _check_like("target", target, padding=target_padding, segments=target_segments)
        if (source_segments is None) != (target_segments is None):
            raise Error("Packed rows need both source_segments and target_segments. Give both.")
        states = [self.source(source, source_segments, source_tasks)]
        mask = _mask(source_segments, source_segments, source_padding)
        for layer in self.encoder:
            states.append(layer(states[-1], mask))
        memory = [
            self.encoder_norm(x) for x in (states if self.config.transparent else states[-1:])
        ]

        x = self.target(target, target_segments, target_tasks)
        steps = jnp.arange(target.shape[1])
        causal = (steps[:, None] >= steps)[None, None]
        mask = nnx.combine_masks(causal, _mask(target_segments, target_segments, target_padding))
        cross_mask = _mask(target_segments, source_segments, source_padding)
        for reader in self.decoder:
            x = reader(x, memory, mask, cross_mask)
        x = self.decoder_norm(x)
        return self.target.tokens.attend(x) if self.config.tied_head else self.head(x)


class Embedding(nnx.Module):
    """Tokens, sinusoidal positions and tasks, added together."""

    def __init__(self, config: EncoderDecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.tasks = nnx.Embed(config.tasks, config.width, rngs=rngs) if config.tasks else None
        self.dropout = _dropout(config, rngs)

    def __call__(
        self, ids: jax.Array, segments: jax.Array | None, tasks: jax.Array | None
    ) -> jax.Array:
        x, width = self.tokens(ids), self.tokens.features
        if tasks is not None:
            if self.tasks is None:
                raise Error("This model has no task embedding. Build it with tasks=N.")
            x += self.tasks(tasks[:, None] if tasks.ndim == 1 else tasks)
        waves = _sinusoids(_positions(ids.shape[1], segments), width)
        return self.dropout(x * math.sqrt(width) + waves.astype(x.dtype))


class Attention(nnx.Module):
    """Adds to `x` what it reads from itself, or from `memory`."""

    def __init__(self, config: EncoderDecoderConfig, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.heads = nnx.MultiHeadAttention(config.heads, config.width, decode=False, rngs=rngs)
        self.dropout = _dropout(config, rngs)

    def __call__(
        self, x: jax.Array, mask: jax.Array | None, memory: jax.Array | None = None
    ) -> jax.Array:
        return x + self.dropout(self.heads(self.norm(x), memory, mask=mask))


class FeedForward(nnx.Module):
    """Adds to `x` the result of a two-layer perceptron that is four times as wide."""

    def __init__(self, config: EncoderDecoderConfig, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.up = nnx.Linear(config.width, 4 * config.width, rngs=rngs)
        self.down = nnx.Linear(4 * config.width, config.width, rngs=rngs)
        self.dropout = _dropout(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.dropout(self.down(jax.nn.relu(self.up(self.norm(x)))))


class EncoderLayer(nnx.Module):
    def __init__(self, config: EncoderDecoderConfig, rngs: nnx.Rngs) -> None:
        self.attention = Attention(config, rngs)
        self.mlp = FeedForward(config, rngs)

    def __call__(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return self.mlp(self.attention(x, mask))


class DecoderLayer(nnx.Module):
    def __init__(self, config: EncoderDecoderConfig, rngs: nnx.Rngs) -> None:
        self.attention = Attention(config, rngs)
        self.mix = nnx.Param(jnp.zeros(config.encoder_layers + 1)) if config.transparent else None
        self.cross_attention = Attention(config, rngs)
        self.mlp = FeedForward(config, rngs)

    def __call__(
        self,
        x: jax.Array,
        memory: Sequence[jax.Array],
        mask: jax.Array | None,
        cross_mask: jax.Array | None,
    ) -> jax.Array:
        x, read = self.attention(x, mask), memory[-1]
        if self.mix is not None:
            first, *rest = (
                w * m for w, m in zip(jax.nn.softmax(self.mix[...]), memory, strict=True)
            )
            read = sum(rest, first)
        return self.mlp(self.cross_attention(x, cross_mask, read))


def _dropout(config: EncoderDecoderConfig, rngs: nnx.Rngs) -> nnx.Dropout:
    return nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)


def _check_like(side: str, ids: jax.Array, **arrays: jax.Array | None) -> None:
    if ids.ndim != 2:
        raise Error(f"{side} has the shape {ids.shape}. Give ids of the shape [rows, length].")
    for name, array in arrays.items():
        if array is not None and array.shape != ids.shape:
            raise Error(
                f"{side}_{name} has the shape {array.shape}. Give it that of {side}, {ids.shape}."
            )


def _mask(
    queries: jax.Array | None, keys: jax.Array | None, padding: jax.Array | None
) -> jax.Array | None:
    """Which keys each query sees, given their segments: `[rows, 1, queries, keys]` or less."""
    masks = [] if padding is None else [~padding.astype(bool)[:, None, None]]
    if queries is not None and keys is not None:
        masks.append(queries[:, None, :, None] == keys[:, None, None])
    return nnx.combine_masks(*masks, dtype=bool)


def _positions(length: int, segments: jax.Array | None) -> jax.Array:
    steps = jnp.arange(length)[None]
    if segments is None:
        return steps
    starts = segments != jnp.concatenate([segments[:, :1], segments[:, :-1]], axis=1)
    return steps - jax.lax.cummax(jnp.where(starts, steps, 0), axis=1)


def _sinusoids(positions: jax.Array, width: int) -> jax.Array:
    features = jnp.arange(width)
    angles = positions[..., None] * _LONGEST_WAVE ** (-2 * (features // 2) / width)
    return jnp.where(features % 2 == 0, jnp.sin(angles), jnp.cos(angles))
