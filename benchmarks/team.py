"""A contender's processes, as the harness drives them."""

import dataclasses
import json
import select
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright.distributed.hosts import Hosts
from meshwright.distributed.launcher import members

_TIMEOUT_SECONDS = 600


class Team:
    """Pinned processes that use no time between calls of `step`. A context manager."""

    def __init__(self, name, machine, settings):
        self.name = name
        self.losses, self.peak_bytes, self._asked = [], 0, 0
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory()
        arguments = (name, json.dumps(dataclasses.asdict(machine)), json.dumps(settings))
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *arguments],
                cwd=Path(__file__).parents[1],
                env=machine.environment(member),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
            )
            for member in members(machine.processes, Hosts(), Path(self._folder.name))
        ]

    def step(self):
        """Take one step, and return the seconds that the slower process took."""
        self.ask(1)
        return self._reply()

    def ask(self, steps):
        """Start steps, without waiting for them."""
        self._asked += steps
        try:
            for process in self._processes:
                process.stdin.write(b"\n" * steps)
        except BrokenPipeError:
            self._fail("ended")

    def wait(self):
        while len(self.losses) < self._asked:
            self._reply()

    def _reply(self):
        waiting, replies = [process.stdout for process in self._processes], []
        while waiting:
            ready, _, _ = select.select(waiting, [], [], _TIMEOUT_SECONDS)
            if not ready:
                self._fail(f"took more than {_TIMEOUT_SECONDS} s for a step")
            waiting.remove(ready[0])
            replies.append(json.loads(ready[0].readline() or self._fail("ended")))
        seconds, losses, peaks = zip(*replies, strict=True)
        self.peak_bytes = max(peaks)
        self.losses.append(losses[0])
        return max(seconds)

    def _fail(self, what):
        self._log.seek(0)
        sys.exit(f"{self._log.read()}\nA process of {self.name} {what}.")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()
        self._log.close()
