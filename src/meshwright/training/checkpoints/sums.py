"""Checksums of a checkpoint's files, in the format of `sha256sum`."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright import disk
from meshwright.errors import Error
from meshwright.storage import places
from meshwright.storage.places import Place
from meshwright.storage.retries import kind_of

LIST = "SHA256SUMS"

_PARTIAL = "partial-sums."
_LINE = re.compile(r"([0-9a-f]{64})  ([\w.-]+(?:/[\w.-]+)*)", re.ASCII)


class DamagedError(Error):
    """A checkpoint's files are not those that were written."""


@contextlib.contextmanager
def reading(checkpoint: Place, name: str) -> Iterator[None]:
    """A file that is missing is damage. One that cannot be read says nothing of its contents."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedError(f"'{name}' cannot be read ({error.strerror})") from None
    except OSError as error:
        raise kind_of(error)(
            f"'{checkpoint / name}' cannot be read: {error.strerror}. Nothing was changed. Run "
            "again once it can be, or restore an earlier checkpoint by its path."
        ) from None


def note(checkpoint: Place, own: str, process: int) -> None:
    """Leave the sums of the files under `own`, which this process wrote, for `seal`."""
    names = [f"{own}/{x}" for x in places.files(checkpoint / own)] if own else []
    places.write(checkpoint / f"{_PARTIAL}{process}", _lines(checkpoint, names).encode())


def all_noted(checkpoint: Place, processes: int) -> bool:
    """Whether every process finished writing."""
    return len(_partials(checkpoint)) == processes


def seal(checkpoint: Place, last: str) -> bytes:
    """The list of every file's sum, once all are on the disk. `last` marks the list's end."""
    partials = _partials(checkpoint)
    text = b"".join(places.each(places.read, partials)).decode()
    places.each(lambda partial: partial.unlink(), partials)
    rest = set(places.files(checkpoint)) - {*_parse(text), last}
    shown = sorted(name for name in rest if not name.startswith("."))
    return (text + _lines(checkpoint, [*shown, last])).encode()


def check(checkpoint: Place, last: str, process: int, processes: int) -> None:
    """Raise `DamagedError` if one of this process's share of the files is missing or changed."""
    with reading(checkpoint, LIST):
        sums = _parse(places.read(checkpoint / LIST).decode("ascii", "replace"))
    if last not in sums:
        raise DamagedError(f"'{LIST}' is cut short")

    def check_file(name: str) -> None:
        with reading(checkpoint, name):
            if places.sha256(checkpoint / name) != sums[name]:
                raise DamagedError(f"'{name}' does not match its checksum")

    # The large files are those in a folder `d`, and are dealt out evenly.
    places.each(check_file, sorted(sums, key=lambda name: "/d/" in name)[process::processes])


def _partials(checkpoint: Place) -> list[Place]:
    return [checkpoint / name for name in places.names(checkpoint) if name.startswith(_PARTIAL)]


def _lines(checkpoint: Place, names: Iterable[str]) -> str:
    names = list(names)
    if isinstance(checkpoint, Path):
        for path in {part for name in names for part in (Path(name), *Path(name).parents)}:
            disk.flush(checkpoint / path)
    digests = places.each(places.sha256, [checkpoint / name for name in names])
    return "".join(f"{digest}  {name}\n" for digest, name in zip(digests, names, strict=True))


def _parse(text: str) -> dict[str, str]:
    sums = {}
    for line in filter(None, re.split("\r?\n", text)):
        if not (match := _LINE.fullmatch(line)) or ".." in match[2].split("/"):
            raise DamagedError(f"'{LIST}' has a line that is no checksum")
        sums[match[2]] = match[1]
    return sums
