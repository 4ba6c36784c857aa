"""How far a run has read its data, and how to get there again."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from meshwright.distributed.agreement import exchange
from meshwright.sharding.digests import summary
from meshwright.sharding.placement import is_key
from meshwright.task import TracedTask
from meshwright.training.identity import Facts

# The key under which the iterators of `mw.data` describe their data, at any depth of a state.
_SOURCE = "meshwright_source"


@dataclasses.dataclass(frozen=True)
class Position:
    """The place after the last batch that was trained on.

    Attributes:
        batches: How many batches lie before it.
        first: A digest of the first batch, which tells the same data from other data.
        state: What the iterator's `get_state()` gave there, if it has one.
        by_fit: False if the batches were given to `step`, so that their source is unknown.
        passes: How many calls of `fit` without `steps` had ended in this folder before this one.
    """

    batches: int = 0
    first: str | None = None
    state: Any = None
    by_fit: bool = False
    passes: int = 0

    def after(self, batch: Any, state: Any = None, *, by_fit: bool = False) -> "Position":
        """The position one batch further."""
        first = self.first if self.batches else _digest(batch)
        return Position(self.batches + 1, first, state, by_fit, self.passes)

    def of_all(self) -> "Position":
        """With every process's state, if each reads data of its own. All must call this."""
        if len(set(exchange(summary(self.state)))) == 1:
            return self
        return dataclasses.replace(self, state={"processes": exchange(self.state)})

    def own(self) -> "Position":
        """The reverse. Under another count of processes, no state is any process's."""
        if not self.state or "processes" not in self.state:
            return self
        states = self.state["processes"]
        same = len(states) == jax.process_count()
        return dataclasses.replace(self, state=states[jax.process_index()] if same else None)


class Reader(Iterator[tuple[Any, Position]]):
    """Each batch with the position after it, which stays true however far a thread reads ahead."""

    def __init__(self, source: Iterable[Any], task: TracedTask) -> None:
        self._iterator: Any = iter(source)
        self._rest: Iterator[Any] = self._iterator
        self._task = task
        self.position = Position()

    def reads(self, source: Iterable[Any]) -> bool:
        """Whether `source` is the very iterator that this one has been reading."""
        return source is self._iterator

    @functools.cached_property
    def facts(self) -> Facts:
        """What tells these data from others: our readers' own account, or else only the rows."""
        head = self._peek()
        sources = list({summary(each): each for each in _sources(self._state())}.values())
        found = {
            f"{name} of source {number}" if number > 1 else name: text
            for number, source in enumerate(sources, 1)
            for name, text in source.items()
        }
        if head:
            found["rows in a batch"] = str(self._task.read(head[0])[0].rows)
        return found

    def __next__(self) -> tuple[Any, Position]:
        _ = self.facts  # They are those of the first batch.
        batch = next(self._rest)
        self.position = self.position.after(batch, self._state(), by_fit=True)
        return batch, self.position

    def starts_like(self, position: Position) -> bool:
        """Whether these data begin as those of `position` did. Ask before reading."""
        return bool(self.facts) and any(_digest(batch) == position.first for batch in self._peek())

    def seek(self, position: Position) -> None:
        """Go to `position`: at once if the iterator takes a state, and otherwise by reading."""
        if self._set_state(position.state):
            self._rest = self._iterator
        else:
            next(itertools.islice(self._rest, position.batches, position.batches), None)
        self.position = position

    def at_end(self) -> bool:
        """Whether no batch is left."""
        return not self._peek()

    def _peek(self) -> list[Any]:
        """The next batch, if there is one, which is still to be read."""
        head = list(itertools.islice(self._rest, 1))
        self._rest = itertools.chain(head, self._rest)
        return head

    def _state(self) -> Any:
        """As JSON, or `None` if it has no such form. Grain's `DataLoader` gives it as bytes."""
        if hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state"):
            state = self._iterator.get_state()
            with contextlib.suppress(TypeError, ValueError):
                if isinstance(state, bytes):
                    return {"bytes": state.decode()}
                return {"json": json.loads(json.dumps(state, default=np.generic.item))}
        return None

    def _set_state(self, state: Any) -> bool:
        if state is None or not hasattr(self._iterator, "set_state"):
            return False
        before = self._iterator.get_state()
        try:
            self._iterator.set_state(state["bytes"].encode() if "bytes" in state else state["json"])
        except (LookupError, TypeError, ValueError):  # It is from another version or pipeline.
            self._iterator.set_state(before)
            return False
        return True


def _sources(state: Any) -> Iterator[Facts]:
    if isinstance(state, dict) and _SOURCE in state:
        yield state[_SOURCE]
    elif isinstance(state, dict | list):
        for inner in state.values() if isinstance(state, dict) else state:
            yield from _sources(inner)


def _digest(batch: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, jax.Array) and (is_key(leaf) or not leaf.is_fully_addressable):
            digest.update(str(leaf.shape).encode())  # No process has all of it.
        else:
            digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]
