"""Blocks of arrays to an Orbax PyTree checkpoint, and back, through TensorStore.

Orbax's own handlers take only arrays that span every process in one even layout, which a pipeline's
do not, and cannot reach S3 without further packages. What is written here is what they would write
of whole arrays. Nothing here waits for another process.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorstore as ts

from meshwright.sharding.layouts import Shape
from meshwright.storage import objects, places
from meshwright.storage.places import Place
from meshwright.storage.retries import retrying
from meshwright.training.checkpoints.shards import Blocks, Box, Name, Shards

T = TypeVar("T")

# A reader loads whole chunks, so this bounds what it reads beyond the edge of its own block.
_CHUNK_BYTES = 8 * 2**20
# TensorStore copies what it writes or reads, so it gets this share of a process's bytes at a time.
_SHARE_AT_ONCE, _MOST_BYTES_AT_ONCE = 1 / 32, 2**30
# The arrays that are open together. With all of them, each would take longer the more there are.
_ARRAYS_AT_ONCE = 256
_OWN = "ocdbt.process_"
_CACHE = "cache_pool#index"
# As Orbax sets them, but for smaller files, of which several are sent at once.
_WRITING: dict[str, Any] = {
    "config": {
        "max_inline_value_bytes": 1024,
        "max_decoded_node_bytes": 100_000_000,
        "manifest_kind": "single",
    },
    "assume_config": True,
    "target_data_file_size": 64 * 2**20,
}


@dataclasses.dataclass(frozen=True)
class _Part:
    """Whole chunks of an array, or with no box, just its description."""

    name: Name
    box: Box | None = None
    values: Any = None


def write(folder: Place, arrays: Mapping[Name, Shards], process: int) -> str:
    """Write this process's blocks, and return the name of the folder with them and nothing else."""
    own = f"{_OWN}{process}"
    parts = [part for name, array in arrays.items() for part in _parts(name, array)]
    for batch in _batches(parts, [0 if x.values is None else x.values.nbytes for x in parts]):
        retrying(functools.partial(_commit, folder / own, arrays, batch), places.bucket_of(folder))
    return own if parts else ""


def merge(folder: Place, names: Iterable[Name]) -> None:
    """Index what every process wrote. One process calls this, once all have finished."""
    owners = [name for name in places.names(folder) if name.startswith(_OWN)]

    def index() -> None:
        whole, transaction = _database(folder, **_WRITING), ts.Transaction(atomic=True)
        # Only a database that lies below another is taken in without copying its values.
        own = [_database(folder / name, whole) for name in owners]
        target = whole.store.with_transaction(transaction)
        for copy in [each.store.experimental_copy_range_to(target) for each in own]:
            copy.result()
        transaction.commit_sync()

    retrying(index, places.bucket_of(folder))
    places.write(folder / "_METADATA", json.dumps(_tree_metadata(names)).encode())


def read(folder: Place, boxes: Mapping[Name, Collection[Box]]) -> dict[Name, Blocks]:
    """Read these blocks."""
    wanted = [(name, box) for name, own in boxes.items() for box in own]
    found: dict[Name, Blocks] = {name: {} for name in boxes}
    database = retrying(lambda: _database(folder), places.bucket_of(folder))

    def fetch(batch: Sequence[tuple[Name, Box]]) -> None:
        opened = {name: _array(database, name) for name in dict.fromkeys(x for x, _ in batch)}
        reads = [opened[name].result()[_index(box)].read() for name, box in batch]
        for (name, box), future in zip(batch, reads, strict=True):
            found[name][box] = future.result()

    # The types are not known yet, and most have four bytes.
    for batch in _batches(wanted, [4 * math.prod(b - a for a, b in box) for _, box in wanted]):
        retrying(functools.partial(fetch, batch), places.bucket_of(folder))
    return found


def read_whole(folder: Place, name: Name) -> np.ndarray:
    """One array, with no look at the others."""
    return retrying(
        lambda: np.asarray(_array(_database(folder), name).result().read().result()),
        places.bucket_of(folder),
    )


@dataclasses.dataclass(frozen=True)
class _Database:
    store: ts.KvStore
    context: ts.Context


def _database(folder: Place, beside: _Database | None = None, **options: Any) -> _Database:
    """A folder's OCDBT database, with a cache of its index that no earlier contents have used."""
    cache = {_CACHE: {"total_bytes_limit": 100_000_000}}
    context = beside.context if beside else ts.Context(cache, parent=objects.context())
    spec = {"driver": "ocdbt", "base": places.kvstore(folder), "cache_pool": _CACHE, **options}
    return _Database(ts.KvStore.open(spec, context=context).result(), context)


def _array(
    database: _Database, name: Name, metadata: Mapping[str, Any] | None = None, **options: Any
) -> "ts.Future[ts.TensorStore]":
    spec: dict[str, Any] = {"driver": "zarr", "store_data_equal_to_fill_value": True}
    # A chunk that is missing must not read as zeros.
    spec |= {"metadata": metadata} if metadata else {"fill_missing_data_reads": False}
    place = database.store + f"{'.'.join(name)}/"
    options |= {"open": True, "recheck_cached": False, "context": database.context}
    return ts.open(spec, kvstore=place, **options)


def _commit(folder: Place, arrays: Mapping[Name, Shards], parts: Sequence[_Part]) -> None:
    """One transaction packs many blocks into a few large files."""
    database, transaction = _database(folder, **_WRITING), ts.Transaction(atomic=True)
    with contextlib.ExitStack() as stack:
        stack.callback(transaction.abort)
        opened = {}
        for name in dict.fromkeys(part.name for part in parts):
            array = arrays[name]
            # Weights hardly compress, and the time is better left to training.
            metadata = {"shape": array.shape, "chunks": _chunk(array), "compressor": None}
            options = {"create": True, "dtype": array.dtype, "transaction": transaction}
            opened[name] = _array(database, name, metadata, **options)
        stored = {name: future.result() for name, future in opened.items()}
        writes = [
            stored[x.name][_index(x.box)].write(
                x.values, can_reference_source_data_indefinitely=True
            )
            for x in parts
            if x.box is not None
        ]
        for each in writes:
            each.result()
        stack.pop_all()
    transaction.commit_sync()


def _chunk(array: Shards) -> Shape:
    """The shape of the stored chunks, of which none lies in two blocks."""
    chunk = list(array.tile)
    for dim, (size, whole) in enumerate(zip(array.tile, array.shape, strict=True)):
        pieces = min(-(-math.prod(chunk) * array.dtype.itemsize // _CHUNK_BYTES), size)
        if size < whole:  # If it has no divisor nearby, a later dim is cut.
            pieces = next((n for n in range(pieces, 16 * pieces) if size % n == 0), 1)
        chunk[dim] = -(-size // pieces)
    return tuple(chunk)


def _parts(name: Name, array: Shards) -> Iterator[_Part]:
    chunk = _chunk(array)
    if not array.blocks:
        yield _Part(name)
    for box, block in array.blocks.items():
        spans = (
            [(at, min(at + size, stop)) for at in range(start, stop, size)]
            for (start, stop), size in zip(box, chunk, strict=True)
        )
        for own in itertools.product(*spans):
            inside = tuple((a - at, b - at) for (a, b), (at, _) in zip(own, box, strict=True))
            yield _Part(name, own, block[_index(inside)] if inside else block)


def _batches(items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
    limit = min(max(sum(sizes) * _SHARE_AT_ONCE, _CHUNK_BYTES), _MOST_BYTES_AT_ONCE)
    batch: list[T] = []
    taken = 0
    for item, size in zip(items, sizes, strict=True):
        if batch and (taken + size > limit or len(batch) == _ARRAYS_AT_ONCE):
            yield batch
            batch, taken = [], 0
        batch.append(item)
        taken += size
    if batch:
        yield batch


def _tree_metadata(names: Iterable[Name]) -> dict[str, Any]:
    """What tells Orbax that these are NumPy arrays in nested dictionaries."""
    tree = {
        str(name): {
            "key_metadata": [{"key": key, "key_type": 2} for key in name],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in names
    }
    options = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return {"tree_metadata": tree, **options, "custom_metadata": None}


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)
