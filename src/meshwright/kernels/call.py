"""What a library of attention kernels is asked for, and what it answers."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Call:
    """An attention that a library may take. Nothing in it depends on the rows or on `tensor`."""

    queries: int
    keys: int
    size: int
    value_size: int
    dtype: np.dtype[Any]
    scale: float
    band: tuple[int | None, int | None]
    """Query `i` sees key `j` if `i - left <= j <= i + right`. `(None, 0)` is causal."""
    masked: bool
    """Whether there is also a boolean mask that is known only at run time."""
    cap: float | None
    """The scores are `cap * tanh(scale * qk / cap)`."""

    @property
    def limits(self) -> tuple[int | None, int | None]:
        """The band, without a side that hides no key."""
        left, right = self.band
        return (
            None if left is None or left >= self.queries - 1 else left,
            None if right is None or right >= self.keys - 1 else right,
        )


class Library(Protocol):
    @property
    def name(self) -> str: ...

    def refusal(self, call: Call) -> str | None:
        """Why the library does not take the call, such as "it takes only 16 bits"."""

    def holds_mask(self, call: Call) -> bool:
        """Whether the library takes this call's mask as an array of queries by keys."""

    def attend(
        self, call: Call, query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        """Attend over one device's arrays of `[rows, tokens, heads, size]`, with every axis manual.

        Keys and values may have fewer heads. `mask` is `[rows or 1, heads or 1, queries, keys]`,
        and includes the band. Every query must see a key.
        """


def padded(array: jax.Array, dim: int, multiple: int, fill: Any = 0) -> jax.Array:
    """The array, lengthened at the end of a dim to a multiple."""
    if not (more := -array.shape[dim] % multiple):
        return array
    widths = [(0, more if i == dim else 0) for i in range(array.ndim)]
    return jnp.pad(array, widths, constant_values=fill)
