"""Copies of a bucket's objects in the cache, for readers that need files."""

import errno
from collections.abc import Callable
from pathlib import Path

from meshwright import disk
from meshwright.storage import places
from meshwright.storage.objects import ObjectPath
from meshwright.storage.places import Place
from meshwright.storage.retries import kind_of


def path_of(place: Place) -> Path:
    """Where the copy is kept, whether or not it has been made. A file on a disk needs none."""
    return place if isinstance(place, Path) else _cached("objects", place)


def original(path: Path) -> Place:
    """The reverse of `path_of`."""
    if not path.is_relative_to(root := disk.cache_folder().resolve() / "objects"):
        return path
    scheme, bucket, *parts = path.relative_to(root).parts
    return ObjectPath(scheme, bucket, tuple(parts))


def local(place: Place, wanted: Callable[[str], bool] = lambda _: True) -> Path:
    """A file or folder on a disk with the contents of `place`. Only what has changed is fetched.

    Of a folder, the files whose names are `wanted` are fetched, but no hidden ones.
    """
    if isinstance(place, Path):
        return place
    try:
        with disk.locked(_cached("locks", ObjectPath(place.scheme, place.bucket))):
            is_file = place.is_file()
            inside = [] if is_file else place.files()
            if not (is_file or inside):
                raise FileNotFoundError(errno.ENOENT, "there is no such object or folder")
            _forget(place, inside)
            shown = (x for x in inside if not any(part[:1] in "." for part in x.split("/")))
            places.each(_fetch, [place / x for x in shown if wanted(x)] if inside else [place])
            if inside:
                path_of(place).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise kind_of(error)(
            f"'{place}' cannot be copied to '{path_of(place)}': {error.strerror}. Check the "
            "address and the credentials, and that MESHWRIGHT_CACHE has room for it."
        ) from None
    return path_of(place)


def _cached(kind: str, place: ObjectPath) -> Path:
    return disk.cache_folder().resolve().joinpath(kind, place.scheme, place.bucket, *place.parts)


def _forget(place: ObjectPath, inside: list[str]) -> None:
    """Remove the copies of objects that are gone, and the folders that this leaves empty."""
    kept = set(inside)
    for root in (path_of(place), _cached("generations", place)):
        for path in sorted([root, *root.rglob("*")], reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
            elif path.is_file() and path.relative_to(root).as_posix() not in (kept or {"."}):
                path.unlink()


def _fetch(file: ObjectPath) -> None:
    copy, note, generation = path_of(file), _cached("generations", file), file.generation()
    if copy.is_file() and note.is_file() and note.read_bytes() == generation:
        return
    note.unlink(missing_ok=True)
    with disk.replacing(copy) as stream:
        stream.writelines(file.blocks())
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(generation or b"")
