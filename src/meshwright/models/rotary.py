"""Rotary position embeddings (Su et al., 2021), and the ways to stretch them to longer contexts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import Error, listing
from meshwright.models.attention import Places
from meshwright.models.settings import check_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryScaling:
    """Stretches a model that was trained on `original_context` tokens by `factor`.

    The kinds and their settings mean what they do in transformers.
    """

    #: "linear", "dynamic", "llama3" or "yarn".
    kind: str
    factor: float
    original_context: int
    #: For "llama3": waves that turn fewer times than the low bound in the original context are
    #: stretched in full, and those above the high bound not at all.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    #: For "yarn": the same two bounds, whether the ramp between them ends on whole dimensions,
    #: and the scale of queries and keys, which by default follows from `factor`.
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise Error(
                f"The rotary scaling {self.kind!r} is not implemented. "
                f"Use a model with none, or with one of {listing(KINDS)}."
            )
        check_positive(self, "factor", "original_context", "attention_factor")
        check_positive(self, "low_freq_factor", "high_freq_factor", "beta_slow", "beta_fast")


def rotate(x: jax.Array, base: float, scaling: RotaryScaling | None, places: Places) -> jax.Array:
    """Turn each pair of `[..., sequence, heads, size]` by an angle that grows with its position.

    Dimension `i` pairs with `i + size / 2`, as in Hugging Face's weights.
    """
    length, size = places.length, x.shape[-1]
    frequencies, amplitude = 1 / base ** (np.arange(0, size, 2) / size), 1.0
    if scaling is not None:
        frequencies = _SCALINGS[scaling.kind](scaling, frequencies, base, length)
        if scaling.kind == "yarn":
            amplitude = scaling.attention_factor or yarn_amplitude(scaling.factor)
    # In 16 bits, positions past 256 would be rounded.
    angles = places.positions.astype(jnp.float32)[..., None, None] * frequencies.astype(np.float32)
    cos, sin = ((amplitude * wave(angles)).astype(x.dtype) for wave in (jnp.cos, jnp.sin))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    """The scale of queries and keys that YaRN (Peng et al., 2023) gives a stretch by `factor`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _linear(scaling: RotaryScaling, frequencies: Any, base: float, length: Any) -> Any:
    return frequencies / scaling.factor


def _dynamic(scaling: RotaryScaling, frequencies: Any, base: float, length: Any) -> Any:
    # The base grows with the sequence, so that the slowest wave is stretched and the fastest not.
    excess = jnp.maximum(jnp.asarray(length) / scaling.original_context - 1, 0)
    return frequencies / (1 + scaling.factor * excess) ** np.linspace(0, 1, len(frequencies))


def _llama3(scaling: RotaryScaling, frequencies: Any, base: float, length: Any) -> Any:
    turns = scaling.original_context * frequencies / (2 * math.pi)
    bounds = scaling.low_freq_factor, scaling.high_freq_factor
    return frequencies * np.interp(turns, bounds, (1 / scaling.factor, 1))


def _yarn(scaling: RotaryScaling, frequencies: Any, base: float, length: Any) -> Any:
    pairs = len(frequencies)
    low, high = (
        pairs * math.log(scaling.original_context / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    return frequencies * (1 - stretched + stretched / scaling.factor)


_SCALINGS: dict[str, Callable[[RotaryScaling, Any, float, Any], Any]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
KINDS = tuple(_SCALINGS)
