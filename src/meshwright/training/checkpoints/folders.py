"""A run's folder: its checkpoints in the order of saving, and the drafts of the next.

A draft is committed by its list of checksums, which is written last. On a disk it has a hidden name
until then. A bucket cannot rename, so there it holds a marker instead, which is written first and
tells a draft from a checkpoint that has lost its list.
"""

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from meshwright import disk
from meshwright.errors import Error
from meshwright.storage import places
from meshwright.storage.objects import ObjectPath
from meshwright.storage.places import Named, Place
from meshwright.storage.retries import kind_of
from meshwright.training.checkpoints import sums

_NAME = re.compile(r"(\d{6,})-step-(\d+)", re.ASCII)
_FROZEN = re.compile(r"frozen-[0-9a-f]{16}")
_OURS = re.compile(f"{_NAME.pattern}|{_FROZEN.pattern}", re.ASCII)
# Nothing under such a name is ever read: it is half written, or half deleted.
_HIDDEN = re.compile(rf"\.({_OURS.pattern})\.[0-9a-f]{{8}}", re.ASCII)
_UNFINISHED = ".unfinished"


@dataclasses.dataclass(frozen=True)
class Draft:
    """What will be called `name` in `folder`. Its `token` is that of one save."""

    folder: Place
    name: str
    token: str

    @property
    def place(self) -> Place:
        """Where it is written."""
        on_disk = isinstance(self.folder, Path)
        return self.folder / (hidden_name(self.name, self.token) if on_disk else self.name)

    def begin(self) -> None:
        if isinstance(self.place, Path):
            self.place.mkdir(parents=True)
        else:
            places.write(self.place / _UNFINISHED, b"")

    def commit(self, listed: bytes) -> None:
        """Make it appear, whole, in one atomic step. `listed` are its checksums."""
        places.write(self.place / sums.LIST, listed)
        if isinstance(self.place, Path):
            disk.flush(self.place)
            self.place.rename(self.place.with_name(self.name))
            disk.flush(self.place.parent)
        else:
            with contextlib.suppress(OSError):  # Beside the list it means nothing.
                (self.place / _UNFINISHED).unlink()

    def abandon(self) -> None:
        """Remove it, unless it was committed. What is left of it goes at the next save."""
        with contextlib.suppress(OSError):
            if isinstance(self.place, Path) or not places.is_file(self.place / sums.LIST):
                places.remove(self.place, _UNFINISHED)


def locate(folder: Named) -> Place:
    """The absolute path, or the address, of a folder that the user named."""
    if not isinstance(folder, str | os.PathLike | ObjectPath):
        raise TypeError(f"A checkpoint folder must be a path, not {type(folder).__name__}.")
    if not str(folder):
        raise Error("'' is no folder for checkpoints. Name one that every process sees.")
    place = places.locate(folder).resolve()
    if isinstance(place, Path) and "\\" in place.as_posix():
        raise Error(
            f"Orbax would take the backslash in '{place}' for a slash. Name another folder."
        )
    return place


def checkpoints(folder: Place) -> list[Place]:
    """The checkpoints in a folder, starting with the one that was saved last."""
    with using(folder, "look for"):
        found = [folder / name for name in places.names(folder) if _NAME.fullmatch(name)]
        return sorted((x for x in found if not _is_draft(x)), key=_numbers, reverse=True)


def is_committed(place: Place) -> bool:
    with using(place.parent):
        return places.is_file(place / sums.LIST)


def step_of(checkpoint: Place) -> int:
    """The step that a checkpoint's name gives."""
    return _numbers(checkpoint)[1]


def next_name(folder: Place, step: int) -> str:
    """That of the next checkpoint. It is no draft's, whose writer may yet wake up."""
    found = (_numbers(folder / name)[0] for name in places.names(folder) if _NAME.fullmatch(name))
    return f"{max(found, default=0) + 1:06}-step-{step}"


def new_frozen_name() -> str:
    """A name for a copy of the frozen weights, which lies beside the checkpoints that use it."""
    return f"frozen-{secrets.token_hex(8)}"


def new_token() -> str:
    return secrets.token_hex(4)


def hidden_name(name: str, token: str) -> str:
    return f".{name}.{token}"


def is_frozen_name(name: object) -> bool:
    return isinstance(name, str) and bool(_FROZEN.fullmatch(name))


def remove_drafts(folder: Place, marked: bool = True) -> None:
    """Remove what saves that were killed have left: under hidden names, and if asked, `marked`."""
    for name in places.names(folder):
        with contextlib.suppress(OSError):
            if _HIDDEN.fullmatch(name) or (
                marked and _OURS.fullmatch(name) and _is_draft(folder / name)
            ):
                places.remove(folder / name, _UNFINISHED)


def prune(folder: Place, keep: int | None, is_own: Callable[[Place], bool]) -> None:
    """Remove all but a run's last `keep` checkpoints."""
    for old in list(filter(is_own, checkpoints(folder)))[keep:] if keep else ():
        _remove(old)


def prune_frozen(folder: Place, name_in: Callable[[Place], str | None]) -> None:
    """Remove the copies that no checkpoint uses, under any name, unless one does not say."""
    inside = places.names(folder)
    if copies := set(filter(is_frozen_name, inside)):
        others = (folder / x for x in inside if x not in copies and not _HIDDEN.fullmatch(x))
        with contextlib.suppress(Error):
            for name in copies - {name_in(x) for x in others if (x / "arrays").exists()}:
                _remove(folder / name)


@contextlib.contextmanager
def using(folder: Place, verb: str = "keep") -> Iterator[None]:
    """Turn a failure to list or write a folder into an `Error`."""
    try:
        yield
    except OSError as error:
        fix = "Name another folder."
        if isinstance(folder, ObjectPath):
            fix = "Check the address and the credentials" + (
                ", and AWS_ENDPOINT_URL if the store is not AWS." if folder.scheme == "s3" else "."
            )
        message = f"Cannot {verb} checkpoints in '{folder}': {error.strerror}. {fix}"
        raise kind_of(error)(message) from None


def _is_draft(place: Place) -> bool:
    return places.is_file(place / _UNFINISHED) and not places.is_file(place / sums.LIST)


def _remove(checkpoint: Place) -> None:
    """First make it a draft again, so that a kill leaves nothing that looks damaged."""
    if isinstance(checkpoint, Path):
        hidden = checkpoint.with_name(hidden_name(checkpoint.name, new_token()))
        checkpoint = checkpoint.rename(hidden)
    else:
        places.write(checkpoint / _UNFINISHED, b"")
        (checkpoint / sums.LIST).unlink()
    with contextlib.suppress(OSError):
        places.remove(checkpoint, _UNFINISHED)


def _numbers(checkpoint: Place) -> tuple[int, int]:
    serial, _, step = checkpoint.name.split("-")
    return int(serial), int(step)
