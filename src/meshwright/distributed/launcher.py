"""The launcher, like `torchrun`: starts a host's processes and ends them together. No JAX."""

import contextlib
import dataclasses
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshwright.distributed import cores, worker
from meshwright.distributed.failure import Failure
from meshwright.distributed.hosts import Hosts
from meshwright.distributed.membership import Member, heartbeat_seconds
from meshwright.distributed.signals import stop_requests
from meshwright.errors import Error, whole_number

_POLL_SECONDS = 0.02
# How long after a failure to look for its cause: a process that is killed makes the others fail.
_SETTLE_SECONDS = 0.2
# How long the processes have to end by themselves, once they are asked to stop.
_GRACE_SECONDS = 5.0
# How much longer, if they first finish a step and save it.
_SAVING_SECONDS = 1800.0
# `timeout` and the like send a signal twice at once. A later one means not to wait.
_ECHO_SECONDS = 1.0

# The leader of the job's process group. Its input closes when the launcher ends in any way,
# SIGKILL included, and it then kills the group: the workers and whatever they started.
_GUARD = "trap '' INT TERM HUP; read -r line; kill -s KILL 0"


def launch(
    program: Sequence[str], processes: int, restarts: int = 0, hosts: Hosts | None = None
) -> int:
    """Run `program` (a script or `-m` and a module, then arguments) in several processes.

    Returns the job's exit status. When one process fails, all end and its error is printed once.
    They start again up to `restarts` times, unless the input was bad or they were asked to stop.
    """
    if os.name != "posix":
        raise Error("Starting several processes needs Linux or macOS. Use one process, or WSL.")
    processes, hosts = whole_number("processes", processes), hosts or Hosts()
    restarts = whole_number("restarts", restarts, least=0)
    # By then the other hosts have given up too, and no new process meets an old one.
    pause = (heartbeat_seconds() + 2) * (hosts.count > 1)
    with contextlib.suppress(KeyboardInterrupt), stop_requests() as requests:
        for attempt in itertools.count(1):
            if (failure := _attempt(program, processes, hosts, requests)) is None:
                return 0
            _show(failure)
            if failure.final or attempt > restarts:
                return failure.status
            when = f" in {pause} s, once the other hosts have ended" if pause else ""
            print(f"Starting again ({attempt} of {restarts}){when}.", file=sys.stderr)
            resume = time.monotonic() + pause
            while not requests and time.monotonic() < resume:
                time.sleep(_POLL_SECONDS)
            if requests:
                return 128 + requests[0]
    _show(Failure(128 + signal.SIGINT))
    return 128 + signal.SIGINT


def members(count: int, hosts: Hosts, folder: Path) -> list[Member]:
    """The places of this host's `count` processes, with cores for each."""
    coordinator, address = hosts.addresses()
    usable = cores.available()
    return [
        Member(
            coordinator=coordinator,
            count=count * hosts.count,
            index=count * (hosts.rank or 0) + i,
            cores=cores.share(usable, i, count),
            hosts=hosts.count,
            address=address,
            saving=str(folder / f"{i}.saving"),
            report=str(folder / f"{i}.json"),
        )
        for i in range(count)
    ]


@dataclasses.dataclass(frozen=True)
class _Worker:
    member: Member
    process: subprocess.Popen[bytes]

    @property
    def report(self) -> Path:
        return Path(self.member.report or "")

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None or self.report.exists()

    @property
    def saving(self) -> bool:
        return not self.ended and os.path.exists(self.member.saving or "")


def _attempt(
    program: Sequence[str], processes: int, hosts: Hosts, requests: Sequence[int]
) -> Failure | None:
    with (
        tempfile.TemporaryDirectory(prefix="meshwright-") as name,
        _started(program, members(processes, hosts, Path(name))) as (guard, workers),
    ):
        return _supervise(guard, workers, requests)


def _show(failure: Failure) -> None:
    if sys.stderr.isatty():
        # A progress bar that was killed leaves its line open and the cursor hidden.
        print("\x1b[?25h", file=sys.stderr)
    if failure.message:
        print(failure.message, file=sys.stderr)


@contextlib.contextmanager
def _started(
    program: Sequence[str], job: Sequence[Member]
) -> Iterator[tuple[subprocess.Popen[bytes], list[_Worker]]]:
    workers: list[_Worker] = []
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0
    ) as guard:
        try:
            for member in job:
                # -P keeps the working folder off the import path, as `python script.py` does.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker.__name__, *program],
                    env=os.environ | member.environment(),
                    stdin=subprocess.DEVNULL,
                    process_group=guard.pid,
                )
                workers.append(_Worker(member, process))
            yield guard, workers
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)
            for each in workers:
                each.process.kill()  # It may have left the group.
                each.process.wait()


def _supervise(
    guard: subprocess.Popen[bytes], workers: Sequence[_Worker], requests: Sequence[int]
) -> Failure | None:
    while not requests:
        statuses = [each.process.poll() for each in workers]
        if all(status == 0 for status in statuses):
            return None
        if any(statuses) or any(each.report.exists() for each in workers):
            time.sleep(_SETTLE_SECONDS)
            return _first_failure(workers)
        if guard.poll() is not None:
            return Failure(1, "The process that guards the job was killed, so the job has ended.")
        time.sleep(_POLL_SECONDS)

    os.killpg(guard.pid, requests[0])
    asked = busy = time.monotonic()
    echoes = len(requests)
    while not all(each.ended for each in workers) and time.monotonic() < busy + _GRACE_SECONDS:
        if time.monotonic() < asked + _ECHO_SECONDS:
            echoes = len(requests)
        elif len(requests) > echoes:
            break
        if all(each.saving for each in workers):
            busy = min(time.monotonic(), asked + _SAVING_SECONDS)
        time.sleep(_POLL_SECONDS)
    # A save that failed must not pass for one that was made.
    reports = [Failure.load(each.report) for each in workers if each.report.exists()]
    refused = (report for report in reports if report.refused)
    return dataclasses.replace(next(refused, Failure(128 + requests[0])), final=True)


def _first_failure(workers: Sequence[_Worker]) -> Failure:
    died = [(each.member, status) for each in workers if (status := each.process.poll())]
    if not died:
        written = [each.report for each in workers if each.report.exists()]
        return Failure.load(min(written, key=lambda report: report.stat().st_mtime_ns))
    # JAX aborts a process that loses the coordinator, so any other death is the likelier cause.
    member, status = min(died, key=lambda death: death[1] == -signal.SIGABRT)
    name = f"Process {member.index} of {member.count}"
    if status > 0:
        return Failure(status, f"{name} exited with status {status}.")
    hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
    cause = f"signal {-status} ({signal.strsignal(-status)})"
    return Failure(128 - status, f"{name} was ended by {cause}.{hint}")
