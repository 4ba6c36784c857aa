"""Replacing the files of a model's folder, so that a kill leaves the old model or the new one.

The new files are written to a hidden draft in the folder. Renaming the draft commits them, and they
are then moved into place. `config.json` is taken away first and put back last, so that no library
loads a mix. Whoever next loads or saves the folder finishes a move that was cut short.
"""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from meshwright import disk
from meshwright.errors import Error
from meshwright.models.hub import files, uploads
from meshwright.storage.objects import ObjectPath
from meshwright.storage.places import Place

_PREFIX = ".saving-"
# The second form is that of `disk.replacing`.
_ABANDONED = re.compile(rf"{re.escape(_PREFIX)}\w+|\.[0-9a-f]{{32}}\.draft")
_COMMITTED = ".committed-export"
# In a draft, the list of the folder's files that go when it is moved into place.
_STALE = ".stale.json"


def drafting(folder: Place) -> contextlib.AbstractContextManager[Path]:
    """An empty draft for `folder`. Unless the block commits it, the folder is left as it was."""
    return uploads.drafting(folder) if isinstance(folder, ObjectPath) else _drafting(folder)


@contextlib.contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    absent = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _move_into_place(folder)
            for old in [path for path in folder.iterdir() if _ABANDONED.fullmatch(path.name)]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name:
                yield Path(name)
    except BaseException:
        with contextlib.suppress(OSError):
            for path in absent:
                path.rmdir()
        raise


def commit(draft: Path, folder: Place, stale: Collection[str]) -> None:
    """Move a draft's files into its folder, and remove the `stale` files there."""
    if isinstance(folder, ObjectPath):
        uploads.commit(draft, folder, stale)
        return
    files.write_json(draft / _STALE, {"files": sorted(set(stale) - set(os.listdir(draft)))})
    for path in filter(Path.is_file, draft.rglob("*")):
        disk.flush(path)
    with contextlib.suppress(OSError):  # Another user of the folder may have to finish the move.
        shutil.copymode(draft.parent, draft)
    draft.rename(draft.with_name(_COMMITTED))
    _move_into_place(draft.parent)


def finish(folder: Place) -> None:
    """Complete an export to `folder` that was killed after its files were written."""
    try:
        if isinstance(folder, ObjectPath):
            uploads.finish(folder)
        elif os.path.isdir(folder / _COMMITTED):
            with _locked(folder):
                _move_into_place(folder)
    except OSError as error:
        if isinstance(folder, ObjectPath):
            raise Error(
                f"'{folder}' cannot be read, or an export to it completed: {error.strerror}. "
                "Check the address and the credentials."
            ) from None
        raise Error(
            f"An export to '{folder}' was cut short, and cannot be completed: {error.strerror}. "
            "Make the folder writable, or use a copy of it."
        ) from None


def _move_into_place(folder: Path) -> None:
    """Each step may be repeated. Renaming leaves the old bytes to a model that still maps them."""
    draft = folder / _COMMITTED
    if draft.is_symlink() or not draft.is_dir():
        return
    for last in (name for name in files.FIRST_READ if (draft / name).exists()):
        stale = files.read_json(draft / _STALE).get("files", ())
        (folder / last).unlink(missing_ok=True)
        new = sorted(set(os.listdir(draft)) - {_STALE, last})
        for path in list(folder.iterdir()):
            if path.name in (*stale, *new) and path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name in stale or (path.name in new and path.is_dir()):
                path.unlink()
        for name in [*new, last]:
            (draft / name).replace(folder / name)
    shutil.rmtree(draft)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for any other export to `folder`. A process that dies gives up its lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems lock no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
