"""Finding data files, in the same order on every host."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from meshwright.errors import Error, listing, nearest

#: The files that are not read, each with the reason.
Skipped = dict[Path, str]

# Archives, editors, notebooks and file servers leave these beside the files that people mean.
_LITTER = (
    *(".", "~$", "__macosx", "__pycache__", "thumbs.db", "desktop.ini", "lost+found"),
    *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
    *("$recycle.bin", "system volume information"),
)


def entries(folder: Path) -> list[tuple[Path, bool]]:
    """What a folder holds, but for hidden things, by name, and whether each is a folder."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not entry.name.lower().startswith(_LITTER)]
        # macOS may keep an accent apart from its letter, which sorts differently.
        kept.sort(key=lambda entry: unicodedata.normalize("NFC", entry.name))
        return [(folder / entry.name, entry.is_dir()) for entry in kept]
    except OSError as error:
        raise unreadable(folder, error, "folder") from None


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at any depth."""
    if (real := folder.resolve()) in above:  # A link to a folder that holds it.
        return
    for path, is_folder in entries(folder):
        yield from files_under(path, (*above, real)) if is_folder else [path]


def skipped_lines(skipped: Skipped) -> list[str]:
    """For a summary: a line for each reason."""
    return [
        f"Skipped ({reason}): {listing([str(x) for x in skipped if skipped[x] == reason])}"
        for reason in dict.fromkeys(skipped.values())
    ]


def unreadable(path: Path, error: OSError, kind: str = "file") -> Error:
    """The error for a file or folder that the system would not open."""
    if not isinstance(error, FileNotFoundError):
        return Error(f"Data {kind} '{path}' cannot be read: {error.strerror or error}.")
    listable = path.parent.is_dir() and os.access(path.parent, os.R_OK)
    beside = os.listdir(path.parent) if listable else []
    hint = f" The nearest names there are {nearest(path.name, beside)}." if beside else ""
    return Error(f"Data {kind} '{path}' does not exist. Check the path.{hint}")
