"""Host-level all-gather and broadcast of small objects, so that all processes take one branch.

Every process must make the same calls in the same order, from its main thread.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.distributed import watchdog
from meshwright.errors import Error, OutageError
from meshwright.sharding.placement import gathered

# Most messages fit in this, and take one collective.
_SHORT_BYTES = 128
_HEADER_BYTES = 4
_BARRIER_MILLISECONDS = 2 * 3600 * 1000


def exchange(value: Any) -> list[Any]:
    """Each process's `value`, in their order. It travels as JSON."""
    return post(value)()


@watchdog.watching()
def post(value: Any) -> Callable[[], list[Any]]:
    """Start an `exchange`. It queues on the devices, and the function returned waits for it."""
    if jax.process_count() == 1:
        return lambda: [value]
    text = json.dumps(value).encode()
    message = len(text).to_bytes(_HEADER_BYTES) + text
    short = _gather(message, _SHORT_BYTES)

    @watchdog.watching()
    def receive() -> list[Any]:
        rows = _rows(short)
        ends = [_HEADER_BYTES + int.from_bytes(row[:_HEADER_BYTES]) for row in rows]
        if max(ends) > _SHORT_BYTES:  # Each width costs a compilation.
            rows = _rows(_gather(message, 2 ** max(ends).bit_length()))
        return [json.loads(row[_HEADER_BYTES:end]) for row, end in zip(rows, ends, strict=True)]

    return receive


def from_first(value: Any) -> Any:
    """The first process's `value`."""
    return exchange(value if jax.process_index() == 0 else None)[0]


@contextlib.contextmanager
def together(kind: type[Error] = Error) -> Iterator[None]:
    """If the block raises `Error` on any process, raise it on all: as `kind`, if it is one."""
    failure = None
    try:
        yield
    except Error as error:
        failure = error
    kinds = [kind, OutageError, Error] if kind is not Error else [OutageError, Error]
    own = failure and [str(failure), [isinstance(failure, each) for each in kinds].index(True)]
    # The first process may only have noticed that another failed.
    for told in list(filter(None, exchange(own)))[-1:]:
        raise failure if failure and told == own else kinds[told[1]](told[0])


def barrier(name: str) -> None:
    """Wait for every process. It uses no device, so any thread may call it."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost  # JAX has no public way to its coordinator.

        multihost.get_barrier_sync_fn()(key=name, timeout_ms=_BARRIER_MILLISECONDS)


def require_same(facts: Mapping[str, object], advice: str) -> None:
    """Raise `Error` on every process unless each fact reads the same on all."""
    if jax.process_count() == 1:
        return
    texts = {name: str(fact) for name, fact in facts.items()}
    if (
        len(set(exchange(hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest())))
        == 1
    ):
        return
    first, *others = exchange(texts)
    index, other = next((i, each) for i, each in enumerate(others, 1) if each != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    raise Error(
        f"The processes disagree on {name}: process 0 has {first.get(name, 'none')}, and "
        f"process {index} has {other.get(name, 'none')}.\n{advice}"
    )


def _gather(message: bytes, width: int) -> jax.Array:
    row = np.frombuffer(message[:width].ljust(width, b"\0"), np.uint8)[None]
    layout = _by_process()
    rows = jax.make_array_from_callback((layout.num_devices, width), layout, lambda _: row)
    return gathered(rows)


def _rows(array: jax.Array) -> list[bytes]:
    return [row.tobytes() for row in np.asarray(array)]


@functools.cache
def _by_process() -> NamedSharding:
    """A row on one device of each process."""
    firsts = [jax.local_devices(index)[0] for index in range(jax.process_count())]
    return NamedSharding(Mesh(np.array(firsts), ("process",)), P("process"))
