"""Preemption: the signals that ask a job to stop. Imports no JAX."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect the signals instead of ending. A second Ctrl-C raises `KeyboardInterrupt`.

    Signals that are ignored, as under nohup, stay so. Only the main thread can collect any.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        # Only Ctrl-C: a scheduler may signal both the launcher and, through it, each process.
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {
        number: signal.signal(number, note)
        for number in numbers
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
