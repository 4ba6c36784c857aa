"""Batches on their way to the devices: checked, digested, placed, and read ahead by a thread."""

import collections
import concurrent.futures
import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshwright.distributed import watchdog
from meshwright.distributed.agreement import require_same
from meshwright.runtime.engine import Engine, Placed
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.lazy import LazyRows
from meshwright.sharding.placement import is_key
from meshwright.training.position import Position, Reader

_SAMPLE = 2**18

BatchArray = jax.Array | np.ndarray | LazyRows


@dataclasses.dataclass(frozen=True)
class Incoming:
    """A checked batch. Any thread may make one, and the main thread calls `placed`."""

    shape: BatchShape
    facts: dict[str, str]
    """What the processes compare, by name. It is empty in a job of one process."""
    placed: Callable[[], Placed]
    on_mesh: bool
    """Whether it came in arrays on several devices, and so perhaps from a program on those."""

    @classmethod
    def unplaced(
        cls, engine: Engine, shape: BatchShape, leaves: Sequence[BatchArray]
    ) -> "Incoming":
        facts = _facts(shape, leaves) if jax.process_count() > 1 else {}
        on_mesh = any(isinstance(x, jax.Array) and x.sharding.num_devices > 1 for x in leaves)
        return cls(shape, facts, lambda: engine.place(shape, leaves), on_mesh)

    @classmethod
    def of(cls, engine: Engine, shape: BatchShape, leaves: Sequence[BatchArray]) -> "Incoming":
        """Start placing it, unless that could launch a program on several devices."""
        batch = cls.unplaced(engine, shape, leaves)
        if batch.on_mesh or any(map(is_key, shape.leaves)):
            return batch
        placed = batch.placed()
        return dataclasses.replace(batch, placed=lambda: placed)

    @property
    def digest(self) -> int:
        return zlib.crc32(repr(sorted(self.facts.items())).encode())

    def require_same(self) -> None:
        """Raise `Error` on every process if they have different batches."""
        require_same(
            self.facts,
            "Every process must pass the same whole batches in the same order, so seed any "
            "shuffling. To have each read only its own rows, join them with "
            "jax.make_array_from_process_local_data.",
        )


Item = tuple[Incoming, Position]
"""A batch, and the position after it."""


class Feed:
    """A reader's batches. What was read ahead and not trained on stays here for the next `fit`.

    Devices must get their programs in one order, so only the caller's thread launches any on a
    mesh. It reads the first batch itself, and all if they come in arrays on several devices.
    """

    def __init__(self, reader: Reader, receive: Callable[[Any], Incoming]) -> None:
        self.reader, self._receive = reader, receive
        self._queue: collections.deque[concurrent.futures.Future[Item | None]] = collections.deque()
        self._thread: concurrent.futures.ThreadPoolExecutor | None = None
        self._reads_ahead: bool | None = None

    def take(self, ahead: int) -> Item | None:
        """The next item, while another thread reads the `ahead` after it. Errors come in turn."""
        with watchdog.watching(watchdog.DATA):
            self._read_ahead(ahead and ahead + 1)
            item = self._queue.popleft().result() if self._queue else self._read()
        if item is not None:
            self._reads_ahead = self._reads_ahead is not False and not item[0].on_mesh
            self._read_ahead(ahead)
        return item

    def _read_ahead(self, count: int) -> None:
        while self._reads_ahead and len(self._queue) < count:
            self._thread = self._thread or concurrent.futures.ThreadPoolExecutor(
                1, thread_name_prefix=watchdog.DATA_THREAD
            )
            self._queue.append(self._thread.submit(self._read))

    def pause(self, unused: Sequence[Item]) -> None:
        """Read no further, and take back items that were not trained on."""
        for future in reversed(self._queue):
            future.cancel()
        self._queue = collections.deque(each for each in self._queue if not each.cancelled())
        for item in reversed(unused):
            self._queue.appendleft(concurrent.futures.Future())
            self._queue[0].set_result(item)

    def _read(self) -> Item | None:
        found = next(self.reader, None)
        if found is None:
            return None
        batch = self._receive(found[0])
        if batch.facts and any(isinstance(leaf, LazyRows) for leaf in jax.tree.leaves(found[0])):
            # Rows with the same numbers are the same only in the same data.
            batch = dataclasses.replace(batch, facts={**self.reader.facts, **batch.facts})
        return batch, found[1]


def is_global(array: BatchArray) -> bool:
    """Whether an array spans processes."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _facts(shape: BatchShape, leaves: Sequence[BatchArray]) -> dict[str, str]:
    return {
        f"the batch's '{leaf.path}'" if leaf.path else "the batch": (
            f"{leaf.dtype}{list(leaf.shape)}{_contents(array)}"
        )
        for leaf, array in zip(shape.leaves, leaves, strict=True)
    }


def _contents(array: BatchArray) -> str:
    if is_global(array):
        return ""
    if isinstance(array, LazyRows):  # No process reads all of it.
        array = array.numbers
    elif isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    flat = np.asarray(array).reshape(-1)
    # An odd stride does not fall on the same column of every row.
    return f" with the checksum {zlib.crc32(flat[:: flat.size // _SAMPLE | 1].tobytes()):08x}"
