"""Per-host data loading: a batch array whose rows are read only by the processes that hold them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt


class LazyRows:
    """The rows with these `numbers`, which `read` fetches for a flat array of numbers.

    Slicing, as placing a shard does, reads the rows in the slice, each at most once.
    `np.asarray` reads them all.

    >>> rows = LazyRows(np.array([5, 7, 9]), lambda numbers: numbers * 2, (), int)
    >>> rows.shape, rows[1:]
    ((3,), array([14, 18]))
    """

    def __init__(
        self,
        numbers: np.ndarray,
        read: Callable[[np.ndarray], np.ndarray],
        row_shape: tuple[int, ...],
        dtype: npt.DTypeLike,
    ) -> None:
        self.numbers, self._read, self._row_shape = numbers, read, row_shape
        self._known: dict[int, np.ndarray] = {}
        self.shape, self.dtype = (*numbers.shape, *row_shape), np.dtype(dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        if len(index) == 1 and isinstance(index[0], np.ndarray):
            # Dealing rows into micro-batches reads none.
            return LazyRows(self.numbers[index], self._read, self._row_shape, self.dtype)
        if not all(isinstance(part, slice) for part in index):
            return np.asarray(self)[index]
        leading = self.numbers.ndim
        numbers = self.numbers[index[:leading]]
        wanted = numbers.ravel().tolist()
        if unread := sorted(set(wanted) - self._known.keys()):
            self._known.update(zip(unread, self._read(np.array(unread)), strict=True))
        rows = np.array([self._known[number] for number in wanted], self.dtype)
        return rows.reshape(*numbers.shape, *self._row_shape)[
            (slice(None),) * leading + index[leading:]
        ]

    def transpose(self, *axes: int) -> "LazyRows | np.ndarray":
        return self if axes == tuple(range(self.ndim)) else np.asarray(self).transpose(*axes)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
