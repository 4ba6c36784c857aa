"""Telling which model a folder holds, from small samples of its weights.

A loaded model is known by a digest of the weights in its source. A model that was built has no
source. It is known by the signs of its random first weights, which a digest could not stand in for:
they round differently on other machines, and may have been trained before we first see them.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from meshwright.models.hub import files, tensors
from meshwright.sharding import digests

_KEY = "meshwright"
_SIGNS = 4096
# Unrelated weights agree by this many standard deviations about once in 30,000 times.
_DEVIATIONS = 4


@dataclasses.dataclass(frozen=True)
class Mark:
    """What an export says of itself. It is in the weights' headers, and so goes when they do."""

    #: The digest of the model's source, if it has one, and otherwise its first signs.
    source: str | None
    signs: str | None
    #: The files that were copied along with it.
    companions: list[str]

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def of(cls, folder: Path) -> "Mark | None":
        """The mark of a folder whose weights can be read, if it has one."""
        try:
            return cls(**json.loads(tensors.metadata(folder / files.shard_names(folder)[0])[_KEY]))
        except (LookupError, TypeError, ValueError, RecursionError):
            return None


def digest(stored: Mapping[str, np.ndarray]) -> str:
    """Of the names, types and shapes of a folder's tensors, and a sample of each."""
    return digests.summary(
        {n: [str(x.dtype), x.shape, digests.digest(x)] for n, x in stored.items()}
    )


def smallest_matrices(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The names of just enough tensors to take `signs` from."""
    names, total = [], 0
    for size, name in sorted((math.prod(s), name) for name, s in shapes.items() if len(s) > 1):
        if total < _SIGNS and size:
            names.append(name)
            total += size
    return names


def signs(matrices: Iterable[np.ndarray]) -> str:
    """Whether each of a sample of weights is below, at or above the median of its matrix."""
    found = ""
    for matrix in matrices:
        sample = matrix.flat[:: -(-matrix.size // _SIGNS)].astype(np.float32)
        middle = np.sort(sample)[len(sample) // 2]
        found += "".join("+" if x > middle else "-" if x < middle else "0" for x in sample)
    return found


def related(first: str, second: str) -> bool:
    """Whether two strings of `signs` are equal, or agree far more often than by chance."""
    if len(first) != len(second):
        return False
    votes = [1 if a == b else -1 for a, b in zip(first, second, strict=True) if "0" not in (a, b)]
    return first == second or sum(votes) > _DEVIATIONS * math.sqrt(len(votes))
