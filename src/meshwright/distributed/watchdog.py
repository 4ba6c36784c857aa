"""Ending a job in which a process is alive but stuck, and saying which and where.

Each process has a thread that counts how long its main thread has been in one place. At each tick
it posts on JAX's coordinator either that it is busy or its `Status`. A process that waits gives up
once no process has been busy for all the ticks.
"""

import contextlib
import dataclasses
import faulthandler
import itertools
import json
import os
import queue
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from meshwright.distributed import membership
from meshwright.distributed.failure import Failure
from meshwright.environment import seconds_from

T = TypeVar("T")

VARIABLE, SECONDS = "MESHWRIGHT_WATCHDOG", 1800
#: What the main thread does while it waits for a batch, and the name of the thread that reads that.
DATA, DATA_THREAD = "the data", "meshwright-prefetch"

# Time is counted in ticks, so that a job that is suspended as a whole does not age.
_TICKS = 10
# A compilation or a save can hang too.
_LONGEST_EXCUSE = 6 * 3600
_ANSWER_SECONDS, _FROZEN_SECONDS = 5.0, 20
_KEYS = "meshwright/watchdog"
_COMPILING = "/jax/core/compile/"
_EXCUSED = "a compilation, or reading or writing files"
_FRAMES, _GROUPS = 8, 3
_NOT_THE_USERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    *(
        str(Path(threading.__file__).with_name(x))
        for x in ("threading", "concurrent", "contextlib")
    ),
    "<frozen",
)


class Status(NamedTuple):
    """What a process that has been still says of itself."""

    doing: str | None
    """What of the user's it is in. `None` if it waits for the devices or the other processes."""
    stack: str


@dataclasses.dataclass
class _State:
    moves: int = 0
    blocks: list[str | None] = dataclasses.field(default_factory=list)
    """Those that the main thread is in, the innermost last."""
    elsewhere: list[str | None] = dataclasses.field(default_factory=list)
    """An entry for each excuse of another thread."""
    place: tuple[int, int] | None = None
    """The process's index and their count, once JAX's backend may be asked for them."""
    enabled: bool = False


_state = _State()


@contextlib.contextmanager
def watching(doing: str | None = None) -> Iterator[None]:
    """A block that must end or enter another in time. `doing` names code that is the user's.

    Outside all such blocks, a process may take as long as it likes.
    """
    if not (_state.enabled and _on_main_thread()):
        yield
        return
    _state.place = _state.place or (jax.process_index(), jax.process_count())
    with _inside(doing):
        yield


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Work, on any thread, that may take long while the other processes wait."""
    with _inside(_EXCUSED):
        yield


def enable(several: bool) -> None:
    """Watch this process until it ends. `several` says whether its job has others."""
    if _state.enabled or not (seconds := seconds_from(VARIABLE, SECONDS)):
        return
    _state.enabled = True

    def began(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILING):
            _enter(_EXCUSED)

    def ended(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILING):
            _leave()

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_duration_secs_listener(ended)
    arguments = _Board(several), seconds
    threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True).start()


@contextlib.contextmanager
def _inside(block: str | None) -> Iterator[None]:
    _enter(block)
    try:
        yield
    finally:
        _leave()


def _enter(block: str | None) -> None:
    _own_blocks().append(block)


def _leave() -> None:
    del _own_blocks()[-1:]


def _own_blocks() -> list[str | None]:
    if not _on_main_thread():
        return _state.elsewhere
    _state.moves += 1
    return _state.blocks


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def verdict(statuses: Mapping[int, Status], count: int, seconds: float) -> str:
    """Which processes are stuck, and where. One without a status has not answered."""
    lines = [f"The job has made no progress for {seconds:g} s."]
    if silent := [index for index in range(count) if index not in statuses]:
        causes = "stopped, frozen in native code, or not yet at the trainer"
        lines.append(f"{_subject(silent, count)} not answering: {causes}.")
    groups: dict[Status, list[int]] = {}
    for index, status in sorted(statuses.items()):
        groups.setdefault(status, []).append(index)
    blamed = [status for status in groups if status.doing]
    shown = sorted(blamed or ([] if silent else groups), key=lambda status: len(groups[status]))
    for status in shown[:_GROUPS]:
        what = f"stuck in {status.doing}" if status.doing else "waiting for devices or processes"
        lines += [f"{_subject(groups[status], count)} {what}, at:", status.stack.rstrip()]
    lines.append(f"If it only needs longer, set {VARIABLE} to more seconds, or to 0 for no limit.")
    return "\n".join(lines)


def _subject(indices: list[int], count: int) -> str:
    shown = ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8)
    return f"Processes {shown} of {count} are" if indices[1:] else f"Process {shown} of {count} is"


class _Board:
    """The key-value store of JAX's coordinator. A job of one process has none."""

    def __init__(self, several: bool) -> None:
        self._name, self._client = secrets.token_hex(8), None
        if several:
            from orbax.checkpoint import multihost  # JAX has no public way to its coordinator.

            self._client = multihost.get_jax_distributed_client

    def post(self, topic: str, value: object) -> None:
        """Replace this process's entry."""
        key, text = f"{_KEYS}/{topic}/{self._name}", json.dumps(value)
        if client := self._client:
            _answer(lambda: client().key_value_set(key, text, allow_overwrite=True))

    def read(self, topic: str) -> list[Any] | None:
        """The processes' entries, or `None` if the coordinator does not answer."""
        if not (client := self._client):
            return []
        found = _answer(lambda: client().key_value_dir_get(f"{_KEYS}/{topic}"))
        return None if found is None else [json.loads(text) for _, text in sorted(found)]


def _answer(ask: Callable[[], T]) -> T | None:
    """A call to a coordinator that is stopped would never return."""
    answers: queue.SimpleQueue[T | None] = queue.SimpleQueue()

    def call() -> None:
        try:
            answers.put(ask())
        except (RuntimeError, ValueError):  # The job has left the coordinator.
            answers.put(None)

    # Once the interpreter is ending, no thread starts.
    with contextlib.suppress(queue.Empty, RuntimeError):
        threading.Thread(target=call, daemon=True).start()
        return answers.get(timeout=_ANSWER_SECONDS)
    return None


def _watch(board: _Board, seconds: float) -> None:
    seen, still, unexcused, others = -1, 0, 0, None
    for tick in itertools.count():
        # Native code that keeps the GIL stops this thread too, but not faulthandler's.
        faulthandler.dump_traceback_later(2 * seconds + _FROZEN_SECONDS, exit=True, file=2)
        time.sleep(seconds / _TICKS)
        still = still + 1 if _state.moves == seen else 0
        seen, blocks = _state.moves, [*_state.blocks]
        watched = bool(set(blocks) - {_EXCUSED})
        # An entry must change to count, as that of a process that has frozen stays.
        if busy := not still or _EXCUSED in (*blocks[-1:], *_state.elsewhere):
            board.post("busy", tick)
        elif watched and (posted := board.read("busy")) is not None:
            busy, others = bool(posted) and posted != others, posted
        if _state.place:
            board.post("status", [_state.place[0], *_status()] if still else None)
        pardoned = busy and still * seconds / _TICKS < _LONGEST_EXCUSE
        unexcused = unexcused + 1 if watched and not pardoned else 0
        if unexcused >= _TICKS and _state.place:
            _end(board, *_state.place, seconds)


def _status() -> Status:
    doing = _state.blocks[-1:] or ["the script, outside the trainer"]
    frames, threads = sys._current_frames(), [threading.main_thread()]
    if doing == [DATA]:
        threads += [x for x in threading.enumerate() if x.name.startswith(DATA_THREAD)]
    stacks = [traceback.extract_stack(frames[x.ident]) for x in threads if x.ident in frames]
    # A thread with nothing to read waits for work in its pool.
    stacks = [stack for stack in stacks if stack[-1].name != "_worker"]
    stack = [*stacks[-1]] if stacks else []
    telling = [x for x in stack if not (doing[0] and x.filename.startswith(_NOT_THE_USERS))]
    return Status(doing[0], "".join(traceback.format_list((telling or stack)[-_FRAMES:])))


def _end(board: _Board, index: int, count: int, seconds: float) -> None:
    if (posted := board.read("status")) is None:  # Of the others but the first, nothing is known.
        posted = [[other, None, ""] for other in range(1, count)]
    statuses = {other: Status(*status) for other, *status in filter(None, posted)} | {
        index: _status()
    }
    failure = Failure(1, verdict(statuses, count, seconds))
    with contextlib.suppress(OSError):
        if (member := membership.current()) and member.report:
            failure.save(Path(member.report))
            threading.Event().wait(60)  # The launcher shows it once, and ends all its processes.
    with contextlib.suppress(OSError):  # The stuck thread may hold the lock of `sys.stderr`.
        os.write(2, f"{failure.message}\n".encode(errors="backslashreplace"))
    os._exit(failure.status)
