"""One job at a time in a checkpoint folder.

The first process holds a lease in a bucket, and on a disk a POSIX lock on a file. The system drops
that when the process ends, however it ends, and a forked data worker does not inherit it.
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

from meshwright.distributed import watchdog
from meshwright.distributed.agreement import together
from meshwright.errors import Error
from meshwright.storage.lease import Lease, TakenError
from meshwright.storage.places import Place
from meshwright.training.checkpoints import folders

FILE = ".lock"


@dataclasses.dataclass
class _Hold:
    owner: object
    taken: Lease | int | None
    """The lease, or the descriptor of the locked file."""
    count: int = 0


# A POSIX lock does not keep out its own process.
_held: dict[Place, _Hold] = {}
_changing = threading.Lock()


@contextlib.contextmanager
def holding(owner: object, folder: Place) -> Iterator[None]:
    """Take the folder for `owner`, who may hold it already. Another thread may leave the block."""
    first = jax.process_index() == 0
    with together(), _changing:
        if first:
            hold = _held.get(folder) or _Hold(owner, _take(folder))
            if hold.owner is not owner:
                raise _in_use(folder)
            hold.count += 1
            _held[folder] = hold
    try:
        yield
    finally:
        if first:
            _release(folder)


def confirm(folder: Place) -> None:
    """On the first process, raise if the folder's lease ran out and another job took it."""
    if isinstance(lease := _held[folder].taken, Lease):
        try:
            lease.confirm()
        except TakenError:
            raise Error(
                f"another job took '{folder}' while this one could not renew its lease"
            ) from None


@watchdog.excused()
def _take(folder: Place) -> Lease | int | None:
    if isinstance(folder, Path):
        return _locked(folder)
    try:
        with folders.using(folder):
            return Lease(folder / FILE)
    except TakenError:
        raise _in_use(folder) from None


def _release(folder: Place) -> None:
    with _changing:
        _held[folder].count -= 1
        taken = None if _held[folder].count else _held.pop(folder).taken
        if isinstance(taken, Lease):
            taken.release()
        elif taken is not None:
            with contextlib.suppress(OSError):
                (folder / FILE).unlink()
            os.close(taken)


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


def _in_use(folder: Place) -> Error:
    return Error(
        f"Another job is using the checkpoint folder '{folder}'. Wait for it to end, or give this "
        "one a folder of its own."
    )
