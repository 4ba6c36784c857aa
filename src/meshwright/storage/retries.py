"""Trying again after a fault of a disk or a server that may pass."""

import errno
import math
import re
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from meshwright.environment import seconds_from
from meshwright.errors import Error, OutageError

T = TypeVar("T")

_VARIABLE = "MESHWRIGHT_STORAGE_TIMEOUT"
# A store that has never answered is more likely misnamed than down.
_SECONDS, _SECONDS_AT_FIRST = 180, 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# Cleaning up after a failure must not take as long again for each file.
_IMPATIENT_SECONDS = 10
_QUIET_SECONDS = 10
_PASSING = {
    getattr(errno, name, -1)
    for name in (
        *("EIO", "ESTALE", "EAGAIN", "EBUSY", "EREMOTEIO", "ETIMEDOUT", "ENOTCONN", "ENOMEM"),
        *("ECONNRESET", "ECONNABORTED", "ECONNREFUSED", "EMFILE", "ENFILE"),
        *("ENETDOWN", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH"),
    )
}
# TensorStore raises `ValueError`, with a status code at the start of the message.
_ERRNOS = {
    **dict.fromkeys(("ABORTED", "UNAVAILABLE", "UNKNOWN", "INTERNAL", "CANCELLED"), errno.EIO),
    **dict.fromkeys(("PERMISSION_DENIED", "UNAUTHENTICATED"), errno.EACCES),
    "ALREADY_EXISTS": errno.EBUSY,  # A write landed, its answer was lost, and it met itself.
    "DEADLINE_EXCEEDED": errno.ETIMEDOUT,
    "RESOURCE_EXHAUSTED": errno.ENOSPC,
    "OUT_OF_RANGE": errno.ERANGE,
    "DATA_LOSS": errno.EBADMSG,
}

_STATUS = r"(?:([A-Z_]+): )?(?:All \d+ retry attempts failed: )?(.*)"

_answered: set[str] = set()
_announced: set[str] = set()
# By bucket: when it was given up, and its error if even that took long to come.
_given_up: dict[str, tuple[float, OSError | None]] = {}


def kind_of(error: BaseException) -> type[Error]:
    """The type for the error that reports this one."""
    passing = isinstance(error, OSError) and error.errno in _PASSING
    return OutageError if passing or isinstance(error, OutageError) else Error


def once(action: Callable[[], T]) -> T:
    """What `action` returns. TensorStore's errors become `OSError`."""
    try:
        return action()
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        code, cause = re.findall(_STATUS, str(error).partition(" [")[0])[0]
        raise OSError(_ERRNOS.get(code, errno.EINVAL), cause.rstrip(".")) from error


def retrying(action: Callable[[], T], bucket: str | None = None) -> T:
    """`once`, again and again for a while. `action` must do no harm if it is repeated."""
    started, pause, store = time.monotonic(), _FIRST_PAUSE, bucket or ""
    patience = seconds_from(_VARIABLE, _SECONDS if bucket in _answered else _SECONDS_AT_FIRST)
    when, slow = _given_up.get(store, (-math.inf, None))
    if bucket and started < when + _IMPATIENT_SECONDS:
        if slow:
            raise slow
        patience = 0
    while True:
        tried = time.monotonic()
        try:
            result = once(action)
        except OSError as error:
            if error.errno not in _PASSING:
                raise
            if (now := time.monotonic()) - started >= patience:
                _given_up[store] = now, (error if now - tried > _IMPATIENT_SECONDS else None)
                raise
            if now - started > _QUIET_SECONDS and store not in _announced:
                _announced.add(store)
                what = f"The bucket '{bucket}'" if bucket else "A disk"
                notice = f"{what} fails ({error.strerror}). Trying for up to {patience:g} s."
                print(notice, file=sys.stderr)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            _answered.update(filter(None, [bucket]))
            _announced.discard(store)
            _given_up.pop(store, None)
            return result
