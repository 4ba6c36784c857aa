"""The adapter to Orbax: blocks of arrays to a PyTree checkpoint, and back.

Orbax's own array handler takes only arrays that span every process in one even layout, which a
pipeline's do not. So we give it a handler for blocks. What it writes is an ordinary checkpoint of
whole arrays. Nothing here waits for another process, except `barrier`.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from meshwright.training.checkpoints.shards import Blocks, Box, Name, Shards

T = TypeVar("T")

# A reader loads whole chunks, so this bounds what it reads beyond the edge of its own block.
_CHUNK_BYTES = 8 * 2**20
# The arrays that are open together. With all of them, each would take longer the more there are.
_AT_ONCE = 256
_BARRIER_MILLISECONDS = 2 * 3600 * 1000


def write(folder: Path, arrays: Mapping[Name, Shards]) -> Path:
    """Write this process's blocks, and return the folder that holds them and nothing else."""
    folder.mkdir(exist_ok=True)
    _handler().save(folder, args=ocp.args.PyTreeSave(_nested(arrays)))
    return folder / f"ocdbt.process_{jax.process_index()}"


def merge(folder: Path, names: Iterable[Name]) -> None:
    """Index what every process wrote. One process calls this, once all have finished."""
    # Given its own kind of path, Orbax would take a `[` in the folder's name for a pattern.
    _handler().finalize(folder)
    read(folder, dict.fromkeys(names, ()))  # If it found nothing to index, it only logged that.


def read(folder: Path, boxes: Mapping[Name, Collection[Box]]) -> dict[Name, Blocks]:
    """Read these blocks. `boxes` names every array."""
    wishes = _nested({name: _Wish(Shards, boxes=tuple(each)) for name, each in boxes.items()})
    tree = _handler().restore(folder, args=ocp.args.PyTreeRestore(restore_args=wishes))
    return {(kind, path): tree[kind][path].blocks for kind, path in boxes}


def read_whole(folder: Path, name: Name) -> np.ndarray:
    """One array, with no look at the others."""
    base = {"driver": "file", "path": f"{folder}/"}
    place = {"driver": "ocdbt", "base": base, "path": f"{'.'.join(name)}/"}
    return np.asarray(ts.open({"driver": "zarr", "kvstore": place}).result().read().result())


def barrier(name: str) -> None:
    """Wait for every process. It uses no device, so any thread may call it."""
    ocp.multihost.get_barrier_sync_fn()(key=name, timeout_ms=_BARRIER_MILLISECONDS)


@dataclasses.dataclass
class _Wish(ocp.RestoreArgs):  # type: ignore[misc]
    boxes: Sequence[Box] = ()


class _BlockHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """It keeps its parent's name for the type, so that plain Orbax restores NumPy arrays."""

    async def serialize(self, values: Sequence[Shards], infos: Any, args: Any = None) -> list[Any]:
        # One transaction packs all the blocks into a few large files.
        transaction = ts.Transaction(atomic=True)
        for batch in _in_batches(values, infos):
            opened = [(array, _create(array, info, transaction)) for array, info in batch]
            parts = (
                (stored.result()[_index(box)], block)
                for array, stored in opened
                for box, block in array.blocks.items()
            )
            writes = [to.write(x, can_reference_source_data_indefinitely=True) for to, x in parts]
            for each in writes:
                each.result()
        await transaction.commit_async()
        return []

    async def deserialize(self, infos: Any, args: Any = None) -> list[Shards]:
        found = []
        for batch in _in_batches(args, infos):
            opened = [future.result() for future in [_open(info) for _, info in batch]]
            reads = [
                {box: stored[_index(box)].read() for box in wish.boxes}
                for stored, (wish, _) in zip(opened, batch, strict=True)
            ]
            for stored, futures in zip(opened, reads, strict=True):
                blocks = {box: future.result() for box, future in futures.items()}
                found.append(Shards(stored.shape, stored.dtype.numpy_dtype, stored.shape, blocks))
        return found

    def memory_size(self, values: Sequence[Shards]) -> list[tuple[int, int]]:
        sizes = (sum(block.nbytes for block in value.blocks.values()) for value in values)
        return [(size, size) for size in sizes]


def _in_batches(arrays: Sequence[T], infos: Sequence[Any]) -> Iterator[list[tuple[T, Any]]]:
    pairs = list(zip(arrays, infos, strict=True))
    return (pairs[start : start + _AT_ONCE] for start in range(0, len(pairs), _AT_ONCE))


def _create(array: Shards, info: Any, transaction: ts.Transaction) -> "ts.Future[ts.TensorStore]":
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=array.shape,
        local_shape=array.tile,
        dtype=array.dtype,
        process_index=jax.process_index(),
        arg=ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES),
    )
    # Some releases of Orbax leave the type out of the spec.
    options = {"dtype": array.dtype, "context": info.ts_context, "transaction": transaction}
    return ts.open(ts.Spec(spec), create=True, open=True, **options)


def _open(info: Any) -> "ts.Future[ts.TensorStore]":
    spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)
    return ts.open(ts.Spec(spec), open=True, context=info.ts_context)


def _handler() -> Any:
    unused = jax.Array, ocp.type_handlers.ArrayHandler()  # Orbax logs a warning without it.
    registry = ocp.type_handlers.create_type_handler_registry((Shards, _BlockHandler()), unused)
    # Weights hardly compress, and the time is better left to training.
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def _nested(by_name: Mapping[Name, Any]) -> dict[str, dict[str, Any]]:
    tree: dict[str, dict[str, Any]] = {}
    for (kind, path), value in by_name.items():
        tree.setdefault(kind, {})[path] = value
    return tree
