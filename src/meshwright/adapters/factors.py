"""An adapter as two factors, whose product over the rank is added to a weight.

Each dim of the weight has a role. A matmul sums over an `IN` dim and keeps an `OUT` dim, and a
`STACK` dim numbers matrices, as the layers of a scan do. The first factor has the weight's dims but
for `OUT`, and the second all but `IN`. The rank is the last dim of both.
"""

import dataclasses
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from meshwright.frontends.base import wide

T = TypeVar("T")

IN, OUT, STACK = "i", "o", "s"
LACKS = OUT, IN
"""The role of the dims that each factor does not have."""
RANK = "Z"
"""Its letter in an einsum."""


def factor_paths(path: str) -> tuple[str, str]:
    """The paths of the two factors for the weight at `path`."""
    return f"{path}_lora_a", f"{path}_lora_b"


def kept(entries: Sequence[T], roles: str, lacks: str) -> list[T]:
    """Of an entry for each dim of a weight, those for a factor's dims."""
    return [entry for entry, role in zip(entries, roles, strict=True) if role != lacks]


@dataclasses.dataclass(frozen=True, eq=False)
class Adapters:
    """What `mw.lora` adds to a task."""

    rank: int
    alpha: float
    roles: Mapping[str, str]
    """For each adapted weight, a letter for the role of each dim."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Adapters":
        """The inverse of `dataclasses.asdict`."""
        return cls(**data)

    @property
    def paths(self) -> list[str]:
        """Those of all the factors."""
        return [each for path in self.roles for each in factor_paths(path)]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def merged(self, path: str, read: Callable[[str], Any]) -> Any:
        """The variable at `path` with any adapter added. `read` gives variables by their paths."""
        if path not in self.roles:
            return read(path)
        weight, factors = read(path), map(read, factor_paths(path))
        return _merge(weight, *factors, self.roles[path], self.scale)


@jax.jit(static_argnums=(3, 4))
def _merge(weight: jax.Array, a: jax.Array, b: jax.Array, roles: str, scale: float) -> jax.Array:
    dims = string.ascii_lowercase[: len(roles)]
    first, second = ("".join(kept(dims, roles, lacks)) + RANK for lacks in LACKS)
    change = jnp.einsum(f"{first},{second}->{dims}", a, b, precision="highest")
    return weight.astype(wide(weight.dtype)) + scale * change
