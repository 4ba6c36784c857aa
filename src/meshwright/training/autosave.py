"""When `fit` saves: by the step or the clock, when a signal asks it to stop, and at its end."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator, Sequence

import jax

from meshwright.distributed import membership
from meshwright.distributed.signals import stop_requests
from meshwright.errors import Error
from meshwright.storage.places import Place
from meshwright.training.checkpoints import saving, trial
from meshwright.training.job import Job
from meshwright.training.lockstep import StopRequest

_SECONDS_BETWEEN_SAVES = 600


class Autosave:
    """One `fit`'s saves into one folder."""

    def __init__(
        self, job: Job, folder: Place, every: int | None, keep: int | None, requests: Sequence[int]
    ) -> None:
        self._job, self._folder, self._every, self._keep = job, folder, every, keep
        self._requests = requests
        self._saved_step, self._saved_at = job.steps, time.monotonic()

    @property
    def asked(self) -> bool:
        """Whether a signal has asked this process to stop."""
        return bool(self._requests)

    def check(self) -> None:
        """Raise if this process knows of a reason to stop: a signal, or a save that failed."""
        if self._requests:
            raise StopRequest(max(self._requests))
        saving.check()

    def news(self) -> int | None:
        """For the other processes: the last saved step, if by this one's clock it is long ago."""
        late = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        return self._saved_step if late else None

    def due(self, step: int, news: Sequence[int | None]) -> bool:
        """Whether to save after this step, given every process's `news`, which may be stale."""
        return step % self._every == 0 if self._every else self._saved_step in news

    def save(self) -> None:
        """Start saving, unless this step is saved already."""
        if self._job.steps != self._saved_step:
            saving.finish()
            saving.start(self._job, self._folder, self._keep)
            self._saved_step, self._saved_at = self._job.steps, time.monotonic()

    def finish(self) -> list[Error]:
        """Save the last step and wait for it, even if the save before failed. Returns failures."""
        failures = []
        for action in (saving.finish, self.save, saving.finish):
            try:
                action()
            except Error as error:
                failures.append(error)
        return failures

    def stopped(self, request: StopRequest) -> BaseException:
        """Say that the last step is saved, and return the exception with which to end."""
        (number,) = request.args
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):  # SIGHUP means that the terminal has gone.
                print(
                    f"Stopped by {signal.Signals(number).name}, with step {self._job.steps} saved "
                    f"in '{self._folder}'. Run the same again to resume.",
                    file=sys.stderr,
                )
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def autosaving(job: Job, folder: Place, every: int | None, keep: int | None) -> Iterator[Autosave]:
    """Collect the signals while a loop runs. If it fails, the save in flight still completes."""
    saving.settle()
    trial.try_out(job, folder)
    with stop_requests() as requests, membership.saving_before_stopping():
        try:
            yield Autosave(job, folder, every, keep, requests)
        except (Exception, SystemExit):
            saving.wait_alone()
            raise
