"""From a model to a folder that transformers loads, one tensor at a time."""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshwright.distributed import agreement, watchdog
from meshwright.errors import Error, whole_number
from meshwright.models.hub import destination, drafts, files, tensors, uploads
from meshwright.models.hub.contents import Contents, Shapes, contents_of
from meshwright.models.hub.lineage import Mark
from meshwright.models.hub.variables import weight_type
from meshwright.storage.objects import ObjectPath
from meshwright.storage.places import Named, Place, locate
from meshwright.task import Task
from meshwright.training.trainer import Trainer

_SHARD_BYTES = 5 * 10**9


def save(
    model: Any,
    folder: str | os.PathLike[str],
    dtype: Any = None,
    *,
    shard_bytes: int = _SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Write a `GPT2`, `Llama` or `ResNet` as a Hugging Face folder, with any adapters merged in.

    A model from `load` takes its tokenizer and its other settings along. What is in the folder is
    replaced only once the new model is whole, and one with a weight that is not finite is refused.
    In a job of several processes, all call this, and the first writes.

    Args:
        model: A model, or a `Trainer` of one. Only one tensor at a time is gathered.
        folder: One that is absent or empty, the model's source, or its earlier export. It may be
            an address in `gs://` or `s3://`.
        dtype: The type to store the parameters in. By default, their own.
        shard_bytes: The most in one file, unless a single tensor is larger.
        overwrite: Accept any folder, and replace the model in it. Other files there stay.
    """
    export(model, folder, dtype, shard_bytes=shard_bytes, overwrite=overwrite)


@watchdog.excused()
def export(
    model: Any,
    folder: Named,
    dtype: Any = None,
    *,
    shard_bytes: int = _SHARD_BYTES,
    overwrite: bool = False,
    beside: Collection[Place] = (),
    amend: Callable[[Path], None] | None = None,
) -> None:
    """`save`, for a command that adds to the export.

    `beside` is as in `check_destination`. The first process calls `amend` with a folder that holds
    the new files, and what it writes there is put in place together with them.
    """
    if isinstance(model, Task):
        raise TypeError("save takes a model or a Trainer. For a task, pass mw.Trainer(task).")
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite must be True or False, not {overwrite!r}.")
    contents, folder = contents_of(model, weight_type(dtype)), locate(folder)
    limit = whole_number("shard_bytes", shard_bytes)
    limit = min(limit, uploads.SHARD_BYTES) if isinstance(folder, ObjectPath) else limit
    shards = _shards(contents.shapes, limit)
    destination.check(contents, folder, overwrite, beside)
    order = [name for shard in shards.values() for name in tensors.in_file_order(shard)]
    # The tensors of a stack's entries follow each other, and one gather serves them all.
    paths = (path for name in order for path in contents.paths(name))
    pending = [path for path, _ in itertools.groupby(paths)]

    def gather(path: str) -> np.ndarray:
        pending.remove(path)
        return contents.gather(path)

    with agreement.together():
        try:
            if jax.process_index() == 0:
                with destination.writing(folder), drafts.drafting(folder) as draft:
                    _write(draft, contents, shards, gather)
                    if amend is not None:
                        amend(draft)
                    stale = destination.replaced_files(contents, folder, overwrite, beside)
                    drafts.commit(draft, folder, stale)
        finally:
            # Gathering takes every process, even once the first has failed to write.
            for path in pending if jax.process_count() > 1 else ():
                contents.gather(path)
    if isinstance(model, Trainer) and model._job.folders:
        from meshwright.training.checkpoints.saving import note_export

        note_export(model._job)


def _shards(shapes: Shapes, limit: int) -> dict[str, Shapes]:
    groups: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        if tensors.nbytes(shape) > room:
            groups.append({})
            room = limit
        groups[-1][name] = shape
        room -= tensors.nbytes(shape)
    if len(groups) == 1:
        return {files.WEIGHTS: shapes}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}


def _write(
    draft: Path, contents: Contents, shards: dict[str, Shapes], gather: Callable[[str], np.ndarray]
) -> None:
    originals = [contents.origin.folder / n for n in files.COMPANIONS] if contents.origin else []
    companions = [path for path in originals if path.exists()]
    for path in companions:
        if path.is_dir():
            (draft / path.name).mkdir()
        for file in path.glob("*.jinja") if path.is_dir() else [path]:
            shutil.copyfile(file, draft / file.relative_to(path.parent))
    mark = Mark(contents.digest, next(iter(contents.signs), None), [p.name for p in companions])

    checked = functools.lru_cache(1)(lambda path, dtype: finite(path, gather(path), dtype))

    def fetch(name: str) -> np.ndarray:
        return contents.tensor(name, lambda path: checked(path, contents.shapes[name].dtype))

    for shard, shapes in shards.items():
        tensors.write(draft / shard, shapes, fetch, mark.metadata())
    if len(shards) > 1:
        files.write_json(draft / files.INDEX, _index(shards))
    files.write_json(draft / files.CONFIG, contents.settings())


def finite(path: str, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A variable in the type that it is stored in, unless it holds NaN or infinity there."""
    with np.errstate(over="ignore", invalid="ignore"):
        stored = array.astype(dtype, copy=False)
        if np.isfinite(stored).all():
            return stored
        if np.isfinite(array).all():
            raise Error(
                f"'{path}' has values too large for {dtype.name}, so nothing was exported. "
                f"Save it with dtype='{array.dtype.name}'."
            )
    raise Error(
        f"'{path}' holds NaN or infinity, so nothing was exported. "
        "Restore a checkpoint from before the training diverged."
    )


def _index(shards: dict[str, Shapes]) -> dict[str, Any]:
    size = sum(tensors.nbytes(shape) for shapes in shards.values() for shape in shapes.values())
    where = {name: shard for shard, shapes in shards.items() for name in shapes}
    return {"metadata": {"total_size": size}, "weight_map": where}
