"""A lock in a bucket: an object that its holder keeps rewriting, and that expires when it stops.

Whoever wants it watches the object by its own clock, so the hosts' clocks need not agree.
"""

import contextlib
import itertools
import secrets
import sys
import threading
import time
from typing import TYPE_CHECKING

from meshwright.storage.objects import ObjectPath
from meshwright.storage.retries import once

if TYPE_CHECKING:
    import tensorstore as ts

SECONDS = 20.0
# Google Cloud Storage takes one write a second to an object.
_RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25


class TakenError(Exception):
    """Another process holds the lease, or has held it since this one last renewed it."""


class Lease:
    """Takes the lease, once any earlier one has expired. Raises `TakenError` if that is renewed."""

    def __init__(self, file: ObjectPath) -> None:
        self._file, self._token = file, secrets.token_hex(16).encode()
        self._count = itertools.count()
        self._writing, self._ended = threading.Lock(), threading.Event()
        self._generation = self._expired()
        try:
            self.confirm()
        except TakenError:
            file.parent.files()  # A bucket that does not exist refuses the write in the same way.
            raise
        threading.Thread(target=self._keep, name="meshwright-lease", daemon=True).start()

    def confirm(self) -> None:
        """Renew it now. Raises `TakenError` if it expired and another process took it."""
        self._file.request(self._renew)

    def release(self) -> None:
        """Give it up. If the store does not answer, it expires."""
        self._ended.set()
        if not self._writing.acquire(timeout=_RENEW_SECONDS):  # A renewal is waiting for it.
            return
        self._writing.release()
        with contextlib.suppress(OSError):
            store, key = self._file.store(), self._file.key
            found = once(lambda: store.read(key).result())
            if found.value.startswith(self._token):
                once(lambda: store.write(key, None, if_equal=found.stamp.generation).result())

    def _expired(self) -> bytes:
        """The generation of the object once it is gone, or has not changed for long enough."""

        def look() -> "ts.KvStore.ReadResult":
            return self._file.request(lambda store: store.read(self._file.key).result())

        first = found = look()
        for turn in range(round(SECONDS / _WATCH_SECONDS)):  # An outage does not count as waiting.
            if found.state == "missing":
                break
            if turn == round(2 * _RENEW_SECONDS / _WATCH_SECONDS):
                notice = (
                    f"Waiting {SECONDS:g} s for an earlier job's lease on '{self._file.parent}'."
                )
                print(notice, file=sys.stderr)
            time.sleep(_WATCH_SECONDS)
            if (found := look()).state == "value" and found.value != first.value:
                raise TakenError
        return found.stamp.generation

    def _renew(self, store: "ts.KvStore") -> None:
        with self._writing:
            if self._ended.is_set():
                return
            # S3 makes a generation from the contents, so those must differ each time.
            text = b"%s %d\n" % (self._token, next(self._count))
            stamp = store.write(self._file.key, text, if_equal=self._generation).result()
            if not stamp.generation:  # An earlier write may have landed, and its answer been lost.
                found = store.read(self._file.key).result()
                if not found.value.startswith(self._token):
                    raise TakenError
                stamp = found.stamp
            self._generation = stamp.generation

    def _keep(self) -> None:
        with contextlib.suppress(TakenError):
            while not self._ended.wait(_RENEW_SECONDS):
                with contextlib.suppress(OSError):
                    once(lambda: self._renew(self._file.store()))
