"""Replacing the files of a model in a bucket, so that a kill leaves the old model or the new one.

It is the protocol of `drafts` without renaming. The files go to a hidden prefix, and a list that is
written last commits them there. Then they are written again, in their places.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from meshwright import disk
from meshwright.models.hub import files
from meshwright.storage import places
from meshwright.storage.lease import Lease, TakenError
from meshwright.storage.objects import ObjectPath

#: An object is sent in one request, from memory. S3 takes 5 GiB that way.
SHARD_BYTES, LARGEST_S3_OBJECT = 2 * 10**9, 5 * 2**30

_DRAFT, _LIST, _LOCK = ".export", ".files.json", ".export.lock"


@contextlib.contextmanager
def drafting(folder: ObjectPath) -> Iterator[Path]:
    """An empty folder on this host's disk, in which to write the files."""
    disk.cache_folder().mkdir(parents=True, exist_ok=True)
    with _leased(folder), tempfile.TemporaryDirectory(dir=disk.cache_folder()) as name:
        _finish(folder)
        yield Path(name)


def commit(draft: Path, folder: ObjectPath, stale: Collection[str]) -> None:
    """Upload a draft's files, and remove the `stale` files of the folder."""
    new = places.files(draft)
    for name in new:
        (folder / _DRAFT / name).write_bytes((draft / name).read_bytes())
    (folder / _DRAFT / _LIST).write_bytes(json.dumps([new, sorted(stale)]).encode())
    _put_in_place(folder, new, stale, lambda name: (draft / name).read_bytes())


def finish(folder: ObjectPath) -> None:
    """Complete an export that was killed after its files were committed."""
    if (folder / _DRAFT / _LIST).is_file():
        with _leased(folder):
            _finish(folder)


def check_writable(folder: ObjectPath) -> None:
    (folder / f"{_DRAFT}.trial").write_bytes(b"")
    (folder / f"{_DRAFT}.trial").unlink()


def _finish(folder: ObjectPath) -> None:
    if (folder / _DRAFT / _LIST).is_file():
        new, stale = json.loads((folder / _DRAFT / _LIST).read_bytes())
        _put_in_place(folder, new, stale, lambda name: (folder / _DRAFT / name).read_bytes())
    places.remove(folder / _DRAFT)


def _put_in_place(
    folder: ObjectPath, new: Sequence[str], stale: Collection[str], read: Callable[[str], bytes]
) -> None:
    """Each step may be repeated."""
    last = next(name for name in files.FIRST_READ if name in new)
    (folder / last).unlink()
    replaced = {*stale, *(name.partition("/")[0] for name in new)}
    for name in folder.files():
        if name.partition("/")[0] in replaced and name not in new:
            (folder / name).unlink()
    for name in sorted(new, key=last.__eq__):
        (folder / name).write_bytes(read(name))
    (folder / _DRAFT / _LIST).unlink()
    places.remove(folder / _DRAFT)


@contextlib.contextmanager
def _leased(folder: ObjectPath) -> Iterator[None]:
    """Wait for any other export to `folder`."""
    lease = None
    while lease is None:
        with contextlib.suppress(TakenError):
            lease = Lease(folder / _LOCK)
    try:
        yield
    finally:
        lease.release()
