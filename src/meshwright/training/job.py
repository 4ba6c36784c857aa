"""A running job: the engine, its compiled programs, and how far it has come."""

import collections
import contextlib
import dataclasses
import functools
import secrets
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from meshwright.adapters.model import AdaptedFrame
from meshwright.distributed import watchdog
from meshwright.distributed.agreement import from_first
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.step import lower
from meshwright.planner.review import example_analysis
from meshwright.plans.plan import Plan
from meshwright.runtime import guard
from meshwright.runtime.engine import Placed, Program
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.start import start
from meshwright.sharding.batches import BatchShape
from meshwright.storage.places import Place
from meshwright.task import TracedTask
from meshwright.training.feed import Feed, Incoming
from meshwright.training.identity import Run, is_hyperparameter
from meshwright.training.position import Position
from meshwright.training.result import Result
from meshwright.training.stepping import Attempt, Stepper
from meshwright.variables.abstract_model import takes
from meshwright.variables.sources import loaded_weights

_MANY_SHAPES = 8


class Job:
    """What `Trainer`, `fit` and evaluation share."""

    def __init__(self, task: TracedTask, plan: Plan) -> None:
        self.task, self.plan = task.under(plan.fuse), plan
        self.engine = start(self.task, plan)
        self.stepper = Stepper(task.trained)
        self.start = loaded_weights(task.abstract_model)
        """What this job's own `init` loaded. `run` may be one that it has taken over."""
        self.hyperparameters = {
            slot.path: float(self.engine.copy("slots", slot.path))
            for slot in task.slots
            if is_hyperparameter(slot)
        }
        """By path, the values that the code gave to `optax.inject_hyperparams`."""
        name = from_first(secrets.token_hex(8))
        self.run = Run(name, self.start, hyperparameters=self.hyperparameters)
        self.position = Position()
        self.restored = False
        """Whether `position` comes from a checkpoint, and no `fit` has gone on from it yet."""
        self.feed: Feed | None = None
        """The last `fit`'s, if it was given an iterator, which the next may go on reading."""
        self.folders: set[Place] = set()
        """The checkpoint folders that the job has saved into or restored from."""
        self.checkpoint: str | None = None
        """The last that it saved or restored, as `Run.resumed` names them."""
        self.frozen_copies: dict[Place, str] = {}
        """By checkpoint folder, the name of its copy of the frozen weights as they are now."""
        self.ran_out = False
        """Whether the last `fit` read its data to their end."""
        self.has_restored = False
        self.resumed: Place | None = None
        """The folder from which `fit` restored by itself, if that was the last restore."""
        self.passes: collections.Counter[Place | None] = collections.Counter()
        """By checkpoint folder, how many calls of `fit` without `steps` have ended."""
        self.driver: int | None = None
        """The thread that is in `fit`, if one is."""
        self._programs: dict[Hashable, tuple[Program, BatchAnalysis]] = {}
        self._predicting = functools.lru_cache(_MANY_SHAPES)(_predicting)
        self._shapes: set[Hashable] = set()

    @property
    def steps(self) -> int:
        """The steps that are known to be done."""
        return self.stepper.steps

    def copy(self, path: str) -> jax.Array:
        """The whole of a variable that is held, on this process. Every process must call this."""
        return self.engine.copy("variables", path)

    def whole(self, path: str) -> jax.Array:
        """The same for one of the user's variables, with any adapter merged in."""
        frame = self.task.abstract_model.frame
        found = (
            frame.variable(path, self.copy) if isinstance(frame, AdaptedFrame) else self.copy(path)
        )
        return found

    def go_on_from(self, seed: int, plan: Plan, position: Position) -> None:
        """Take up a checkpoint's run. The caller then replaces all of the engine's arrays."""
        if seed != self.task.task.seed:  # An engine's programs have their seed compiled in.
            self.task = self.task.with_changes(seed=seed)
            self._programs.clear()
            del self.engine  # The devices may have no room for two.
            self.engine = start(self.task, plan)
        elif plan != self.plan:
            self._programs.clear()
        before, self.plan, self.position = self.plan, plan, position
        if before.microbatches == 1:
            self.warn_of_interaction()
        self.restored, self.has_restored, self.resumed = True, True, None
        if self.feed is not None and self.feed.reader.position.batches:
            self.feed = None

    def warn_of_interaction(self) -> None:
        """The plan may have been made by hand or for another loss, so its notes do not tell."""
        count = self.plan.microbatches
        if count > 1 and self.task.task.exact and (reason := example_analysis(self.task).inexact):
            warnings.warn(
                f"The rows interact: {reason}. With microbatches={count} the loss is the "
                "row-weighted mean of the micro-batches' losses, which is not the whole batch's. "
                "Use microbatches=1 for that.",
                stacklevel=3,
            )

    def receive(self, batch: Any) -> Incoming:
        """Check a batch and start moving it to the devices. Any thread may call this."""
        return Incoming.of(self.engine, *self.task.read(batch))

    def check(self, shape: BatchShape, training: bool = True) -> None:
        """Raise if the loss fails for a batch of this shape, before any device is asked to wait."""
        if (shape, self.plan.microbatches, training, training) not in self._programs:
            with watchdog.excused():
                self.task.analysis(shape, training)

    def step(self, batch: Placed, after: Position | None = None, training: bool = True) -> Attempt:
        """Dispatch a step. With `after`, it is one of `fit`'s, and ends at that position.

        `training` is the mode that the loss runs in.
        """
        self.task.require_optimizer()

        def on_done() -> None:
            if after is not None:
                self.position, self.restored = after, False

        program, analysis = self._program(batch.shape, self.plan.microbatches, True, training)
        norm_index, scaled = 1 + len(analysis.whole.aux), guard.scales_loss(analysis.whole)
        attempt = Attempt(program, batch, norm_index, scaled, on_done, stops=after is not None)
        self.stepper.start(attempt)
        return attempt

    def result(self, attempt: Attempt) -> Result:
        shape = attempt.batch.shape
        loss, *aux, norm = attempt.outputs[: attempt.norm_index + 1]
        _, analysis = self._program(shape, self.plan.microbatches, True, True)
        return Result(loss, analysis.whole.aux_tree(aux), norm, shape.rows)

    def evaluate(
        self, batch: Placed, microbatches: int | None = None, number: int | None = None
    ) -> Result:
        """Run the loss in inference mode. For `number`, see `evaluating`."""
        count = microbatches or self.plan.microbatches
        program, analysis = self._program(batch.shape, count, False, False)
        loss, *aux = program(batch, self._evaluation(number))
        return Result(loss, analysis.whole.aux_tree(aux), None, batch.shape.rows)

    def predict(self, fn: Callable[..., Any], batch: Placed) -> Any:
        """What `fn(model, batch)` gives in inference mode."""
        analysis = self._predicting(self.task, fn).analysis(batch.shape, False)
        _, *arrays = self.derived(analysis, batch, None)
        return analysis.whole.aux_tree(arrays)

    def derived(
        self, analysis: BatchAnalysis, batch: Placed, number: int | None
    ) -> Sequence[jax.Array]:
        """An evaluation of something other than the task's own loss."""
        if analysis not in self._programs:
            step = lower(self.task, self.plan, self.engine.stages.target, analysis, train=False)
            self._programs[analysis] = self.engine.program(step), analysis
        return self._programs[analysis][0](batch, self._evaluation(number))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, each batch with a `number` of its own draws random numbers of its own.

        It gets another key, and the model's streams advance. They are put back at the end.
        """
        before, weights = self.engine.portions(), self.task.abstract_model.trainable
        try:
            yield
        finally:
            for portion, array in before.items():
                if portion.kind == "variables" and portion.path not in weights:
                    self.engine.replace(portion, array)

    def with_start(self, digests: dict[str, str]) -> None:
        """Note that these were replaced. They count as loaded if the job has yet to begin."""
        if not self.task.frozen.isdisjoint(digests):
            self.frozen_copies.clear()
        if not self.steps and self.checkpoint is None:
            self.start = self.start | digests
            self.run = dataclasses.replace(self.run, start=self.start)

    def _evaluation(self, number: int | None) -> Controls:
        if number is None:
            return Controls(self.steps)
        return Controls(self.steps + number, Mode.ALWAYS)

    def _program(
        self, shape: BatchShape, microbatches: int, train: bool, training: bool
    ) -> tuple[Program, BatchAnalysis]:
        key = (shape, microbatches, train, training)
        if (found := self._programs.get(key)) is None:
            with watchdog.excused():
                analysis, target = self.task.analysis(shape, training), self.engine.stages.target
                step = lower(self.task, self.plan, target, analysis, microbatches, train)
                found = self._programs[key] = self.engine.program(step), analysis
            self._count_shape(shape)
        return found

    def _count_shape(self, shape: BatchShape) -> None:
        if shape not in self._shapes:
            self._shapes.add(shape)
            if len(self._shapes) == _MANY_SHAPES:
                warnings.warn(
                    f"The batches have come in {_MANY_SHAPES} shapes, and each new shape costs a "
                    "compilation. Pad or bucket them to a few shapes.",
                    stacklevel=5,
                )


def _predicting(task: TracedTask, fn: Callable[..., Any]) -> TracedTask:
    """The task whose `aux` is what `fn` returns."""

    def loss(model: Any, batch: Any, key: jax.Array, training: bool) -> tuple[float, Any]:
        offered = {"key": key, "training": training}
        return 0.0, fn(model, batch, **{k: x for k, x in offered.items() if takes(fn, k)})

    return task.with_changes(loss=loss)
