"""Running `plan --check` in a child process, as a compiler that aborts ends its process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.distributed.signals import stop_requests

_VARIABLE = "MESHWRIGHT_CHECK_RECORD"
_POLL_SECONDS = 0.1


def in_child() -> bool:
    return _VARIABLE in os.environ


@contextlib.contextmanager
def compiling(plan: Mapping[str, Any]) -> Iterator[None]:
    """In the child: leave the plan's JSON for the parent, should this block never end."""
    record = Path(os.environ[_VARIABLE])
    record.write_text(json.dumps(plan))
    try:
        yield
    finally:
        record.unlink()


def run_in_child(arguments: Sequence[str], as_json: bool) -> int:
    """Run the command and return its status. If it dies, say so, and print the plan's JSON."""
    with tempfile.TemporaryDirectory(prefix="meshwright-") as folder, stop_requests() as requests:
        record = Path(folder, "plan.json")
        command = [sys.executable, "-P", "-m", "meshwright", *arguments]
        child = subprocess.Popen(
            command, env=os.environ | {_VARIABLE: str(record)}, close_fds=False
        )
        try:
            while child.poll() is None:
                if requests:  # The compiler does not stop for Ctrl-C.
                    return 128 + requests[0]
                time.sleep(_POLL_SECONDS)
        finally:
            child.kill()
            status = child.wait()
        unfinished = record.exists()
        if unfinished and as_json:
            print(record.read_text(), flush=True)
    if status < 0 or unfinished:
        print(_death(status, unfinished), file=sys.stderr)
        return 128 - status if status < 0 else status or 1
    return status


def _death(status: int, in_compiler: bool) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    if not in_compiler:
        return f"The command {how}, outside the compiler."
    hint = "Its last words are above. Try without XLA_FLAGS, or with another plan."
    if status == -signal.SIGKILL:
        hint = "It may have run out of this machine's memory."
    return f"The compiler {how}, so the step is not checked. {hint} The plan and its files stand."
