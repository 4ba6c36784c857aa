"""The entry point of a launched process: runs the user's program, and reports how it failed.

Usage: python -m meshwright.distributed.worker (SCRIPT | -m MODULE) [ARGS]
"""

import contextlib
import io
import runpy
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from meshwright.distributed import cores, membership
from meshwright.distributed.failure import BAD_INPUT, Failure
from meshwright.distributed.signals import STOP_SIGNALS
from meshwright.errors import Error
from meshwright.text.terminal import SharedText


class _Echo(io.TextIOWrapper):
    """The standard output of a process other than the first. It leaves shared text to that one."""

    _dropped = False

    def write(self, text: str) -> int:
        ends_it, self._dropped = self._dropped and text == "\n", isinstance(text, SharedText)
        return len(text) if ends_it or self._dropped else super().write(text)


def main(*program: str) -> None:
    """Run `program` as this process's member of the job."""
    member = membership.current()
    if member is None or member.report is None:
        sys.exit("This module is started by `meshwright launch`.")
    cores.pin(member.cores)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whole lines do not interleave, and are not lost when another process fails.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
        if member.index:
            own = sys.stdout
            sys.stdout = _Echo(own.buffer, own.encoding, own.errors, line_buffering=True)
    try:
        _run(*program)
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return
        _fail(_describe(error, member), Path(member.report))
    jax = sys.modules.get("jax")
    if jax and member.index == 0 and member.count > 1 and not jax.distributed.is_initialized():
        print(
            "Warning: the processes ended without being joined. Unless the script calls "
            "mw.initialize() first, each does the whole job alone.",
            file=sys.stderr,
        )


def _run(script: str, *arguments: str) -> None:
    if script == "-m":
        sys.argv = list(arguments)
        if arguments[0].partition(".")[0] != "meshwright":
            sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [script, *arguments]
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(script, run_name="__main__")


def _describe(error: BaseException, member: membership.Member) -> Failure:
    name = f"Process {member.index} of {member.count}"
    match error:
        case Error():
            return Failure.of_error(error)
        case KeyboardInterrupt():
            return Failure(128 + signal.SIGINT, final=True)
        case SystemExit(code=int(status)) if status - 128 in STOP_SIGNALS:
            return Failure(status, final=True)
        case SystemExit(code=int(status)):
            final = status == BAD_INPUT
            return Failure(status % 256 or 1, f"{name} exited with status {status}.", final, final)
        case SystemExit(code=message):
            return Failure(1, str(message))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return Failure(1, f"{name} failed.\n{''.join(lines).rstrip()}")


def _fail(failure: Failure, report: Path) -> NoReturn:
    # The launcher ends all the processes at once. If this one left first, the others would
    # each add an error of their own about the lost connection.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    failure.save(report)
    while True:
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
