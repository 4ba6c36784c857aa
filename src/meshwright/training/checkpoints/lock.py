"""One job at a time in a checkpoint folder.

The first process holds a POSIX lock on a file there. The system drops it when that process ends,
however it ends, and a forked data worker does not inherit it.
"""

import contextlib
import dataclasses
import errno
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from meshwright.distributed.agreement import together
from meshwright.errors import Error

FILE = ".lock"


@dataclasses.dataclass
class _Hold:
    owner: object
    descriptor: int | None
    count: int = 0


# A POSIX lock does not keep out its own process.
_held: dict[Path, _Hold] = {}
_changing = threading.Lock()


@contextlib.contextmanager
def holding(owner: object, folder: Path) -> Iterator[None]:
    """Take the folder for `owner`, who may hold it already. Another thread may leave the block."""
    first = jax.process_index() == 0
    with together(), _changing:
        if first:
            hold = _held.get(folder) or _Hold(owner, _locked(folder))
            if hold.owner is not owner:
                raise _in_use(folder)
            hold.count += 1
            _held[folder] = hold
    try:
        yield
    finally:
        if first:
            _release(folder)


def _release(folder: Path) -> None:
    with _changing:
        _held[folder].count -= 1
        if not _held[folder].count and (descriptor := _held.pop(folder).descriptor) is not None:
            with contextlib.suppress(OSError):
                (folder / FILE).unlink()
            os.close(descriptor)


def _locked(folder: Path) -> int | None:
    """The locked file's descriptor, or `None` where the folder cannot be written or locked."""
    if sys.platform == "win32":
        return None
    import fcntl

    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / FILE, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:  # Whatever goes on to write there says why it cannot.
            return None
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise _in_use(folder) from None
            return descriptor  # This file system has no locks.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(folder / FILE)):
                return descriptor
        os.close(descriptor)  # Its last holder removed the file meanwhile.


def _in_use(folder: Path) -> Error:
    return Error(
        f"Another job is using the checkpoint folder '{folder}'. Wait for it to end, or give this "
        "one a folder of its own."
    )
