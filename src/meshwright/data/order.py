"""The order of the rows, which is the same on every process, and their batches."""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from meshwright.errors import Error, whole_number
from meshwright.limits import MOST_BATCH_VALUES, MOST_ROWS, within
from meshwright.sharding.lazy import LazyRows

Batches = Iterable[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Column:
    """One array of each batch. `read` gives the rows that have the given numbers."""

    read: Callable[[np.ndarray], np.ndarray]
    row_shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows that are numbered from 0 to `count`, and are read on demand.

    `identity` tells them from other rows, by what they hold and never by where they are kept.
    """

    count: int
    columns: Mapping[str, Column]
    identity: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def batches(self, rows: int, seed: int | None) -> Batches:
        """Endless batches that are shuffled anew for each pass; without a seed, one plain pass."""
        import grain

        from meshwright.data.identity import Identified

        rows = within("rows", rows, MOST_ROWS)
        for column in self.columns.values():
            if (values := rows * math.prod(column.row_shape)) > MOST_BATCH_VALUES:
                raise Error(
                    f"A batch of {rows:,} rows of shape {column.row_shape} has {values:,} values, "
                    f"past the limit of {MOST_BATCH_VALUES:,}. Use fewer or smaller rows."
                )
        identity = {**self.identity, "rows in a batch": str(rows)}
        order = grain.MapDataset.range(self.count)
        if seed is not None:
            order = order.shuffle(seed=whole_number("seed", seed, least=0) % 2**32).repeat()
            identity["the seed"] = str(seed)
        # An endless dataset has no remainder, but Grain overflows in counting it for a single row.
        batched = order.batch(rows, drop_remainder=seed is not None)
        # `fit` prefetches, so Grain's threads would only compete with it.
        serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        batches: Batches = Identified(batched.map(self._batch).to_iter_dataset(serial), identity)
        return batches

    def _batch(self, numbers: np.ndarray) -> dict[str, Any]:
        if jax.process_count() == 1:
            return {name: column.read(numbers) for name, column in self.columns.items()}
        return {
            name: LazyRows(numbers, column.read, column.row_shape, column.dtype)
            for name, column in self.columns.items()
        }


@dataclasses.dataclass(frozen=True)
class Split:
    """The examples to train on, those that are held out, and what was read and skipped."""

    training: Examples
    held_out: Examples
    notes: Sequence[str] = ()

    def batches(self, rows: int, seed: int, evaluation: bool) -> Batches:
        if not evaluation:
            return self.training.batches(rows, whole_number("seed", seed, least=0))
        if not self.held_out.count:
            raise Error("evaluation=True gives the held-out rows. Set held_out to a share above 0.")
        return self.held_out.batches(rows, None)


def digest(parts: Iterable[bytes]) -> str:
    """A short name for some bytes, for an identity."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(part)
    return whole.hexdigest()[:16]


def check_share(share: float) -> float:
    """`held_out`, once it is known to be a share that leaves something to train on."""
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"held_out must be a share such as 0.05, not {share!r}.")
    if not 0 <= share < 1:
        raise Error(f"The held-out share is {share}. Give one from 0 to below 1, such as 0.05.")
    return float(share)


def held_count(share: float, count: int) -> int:
    """How many of `count` rows to hold out: at least one, unless the share is 0."""
    return max(round(share * count), 1) if share else 0
