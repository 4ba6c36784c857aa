"""Whether an export may go into a folder, and which of the files there it replaces."""

import contextlib
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshwright.distributed import agreement
from meshwright.errors import Error, listing
from meshwright.models.hub import download, drafts, files, lineage, tensors, uploads
from meshwright.models.hub.contents import Contents, contents_of
from meshwright.models.hub.lineage import Mark
from meshwright.models.hub.loading import read_tensors
from meshwright.storage import mirror, places
from meshwright.storage.objects import ObjectPath
from meshwright.storage.places import Named, Place

Tensors = Mapping[str, np.ndarray]

# In every format that transformers has read: a library could prefer any of them to ours.
_WEIGHTS = re.compile(
    r"(pytorch_|tf_|flax_)?model(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?"
)
# With these, transformers would apply another model's adapter to ours.
ADAPTER = ("adapter_config.json", "adapter_model.bin", "adapter_model.safetensors")


def check_destination(
    model: Any,
    folder: Named,
    overwrite: bool = False,
    beside: Collection[Place] = (),
) -> None:
    """Raise `Error` on every process unless `model` could be exported to `folder`.

    Args:
        model: A `Task`, a `Trainer` or a model. Before training, give the task: a model that was
            built, and holds shapes for arrays, can be recognised only by its configuration.
        folder: Nothing is written there.
        overwrite: Whether another model there may be replaced.
        beside: Where the same run writes other things. They do not make the folder another's.
    """
    check(contents_of(model), places.locate(folder), overwrite, beside)


def check(contents: Contents, folder: Place, overwrite: bool, beside: Collection[Place]) -> None:
    """`check_destination`, for a model that has been read."""
    if isinstance(folder, ObjectPath) and folder.scheme == "s3":
        for name, shape in contents.shapes.items():
            if tensors.nbytes(shape) > uploads.LARGEST_S3_OBJECT:
                raise Error(
                    f"'{name}' takes over the 5 GiB that one upload to S3 can have. Export to a "
                    "disk and copy that folder, or give a narrower dtype."
                )
    with agreement.together(), writing(folder):
        if jax.process_index() == 0:
            check_writable(folder)
            if folder.exists():
                drafts.finish(folder)
                replaced_files(contents, folder, overwrite, beside)


def check_writable(folder: Place) -> None:
    """Raise unless `folder` can be written, or made."""
    if isinstance(folder, ObjectPath):
        uploads.check_writable(folder)
        return
    if re.fullmatch(r".*/models--[^/]+/snapshots/.+", folder.resolve().as_posix()):
        raise Error(
            f"'{folder}' is in the cache of the Hugging Face Hub, where the export would "
            "pass for the published model. Export to a folder of your own."
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    tempfile.TemporaryFile(dir=existing).close()


@contextlib.contextmanager
def writing(folder: Place) -> Iterator[None]:
    """Turn a failure of the file system into an `Error`."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot export to '{folder}': {error.strerror or error}. "
            "Choose a folder that can be written."
        ) from None


def replaced_files(
    contents: Contents, folder: Place, overwrite: bool, beside: Collection[Place]
) -> set[str]:
    """The files in `folder` that must not outlast the export. Raises if they are not its own."""
    names = {name for name in places.names(folder) if not name.startswith(".")}
    weights = set(filter(_WEIGHTS.fullmatch, names))
    with contextlib.suppress(Error):
        weights |= names.intersection(files.shard_names(download.local(folder, [files.INDEX])))
    of_a_model = weights | names.intersection([files.CONFIG, *files.COMPANIONS, *ADAPTER])
    if folders := sorted(
        name for name in of_a_model - {files.TEMPLATES} if (folder / name).is_dir()
    ):
        raise Error(f"'{folder}' holds a folder named {listing(folders)}. Move it away.")
    others = {name for name in names - of_a_model if not is_beside(folder / name, beside)}
    if overwrite or not (of_a_model or others):
        return of_a_model
    copy = download.local(folder)
    try:
        stored = read_tensors(contents.form, copy)
    except Error:
        stored = {}
    mark = Mark.of(copy) if stored else None
    source = contents.source
    if source and source.folder == copy.resolve():
        untouched = lineage.digest(stored) == source.digest if weights else not source.digest
        if untouched:
            return of_a_model.difference(ADAPTER)
    if stored and _is_earlier_export(contents, copy, stored, mark):
        # A tokenizer that the user added stays, and so does the last copy of a lost source's.
        lost = contents.origin is not None and not contents.origin.folder.exists()
        return weights | (of_a_model.intersection(mark.companions) if mark and not lost else set())
    raise Error(
        f"'{folder}' holds {listing(sorted(of_a_model or others))}, and is neither this model's "
        "source nor its earlier export. Choose an empty folder, or pass overwrite=True "
        "(--overwrite on the command line) to replace any model there."
    )


def is_beside(entry: Place, outputs: Collection[Place]) -> bool:
    own, *paths = (mirror.path_of(places.locate(x)).resolve() for x in (entry, *outputs))
    return any(path.is_relative_to(own) or path == own.parent for path in paths)


def _is_earlier_export(
    contents: Contents, folder: Path, stored: Tensors, mark: Mark | None
) -> bool:
    if mark and (mark.source or contents.digest):
        return mark.source == contents.digest
    form = contents.form
    try:
        settings = files.read_json(folder / files.CONFIG)
        if form.read(settings) != form.read(contents.settings()):
            return False
    except (Error, TypeError):
        return False
    # Version 0.1 wrote no mark. It did write both these keys, where transformers writes one.
    if not mark and not {"dtype", "torch_dtype"} <= settings.keys():
        return False
    if contents.source and contents.digest:
        return _descends(contents, folder, stored, contents.source.folder)
    if not contents.signs:
        return mark is not None
    theirs = [_signs(stored, stored), *([mark.signs] if mark and mark.signs else [])]
    return any(lineage.related(ours, other) for ours in contents.signs for other in theirs)


def _descends(contents: Contents, folder: Path, stored: Tensors, source: Path) -> bool:
    """Whether `folder` was written after `source`, with weights that were trained from its."""
    try:
        original = read_tensors(contents.form, source)
        written, before = ((path / files.CONFIG).stat().st_mtime_ns for path in (folder, source))
    except (Error, OSError):
        return False
    both = {n: x for n, x in stored.items() if n in original and original[n].shape == x.shape}
    return written > before and lineage.related(_signs(both, stored), _signs(both, original))


def _signs(chosen: Tensors, stored: Tensors) -> str:
    names = lineage.smallest_matrices({name: array.shape for name, array in chosen.items()})
    return lineage.signs(stored[name] for name in names)
