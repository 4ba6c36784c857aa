"""A run's folder: its checkpoints in the order of saving, and the draft of the next."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from meshwright.errors import Error
from meshwright.training.checkpoints.sums import flush

Folder = str | os.PathLike[str]

_NAME = re.compile(r"(\d{6,})-step-(\d+)", re.ASCII)
_FROZEN = re.compile(r"frozen-[0-9a-f]{16}")
# Nothing under such a name is ever read: it is half written, or half deleted.
_DRAFT = re.compile(rf"\.({_NAME.pattern}|{_FROZEN.pattern})\.[0-9a-f]{{8}}", re.ASCII)


def locate(folder: Folder) -> Path:
    """The absolute path of a folder that the user named."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"A checkpoint folder must be a path, not {type(folder).__name__}.")
    if not str(folder) or "://" in str(folder):
        raise Error(
            f"'{folder}' is no folder for checkpoints. Name one on a file system that every "
            "process sees; mount a bucket to use it."
        )
    path = Path(folder).expanduser().resolve()
    if "\\" in path.as_posix():
        raise Error(f"Orbax would take the backslash in '{path}' for a slash. Name another folder.")
    return path


def checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a folder, starting with the one that was saved last."""
    try:
        found = [path for path in folder.iterdir() if _NAME.fullmatch(path.name)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise unusable(folder, error) from None
    return sorted(found, key=_numbers, reverse=True)


def step_of(checkpoint: Path) -> int:
    """The step that a checkpoint's name gives."""
    return _numbers(checkpoint)[1]


def new_draft(folder: Path, step: int) -> Path:
    """Make the folder in which the next checkpoint is written, and remove abandoned ones."""
    serial = max((_numbers(path)[0] for path in checkpoints(folder)), default=0) + 1
    draft = _draft(folder / f"{serial:06}-step-{step}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if _DRAFT.fullmatch(path.name):
                discard(path)
        draft.mkdir()
    except OSError as error:
        raise unusable(folder, error) from None
    return draft


def commit(draft: Path, keep: int | None, is_own: Callable[[Path], bool]) -> None:
    """Turn a draft into a checkpoint in one atomic step, and only then remove its run's oldest."""
    draft.rename(draft.with_name(draft.stem.removeprefix(".")))
    flush(draft.parent)
    for old in list(filter(is_own, checkpoints(draft.parent)))[keep:] if keep else ():
        discard(old.rename(_draft(old)))


def new_frozen_name() -> str:
    """A name for a copy of the frozen weights, which lies beside the checkpoints that use it."""
    return f"frozen-{secrets.token_hex(8)}"


def is_frozen_name(name: object) -> bool:
    return isinstance(name, str) and bool(_FROZEN.fullmatch(name))


def commit_frozen(copy: Path) -> None:
    """Move a copy out of the draft in which it was written."""
    copy.rename(copy.parents[1] / copy.name)
    flush(copy.parents[1])


def prune_frozen(folder: Path, name_in: Callable[[Path], str | None]) -> None:
    """Remove the copies that no checkpoint uses, under any name, unless one does not say."""
    inside = list(folder.iterdir())
    if copies := {path.name for path in inside if is_frozen_name(path.name)}:
        users = (x for x in inside if x.name not in copies and (x / "arrays").is_dir())
        with contextlib.suppress(Error):
            for name in copies - {name_in(x) for x in users if not _DRAFT.fullmatch(x.name)}:
                discard((folder / name).rename(_draft(folder / name)))


def discard(draft: Path) -> None:
    """Remove a draft. What is left of it goes at the next save."""
    shutil.rmtree(draft, ignore_errors=True)


def unusable(folder: Path, error: OSError) -> Error:
    """The error for a folder that cannot be listed or written."""
    return Error(f"Cannot keep checkpoints in '{folder}': {error.strerror}. Name another folder.")


def _draft(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.{secrets.token_hex(4)}")


def _numbers(checkpoint: Path) -> tuple[int, int]:
    serial, _, step = checkpoint.name.split("-")
    return int(serial), int(step)
