"""A file or folder on a disk or in a bucket, and what is done to either alike."""

import concurrent.futures
import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from meshwright import disk
from meshwright.errors import Error
from meshwright.storage.objects import DRIVERS, ObjectPath
from meshwright.storage.retries import retrying

T = TypeVar("T")
U = TypeVar("U")

Place = Path | ObjectPath
Named = str | os.PathLike[str] | ObjectPath
"""A place as a user gives it."""

# `Path` makes one slash of two.
_ADDRESS = re.compile(rf"({'|'.join(DRIVERS)}):/+([^/]*)(.*)", re.DOTALL | re.IGNORECASE)
_AT_ONCE = 8
_SHOW_SECONDS, _LOOK_SECONDS = 5.0, 0.25


def locate(name: Named) -> Place:
    """The place that a path, or an address such as `s3://bucket/run`, stands for."""
    if isinstance(name, ObjectPath):
        return name
    text = os.fspath(name)
    if found := _ADDRESS.fullmatch(text):
        place = ObjectPath(found[1].lower(), found[2]) / found[3]
        if not re.fullmatch(r"\w[\w.-]*", place.bucket) or {".", ".."} & set(place.parts):
            raise Error(
                f"'{text}' is no address in a bucket. Write it as {place.scheme}://bucket/folder, "
                "with no '.' or '..' for a folder."
            )
        return place
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        raise Error(f"'{text}' cannot be opened. Give a path, or an address in gs:// or s3://.")
    return Path(text).expanduser()


def on_disk(name: Named, what: str) -> Path:
    """The path of something that cannot be in a bucket."""
    if isinstance(place := locate(name), ObjectPath):
        raise Error(f"{what} cannot be in a bucket. Give a path on a disk in place of '{place}'.")
    return place


def patiently(place: Place, action: Callable[[], T]) -> T:
    """What an action on `place` gives, retried if that is on a disk. A bucket's are anyway."""
    return retrying(action) if isinstance(place, Path) else action()


def read(place: Place) -> bytes:
    return patiently(place, place.read_bytes)


def write(place: Place, data: bytes) -> None:
    """Replace a file, so that it is whole or as it was."""
    if isinstance(place, ObjectPath):
        place.write_bytes(data)
    else:
        with disk.replacing(place) as stream:
            stream.write(data)


def write_text(name: Named, text: str) -> None:
    """Replace a file that a user has named with UTF-8 text, making its folder if need be."""
    try:
        write(place := locate(name), text.encode(errors="backslashreplace"))
    except OSError as error:
        raise Error(
            f"Cannot write '{place}': {error.strerror}. Choose a file that can be written."
        ) from None


def is_file(place: Place) -> bool:
    return patiently(place, place.is_file)


def appears(file: Place) -> bool:
    """Whether this host sees a file that another has just written. That may take a moment."""
    deadline = time.monotonic() + _SHOW_SECONDS
    while not is_file(file):
        if not isinstance(file, Path) or time.monotonic() > deadline:
            return False
        time.sleep(_LOOK_SECONDS)
        for folder in reversed(file.parents):  # NFS looks at a folder again when it is opened.
            with contextlib.suppress(OSError):
                os.scandir(folder).close()
    return True


def names(folder: Place) -> list[str]:
    """What a folder holds. One that is missing holds nothing."""
    try:
        return patiently(folder, lambda: sorted(path.name for path in folder.iterdir()))
    except FileNotFoundError:
        return []


def files(folder: Place) -> list[str]:
    """The names of the files in a folder, at any depth, with slashes."""
    if isinstance(folder, ObjectPath):
        return folder.files()

    def fail(error: OSError) -> None:
        raise error

    def walk() -> list[Path]:
        return [Path(at, x) for at, _, found in os.walk(folder, onerror=fail) for x in found]

    return sorted(path.relative_to(folder).as_posix() for path in retrying(walk))


def sha256(place: Place) -> str:
    if isinstance(place, ObjectPath):
        digest = hashlib.sha256()
        for block in place.blocks():
            digest.update(block)
        return digest.hexdigest()

    def whole() -> str:
        with place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return retrying(whole)


def remove(folder: Place, last: str | None = None) -> None:
    """Remove a folder and all in it. In a bucket, the file `last` stays until the rest has gone."""
    if isinstance(folder, Path):
        shutil.rmtree(folder)
        return
    found = folder.files()
    each(lambda name: (folder / name).unlink(), (name for name in found if name != last))
    if last in found:
        (folder / last).unlink()


def kvstore(folder: Place) -> dict[str, Any]:
    """TensorStore's description of the files in a folder."""
    return {"driver": "file", "path": f"{folder}/"} if isinstance(folder, Path) else folder.spec


def bucket_of(place: Place) -> str | None:
    return None if isinstance(place, Path) else place.bucket


def each(action: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """The results of several requests, which run side by side. The first error ends them."""
    threads = concurrent.futures.ThreadPoolExecutor(_AT_ONCE, "meshwright-storage")
    try:
        return list(threads.map(action, items))
    finally:
        threads.shutdown(cancel_futures=True)
