"""The training loop: it reads each step's metrics a step late, and saves whatever ends it."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.distributed import watchdog
from meshwright.distributed.agreement import exchange
from meshwright.errors import Error, whole_number
from meshwright.frontends.base import is_inexact, path_of
from meshwright.sharding.placement import is_key
from meshwright.storage.places import Place
from meshwright.training.evaluation import evaluate_all
from meshwright.training.feed import Feed, Item
from meshwright.training.job import Job
from meshwright.training.lockstep import Lockstep, StopRequest
from meshwright.training.progress import FIGURES, ProgressBar
from meshwright.training.result import Result
from meshwright.training.stepping import Attempt

if TYPE_CHECKING:
    from meshwright.training.autosave import Autosave

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Trainer.fit`, which describes them."""

    steps: int | None
    checkpoints: Place | None
    save_every: int | None
    keep: int | None
    eval_batches: Iterable[Any] | None
    eval_every: int | None
    on_step: Callable[[int, Result], object] | None
    log: Callable[[Record], object] | None
    prefetch: int
    progress: bool

    def __post_init__(self) -> None:
        whole_number("prefetch", self.prefetch, least=0)
        if self.steps is not None:
            whole_number("steps", self.steps, least=0)
        if self.keep is not None:
            whole_number("keep", self.keep)
        if self.save_every is not None:
            whole_number("save_every", self.save_every)
            if self.checkpoints is None:
                raise Error("save_every needs a folder to save into. Pass checkpoints too.")
        if self.eval_every is not None:
            whole_number("eval_every", self.eval_every)
            if self.eval_batches is None or iter(self.eval_batches) is self.eval_batches:
                raise Error(
                    "eval_every needs eval_batches that can be read more than once. "
                    "Pass a list or a data set, not an iterator."
                )
        for name in ("on_step", "log"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise TypeError(f"{name} must be a function, not {type(given).__name__}.")

    @property
    def visible(self) -> bool:
        return self.progress and jax.process_index() == 0


class Loop:
    """One call of `fit`. Without `on_step`, it dispatches a step before it reads the last one."""

    def __init__(self, job: Job, feed: Feed, options: Options) -> None:
        self._job, self._feed, self._options = job, feed, options
        # One process alone may have a callback, and all must make the same calls.
        wishes = exchange([options.on_step is None, options.prefetch > 0])
        self._ahead = all(ahead for ahead, _ in wishes)
        self._left = math.inf if options.steps is None else options.steps - job.steps
        self._autosave: Autosave | None = None
        lead = all(map(all, wishes)) and jax.process_count() > 1
        self._lockstep = Lockstep(
            self._fetch, lambda: self._autosave and self._autosave.news(), lead
        )
        self._unreported: collections.deque[tuple[Attempt, Item]] = collections.deque()
        self._spare: list[Item] = []
        self._history: list[Record] = []
        self._began = time.perf_counter()
        self.stopped = False
        """Whether `on_step` has ended the run."""

    def run(self, last_step: int | None) -> list[Record]:
        """Train, and return each step's record."""
        job, options = self._job, self._options
        with contextlib.ExitStack() as stack:
            if options.checkpoints is not None:
                from meshwright.training.autosave import autosaving

                saves = autosaving(job, options.checkpoints, options.save_every, options.keep)
                self._autosave = stack.enter_context(saves)
            stack.callback(self._put_back)
            job.driver = threading.get_ident()
            self._bar = stack.enter_context(
                ProgressBar(job.steps, last_step, visible=options.visible)
            )
            self._began = time.perf_counter()
            self._train()
            self._end()
        return self._history

    def _train(self) -> None:
        job, autosave = self._job, self._autosave
        for item in self._lockstep:
            if not self._report():  # Data that ask for the model have settled the step before.
                self._spare.append(item)
                return
            if not self._history and not self._unreported:
                job.run = job.run.reading(self._feed.reader.facts)
            # A process that fails here has left the others inside the step, out of reach.
            with self._catching() if jax.process_count() == 1 else contextlib.nullcontext():
                self._unreported.append((job.step(item[0].placed(), item[1]), item))
            number = self._unreported[-1][0].number if self._unreported else job.steps
            saves = autosave is not None and autosave.due(number, self._lockstep.extras)
            if saves or self._evaluates(number) or not self._ahead:
                job.stepper.settle()
            if not self._report():
                return
            if saves:
                self._save()
                self._began = time.perf_counter()

    def _end(self) -> None:
        """Save the last step, evaluate it, and raise on every process what failed on any."""
        lockstep, autosave = self._lockstep, self._autosave
        self._job.stepper.settle()
        late = self._history[-1] if self._history and not self._unreported else None
        self._report(last=lockstep.outcome() is None)
        if late and "eval_loss" not in late and lockstep.outcome() is None:
            logged = set(late)
            self._evaluate(late, last=True)
            if "eval_loss" in late:  # Its step is in the log already.
                self._show(late, {k: x for k, x in late.items() if k == "step" or k not in logged})
        unsaved = autosave.finish() if autosave is not None else []
        if autosave is not None:
            with self._catching():
                autosave.check()
        failure = lockstep.outcome()
        if unsaved and (failure is None or isinstance(failure, StopRequest)):
            failure = unsaved[0]
        for error in (error for error in unsaved if str(error) != str(failure)):
            warnings.warn(str(error), stacklevel=6)
        if isinstance(failure, StopRequest) and autosave is not None:
            failure = autosave.stopped(failure)
        if failure is not None:
            raise failure

    def _fetch(self) -> Item | None:
        if self._autosave is not None:
            self._autosave.check()
        if not self._left:
            return None
        self._left -= 1
        item = self._feed.take(int(min(self._options.prefetch, self._left)))
        if item is not None:
            self._job.check(item[0].shape)
        return item

    def _report(self, last: bool = False) -> bool:
        """Report the steps that are settled. Returns whether none of them had a fault."""
        options = self._options
        while self._unreported and (self._unreported[0][0].done or self._unreported[0][0].fault):
            attempt, _ = self._unreported.popleft()
            if attempt.fault is not None:
                self._lockstep.fail(attempt.fault)
                return False
            result = self._job.result(attempt)
            record = _record(attempt, result, time.perf_counter() - self._began)
            self._history.append(record)
            final = attempt.number == options.steps or (last and not self._unreported)
            if final or self._evaluates(attempt.number):
                self._evaluate(record, final)
            self._show(record, dict(record))
            stops = False
            if options.on_step is not None and self._lockstep.failure is None:
                with self._catching(), watchdog.watching("on_step"):
                    stops = _is_true(options.on_step(attempt.number, result))
            if not self._ahead and any(exchange(stops)):
                self.stopped, self._left = True, 0
            self._began = time.perf_counter()
        return True

    def _evaluates(self, step: int) -> bool:
        return self._options.eval_every is not None and step % self._options.eval_every == 0

    def _evaluate(self, record: Record, last: bool) -> None:
        if (batches := self._options.eval_batches) is not None:
            if last:  # An evaluation may be long, and a job may be killed in it.
                self._save()
            with self._catching():
                result = evaluate_all(self._job, batches)
                found = {"loss": float(result.loss), **_scalars(result.aux)}
                record |= {f"eval_{key}": value for key, value in found.items()}

    def _save(self) -> None:
        if self._autosave is not None:
            with self._catching():
                self._autosave.save()

    def _show(self, record: Record, logged: Record) -> None:
        with self._catching():
            self._bar.show(record)
            if self._options.log is not None and jax.process_index() == 0:
                with watchdog.watching("the log"):
                    self._options.log(logged)

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        """An exception ends the loop in good order, on every process."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and (
                not self._autosave or self._autosave.asked
            ):
                raise  # There is nothing to save, or the user will not wait for it.
            self._lockstep.fail(error)

    def _put_back(self) -> None:
        self._job.driver = None
        dropped = [item for attempt, item in self._unreported if attempt.dropped]
        self._feed.pause([*dropped, *self._spare, *self._lockstep.unused])


def _is_true(answer: object) -> bool:
    """Only a truth value counts, as a callback may return whatever its last call did."""
    is_flag = getattr(answer, "dtype", None) == np.bool_ and np.ndim(answer) == 0  # type: ignore[arg-type]
    return answer is True or (is_flag and bool(answer))


def _scalars(aux: Any) -> Record:
    """Those of a dictionary, by path. One with the name of a figure of ours goes under `aux/`."""
    leaves = jax.tree.leaves_with_path(aux) if isinstance(aux, Mapping) else []
    found = {path_of(keys): x for keys, x in leaves if isinstance(x, jax.Array) and not x.ndim}
    return {
        f"aux/{key}" if key in FIGURES else key: (float if is_inexact(x) else int)(np.asarray(x))
        for key, x in found.items()
        if not (is_key(x) or jnp.iscomplexobj(x))
    }


def _record(attempt: Attempt, result: Result, seconds: float) -> Record:
    shape, (norm, *rates) = attempt.batch.shape, attempt.outputs[attempt.norm_index :]
    record = {"step": attempt.number, "loss": float(attempt.outputs[0]), "grad_norm": float(norm)}
    record["rows"] = shape.rows
    if (ids := shape.token_ids) is not None:
        record["tokens"] = math.prod(ids.shape)
    if rates:
        record["learning_rate"] = float(rates[0])
    return record | {"seconds": seconds} | _scalars(result.aux)
