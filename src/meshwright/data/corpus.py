"""Which of the files that are named, or lie in the folders that are named, hold the text."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshwright.data.documents import File, check_field
from meshwright.data.files import DataFile
from meshwright.data.folders import Skipped, files_under, unreadable
from meshwright.data.formats import JSON_LINES, RECORDS, TEXT, ending
from meshwright.data.records import NoField, is_one_object
from meshwright.distributed import watchdog
from meshwright.errors import Error, listing
from meshwright.storage import mirror
from meshwright.storage.places import locate

_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_.]\w+)?\.\w+", re.I)
_SPLIT = re.compile(r"(\w+[-_.])?(train|valid|validation|val|dev|test)([-_.]?\d.*)?\.te?xt", re.I)


@watchdog.excused()
def data_files(files: File | Iterable[File], field: str) -> tuple[list[Path], Skipped]:
    """The files to read, with each folder's in its place, and what the folders hold besides."""
    named = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not named:
        raise Error("The list of data files is empty. Name at least one text file.")
    found: list[Path] = []
    skipped: Skipped = {}
    for path in (mirror.local(locate(name)) for name in named):
        if path.is_dir():
            read, left = _in_folder(path, field)
            found += read
            skipped |= left
        elif _size(path):
            found.append(path)
        else:
            raise Error(f"Data file '{path}' is empty. Give a file that holds text.")
    return found, skipped


def read_lines(paths: Sequence[Path], encodings: Sequence[str | None]) -> list[str]:
    """For a summary: the files, apart by code page, since that is inferred."""
    groups: dict[str, list[str]] = {}
    for path, encoding in zip(paths, encodings, strict=True):
        certain = encoding is None or encoding.startswith("utf")
        groups.setdefault("Read" if certain else f"Read as {encoding}", []).append(
            str(mirror.original(path))
        )
    return [f"{how}: {listing(names, 10)}" for how, names in groups.items()]


def _in_folder(folder: Path, field: str) -> tuple[list[Path], Skipped]:
    inside = list(files_under(folder))
    skipped = {path: "another format" for path in inside if ending(path) not in TEXT + RECORDS}
    sizes = {path: _size(path) for path in inside if path not in skipped}
    texts = [path for path in sizes if not _ABOUT.fullmatch(path.name)]
    # Among notes a README is one more. Beside records, or beside no text at all, it is about them.
    if any(ending(x) in RECORDS or _SPLIT.fullmatch(x.name) for x in texts) or (
        skipped and not texts
    ):
        about = [path for path in sizes if _ABOUT.fullmatch(path.name) and ending(path) in TEXT]
        skipped |= dict.fromkeys(about, "about the data")
    skipped |= {path: "empty" for path, size in sizes.items() if not size}
    kept = {path: size for path, size in sizes.items() if path not in skipped}
    skipped |= dict.fromkeys(_side_files(kept, field), f"no field '{field}'")
    if read := [path for path in kept if path not in skipped]:
        return read, skipped
    others = f", but {listing([path.name for path in skipped])}" if skipped else ""
    raise Error(
        f"Data folder '{folder}' holds no text in a file that ends in "
        f"{listing(TEXT + RECORDS, 20)}{others}. Name other text files one by one."
    )


def _side_files(sizes: dict[Path, int], field: str) -> list[Path]:
    """Settings, indexes and the like: they lack the field, and the text is clearly elsewhere."""
    faults: dict[Path, NoField] = {}

    def lacks_field(path: Path) -> bool:
        try:
            check_field(DataFile(path), field)
        except NoField as fault:
            faults[path] = fault
        return path in faults

    jsons = [path for path in sizes if ending(path) == ".json"]
    settings = {path for path in jsons if lacks_field(path) and is_one_object(DataFile(path))}
    tables: list[Path] = []
    for kind in (kind for kind in RECORDS if kind not in JSON_LINES):
        # One that lacks the field, among others of its kind that have it, is a mistake.
        alike = [path for path in sizes if ending(path) == kind and path not in settings]
        tables += alike if all(map(lacks_field, alike)) else []
    rest = sum(sizes[path] for path in sizes.keys() - settings - set(tables))
    if faults and sum(sizes[path] for path in tables) >= rest:
        raise faults[max(tables or faults, key=sizes.__getitem__)]
    return [*sorted(settings), *tables]


def _size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise Error(f"Data file '{path}' is a pipe or a device. Save its text in a file.")
    return status.st_size
