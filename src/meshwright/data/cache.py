"""Tokens on disk: made once for each list of files, and read through a memory map."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import disk
from meshwright.data.files import DataFile
from meshwright.data.folders import unreadable
from meshwright.data.order import digest
from meshwright.distributed import watchdog
from meshwright.errors import Error

Runs = Callable[[Sequence[DataFile], Path], Iterator[np.ndarray]]
"""Gives the tokens of some files. It may use the folder as scratch space."""

# Raise this when the same files would give other tokens.
_VERSION = 3
_LOCK = "lock"
# A file holds the tokens, then JSON about them, then the length of the tokens in bytes.
_LENGTH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The ids of a whole text, their digest, and the encoding of each file beyond ASCII."""

    ids: np.ndarray
    digest: str
    encodings: Sequence[str | None] = ()


@watchdog.excused()
def cached_tokens(
    paths: Sequence[Path], identity: Sequence[str], dtype: np.dtype[Any], runs: Runs
) -> Tokens:
    """The files' tokens. The first process to ask makes them, while the others wait.

    `identity` changes whenever `runs` would give other tokens for the same files.
    """
    job = _key([*identity, *(str(path.absolute()) for path in paths)])
    folder = disk.cache_folder() / "tokens" / job
    file = folder / _key([_VERSION, *map(_state, paths)])
    if (tokens := _mapped(file, dtype)) is not None:
        return tokens
    try:
        with disk.locked(folder / _LOCK):
            if (tokens := _mapped(file, dtype)) is None:
                # These are the tokens of the files before an edit, or of a run that was killed.
                for stale in set(folder.iterdir()) - {folder / _LOCK}:
                    if stale.is_dir():
                        shutil.rmtree(stale)
                    stale.unlink(missing_ok=True)
                _write(file, paths, dtype, runs)
                tokens = _mapped(file, dtype)
    except OSError as error:
        raise Error(
            f"The tokens cannot be kept in '{folder}': {error.strerror}. "
            "Set MESHWRIGHT_CACHE to a folder that can be written and has room."
        ) from None
    assert tokens is not None
    return tokens


def _write(file: Path, paths: Sequence[Path], dtype: np.dtype[Any], runs: Runs) -> None:
    sources = [DataFile(path) for path in paths]
    with disk.replacing(file) as stream:

        def written() -> Iterator[bytes]:
            for run in runs(sources, file.parent):
                stream.write(raw := run.astype(dtype).tobytes())
                yield raw

        about = {"digest": digest(written()), "encodings": [x.encoding for x in sources]}
        stream.write(json.dumps(about).encode() + stream.tell().to_bytes(_LENGTH_BYTES, "little"))


def _mapped(file: Path, dtype: np.dtype[Any]) -> Tokens | None:
    """The tokens in a file, unless it is absent or not whole."""
    try:
        raw = np.asarray(np.memmap(file, np.uint8, "r"))
        length = int.from_bytes(bytes(raw[-_LENGTH_BYTES:]), "little")
        if bytes(raw[length : length + 2]) != b'{"':
            return None
        about = json.loads(bytes(raw[length:-_LENGTH_BYTES]))
        return Tokens(raw[:length].view(dtype), **about)
    except (OSError, ValueError):
        return None


def _state(path: Path) -> list[object]:
    try:
        status = path.stat()
        with path.open("rb") as file:
            # A small file can be written twice within one tick of the clock that stamps it.
            head = hashlib.sha256(file.read(2**16)).hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, head]


def _key(parts: list[object]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
