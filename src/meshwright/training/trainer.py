"""The trainer: a task, running under a plan."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from meshwright.collector import collector_paused
from meshwright.distributed import watchdog
from meshwright.distributed.agreement import exchange
from meshwright.errors import Error, whole_number
from meshwright.planner import search
from meshwright.plans.plan import Plan
from meshwright.runtime.engine import Placed
from meshwright.sharding.patterns import as_patterns
from meshwright.task import Task, traced
from meshwright.training.assigning import ReadOnly, assign
from meshwright.training.checkpoints import folders
from meshwright.training.evaluation import evaluate_all, is_data_set
from meshwright.training.fit import fit
from meshwright.training.job import Job
from meshwright.training.loop import Options
from meshwright.training.metrics import logging
from meshwright.training.profiling import fit_profiled
from meshwright.training.result import Result


class Trainer:
    """Trains a task under a plan, with the result of a plain loop on one device.

    `plan` defaults to `mw.plan(task)`. In a job of several processes, every process makes the same
    calls with the same batches.
    """

    def __init__(self, task: Task, plan: Plan | None = None) -> None:
        if plan is not None and not isinstance(plan, Plan):
            raise TypeError(f"plan must be an mw.Plan from mw.plan, not {type(plan).__name__}.")
        with watchdog.excused():
            self._running = Job(traced(task), plan or search.plan(task))
        self._running.warn_of_interaction()

    @property
    def _in_fit_elsewhere(self) -> bool:
        """Whether another thread than the caller's is in `fit`."""
        return self._running.driver not in (None, threading.get_ident())

    @property
    def _job(self) -> Job:
        """The job, with no step in flight. The thread that reads `fit`'s data takes it as it is."""
        if not self._in_fit_elsewhere:
            with watchdog.watching():
                self._running.stepper.settle()
        elif jax.process_count() > 1:
            raise Error(
                "Another thread used the trainer during fit, and its programs would reach the "
                "hosts in different orders. If the data ask for the model, pass prefetch=0."
            )
        return self._running

    @property
    def plan(self) -> Plan:
        return self._running.plan

    @property
    def steps(self) -> int:
        """The number of steps done. One that was not finite does not count."""
        return (self._running if self._in_fit_elsewhere else self._job).steps

    @property
    def variables(self) -> Mapping[str, jax.Array]:
        """Each variable by path, where it lies. The next step reuses these arrays' memory."""
        return ReadOnly(self._job.engine.by_path("variables"))

    @property
    def slots(self) -> Mapping[str, jax.Array]:
        """Each array of the optimizer's state by its path there, such as `0/mu/head/kernel`."""
        return ReadOnly(self._job.engine.by_path("slots"))

    def assign(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace variables by path. Each keeps its shape, type, layout and optimizer state."""
        assign(self._job, arrays)

    def model(self) -> Any:
        """A copy of the model in the user's own type, whole on every process, adapters merged."""
        model = self._job.task.base_model
        return model.frame.build({path: self._job.whole(path) for path in model.shapes})

    def step(self, batch: Any) -> Result:
        """Train on one batch. One that is refused, or whose step is not finite, changes nothing."""
        # Settling may launch a program, which must come at the same point on every process.
        job = self._running if jax.process_count() == 1 else self._job
        with watchdog.watching():
            result = job.result(job.step(_agreed(job, batch)))
        job.position = job.position.after(batch)
        return result

    def evaluate(self, batch: Any) -> Result:
        """The loss and `aux` in inference mode, changing no state.

        Given an iterable of batches, it returns what they would give as one batch.
        """
        if is_data_set(self._job, batch):
            return evaluate_all(self._job, batch)
        return self._job.evaluate(_agreed(self._job, batch))

    def predict(self, fn: Callable[..., Any], batch: Any) -> Any:
        """`fn(model, batch)` in inference mode under the plan, changing no state.

        Arrays with rows come back whole and in order, on every process. The batch needs only what
        `fn` reads. Each new function is compiled, so define it once.
        """
        if not callable(fn):
            raise TypeError(
                f"predict takes a function `fn(model, batch)`, not {type(fn).__name__}."
            )
        return self._job.predict(fn, _agreed(self._job, batch))

    def save(
        self, folder: str | os.PathLike[str], *, keep: int | None = 3, wait: bool = True
    ) -> None:
        """Add a checkpoint to `folder`, then remove all but the last `keep` (`None` keeps all).

        With `wait=False` it returns once the arrays are copied to the host, and writes them in the
        background. The next `save` or `restore`, and the end of the process, wait for that.
        """
        from meshwright.training.checkpoints import saving  # TensorStore loads only on use.

        keep = None if keep is None else whole_number("keep", keep)
        with collector_paused(), watchdog.watching():
            saving.start(self._job, folders.locate(folder), keep)
            if wait or not saving.ENDS_AT_EXIT:
                saving.finish()

    def restore(
        self, folder: str | os.PathLike[str], *, only: str | Iterable[str] | None = None
    ) -> None:
        """Go on from the newest whole checkpoint in `folder`, whichever plan saved it.

        `folder` may also be one checkpoint. With `only`, it is a warm start: the variables that
        those patterns match are taken, from any model that has them, and nothing else. If this
        raises, the trainer is as it was.
        """
        from meshwright.training.checkpoints import restoring

        if only is None:
            restoring.restore(self._job, folders.locate(folder))
        else:
            restoring.warm_start(self._job, folders.locate(folder), as_patterns(only, "only"))

    def fit(
        self,
        batches: Iterable[Any],
        steps: int | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        keep: int | None = 3,
        eval_batches: Iterable[Any] | None = None,
        eval_every: int | None = None,
        on_step: Callable[[int, Result], object] | None = None,
        log: Callable[[dict[str, Any]], object] | None = None,
        metrics: str | os.PathLike[str] | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        prefetch: int = 2,
        progress: bool = True,
        profile: str | os.PathLike[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Train on `batches`, and stop with an error at a step that is not finite.

        Args:
            batches: Any iterable of batches, such as a list, a generator or a Grain data set.
            steps: The value of `self.steps` at which to stop. By default, when the batches end.
            checkpoints: A folder, or an address in `gs://` or `s3://`, to resume from and to save
                into: in the background as training runs, after the last step, and before exiting
                on SIGTERM or Ctrl-C. Pass the data from their start each time; those already
                trained on are skipped. The checkpoints of a run with other starting weights or
                data are refused.
            save_every: Save after every so many steps. By default, every ten minutes.
            keep: How many checkpoints stay in the folder. `None` keeps all.
            eval_batches: A data set to evaluate after the last step.
            eval_every: Also evaluate it after every so many steps.
            on_step: Called with the step's number, from 1, and its result, before the next step
                is dispatched. If it returns `True` on any process, the run ends there: it is
                evaluated and saved.
            log: Called on the first process with each step's record, while the next step runs.
                What it changes in the record also reaches `metrics` and `tensorboard`.
            metrics: A file to which each record is added as a line of JSON.
            tensorboard: A folder in which the records are written for TensorBoard.
            prefetch: How many batches another thread reads ahead. With 0, or batches in arrays on
                several devices, there is no thread.
            progress: Whether the first process shows a progress bar on standard error.
            profile: A folder for a Perfetto trace of the three steps after the first. The measured
                step time and MFU are then shown beside the plan's estimate.

        Returns:
            For each step, a dictionary with `step`, `loss`, `grad_norm`, `rows` and `seconds`,
            and with `tokens`, `learning_rate` and `eval_loss` where they are known. If `aux` is a
            dictionary its scalars are there under their keys, and an evaluation's after `eval_`.
        """
        self._running.task.require_optimizer()
        folder = None if checkpoints is None else folders.locate(checkpoints)
        options = Options(
            steps=steps,
            checkpoints=folder,
            save_every=save_every,
            keep=keep,
            eval_batches=eval_batches,
            eval_every=eval_every,
            on_step=on_step,
            log=log,
            prefetch=prefetch,
            progress=progress,
        )
        with watchdog.watching(), logging(log, metrics, tensorboard) as everywhere:
            options = dataclasses.replace(options, log=everywhere)
            if profile is None:
                return fit(self._job, batches, options)
            return fit_profiled(self._job, batches, options, profile)


def _agreed(job: Job, batch: Any) -> Placed:
    """The batch on the devices, once every process is known to have the same."""
    incoming = job.receive(batch)
    if len(set(exchange(incoming.digest))) > 1:
        incoming.require_same()
    return incoming.placed()
