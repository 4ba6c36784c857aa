"""A Grain dataset whose iterator's state says what it reads, so that a resume can compare."""

from collections.abc import Mapping
from typing import Any

import grain

KEY = "meshwright_source"


class Identified(grain.IterDataset):  # type: ignore[misc]
    """The elements of `parent`, with `identity` in each state: short values, by their names."""

    def __init__(self, parent: grain.IterDataset, identity: Mapping[str, str]) -> None:
        super().__init__(parent)
        self._identity = identity

    def __iter__(self) -> "_Iterator":
        return _Iterator(iter(self._parent), self._identity)


class _Iterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, parent: grain.DatasetIterator, identity: Mapping[str, str]) -> None:
        super().__init__(parent)
        self._identity = identity

    def __next__(self) -> Any:
        return next(self._parent)

    def get_state(self) -> dict[str, Any]:
        return {**self._parent.get_state(), KEY: dict(self._identity)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._parent.set_state({name: value for name, value in state.items() if name != KEY})

    # Grain's `get_next_index` and `set_next_index` ask each iterator of a pipeline for these two.
    def _get_next_index(self) -> int:
        return int(grain.experimental.get_next_index(self._parent))

    def _set_next_index(self, index: int) -> None:
        grain.experimental.set_next_index(self._parent, index)
