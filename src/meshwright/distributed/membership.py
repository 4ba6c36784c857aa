"""A process's rank and its job's coordinator, as the launcher passes them. Imports no JAX."""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

from meshwright.environment import seconds_from

LOOPBACK = "127.0.0.1"
HEARTBEAT = "MESHWRIGHT_HEARTBEAT"
_VARIABLE = "MESHWRIGHT_MEMBER"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """Process number `index` of `count`, which meet at `coordinator` (`host:port`)."""

    coordinator: str
    count: int
    index: int
    cores: list[int]
    hosts: int = 1
    address: str = LOOPBACK
    """The IP at which the others reach this process."""
    saving: str | None = None
    """A file that exists while the process would save, and so needs time, if asked to stop."""
    report: str | None = None
    """The file in which the launcher looks for this process's `Failure`."""

    def environment(self) -> dict[str, str]:
        """The variables under which a new process finds itself to be this member."""
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}


def heartbeat_seconds() -> int:
    """How long a process may be silent before the others give it up. The default is JAX's."""
    return max(math.ceil(seconds_from(HEARTBEAT, 100)), 1)


@functools.cache
def current() -> Member | None:
    """This process's place, or None if no launcher started it.

    The variable is removed, so that a process started from this one does not take the same place.
    """
    encoded = os.environ.pop(_VARIABLE, None)
    return None if encoded is None else Member(**json.loads(encoded))


@contextlib.contextmanager
def saving_before_stopping() -> Iterator[None]:
    """Tell the launcher, if there is one, to wait for this process after asking it to stop."""
    member = current()
    flags = [Path(member.saving)] if member and member.saving else []
    for flag in flags:
        with contextlib.suppress(OSError):  # Cleaners of temporary files may remove its folder.
            flag.touch()
    try:
        yield
    finally:
        for flag in flags:
            flag.unlink(missing_ok=True)
