"""Trying again after a fault of a disk or a server that may pass."""

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

from meshwright.environment import seconds_from

T = TypeVar("T")

_VARIABLE = "MESHWRIGHT_STORAGE_TIMEOUT"
# A store that has never answered is more likely misnamed than down.
_SECONDS, _SECONDS_AT_FIRST = 180, 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# Cleaning up after a failure must not take as long again for each file.
_IMPATIENT_SECONDS = 10
_PASSING = {
    getattr(errno, name, None)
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

_answered: set[str] = set()
_given_up: dict[str, float] = {}


def once(action: Callable[[], T]) -> T:
    """What `action` returns. TensorStore's errors become `OSError`."""
    try:
        return action()
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        code, cause = re.findall(r"(?:([A-Z_]+): )?(.*)", str(error).partition(" [")[0])[0]
        raise OSError(_ERRNOS.get(code, errno.EINVAL), cause.rstrip(".")) from error


def retrying(action: Callable[[], T], bucket: str | None = None) -> T:
    """`once`, again and again for a while. `action` must do no harm if it is repeated."""
    started, pause, store = time.monotonic(), _FIRST_PAUSE, bucket or ""
    patience = seconds_from(_VARIABLE, _SECONDS if bucket in _answered else _SECONDS_AT_FIRST)
    if started < _given_up.get(store, 0) + _IMPATIENT_SECONDS and bucket:
        patience = 0
    while True:
        try:
            result = once(action)
        except OSError as error:
            if error.errno not in _PASSING:
                raise
            if time.monotonic() - started >= patience:
                _given_up[store] = time.monotonic()
                raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            _answered.update(filter(None, [bucket]))
            _given_up.pop(store, None)
            return result
