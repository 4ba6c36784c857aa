"""Simulating a schedule, for its makespan, its bubble and the order in which to dispatch it.

Each action starts once its stage is free and its input is there.
"""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence

from meshwright.errors import Error
from meshwright.schedules.action import Action
from meshwright.schedules.schedule import Schedule

Times = float | Sequence[float]


@dataclasses.dataclass(frozen=True)
class Simulation:
    """What a schedule takes. `actions`, `starts` and `ends` correspond, in no order of time."""

    makespan: float
    #: The share of all the stages' time in which they idle.
    bubble: float
    #: The most micro-batches that each stage holds. One chunk of `v` counts for `1/v`.
    activations: tuple[float, ...]
    actions: Sequence[Action] = dataclasses.field(repr=False)
    starts: Sequence[float] = dataclasses.field(repr=False)
    ends: Sequence[float] = dataclasses.field(repr=False)

    @property
    def peak_activations(self) -> float:
        """The micro-batches held by the fullest stage."""
        return max(self.activations)


def validate(schedule: Schedule) -> None:
    """Raise `Error` for a missing, repeated or misplaced action, or a deadlock.

    Each piece must also run its forward passes in the order of the micro-batches.
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"Expected a Schedule, as mw.schedules.build gives, not {schedule!r}.")
    _ = schedule.steps


def simulate(
    schedule: Schedule,
    forward: Times,
    backward: Times,
    backward_weights: Times = 0,
    transfer: Times = 0,
) -> Simulation:
    """Time a schedule. A backward pass that it does not split takes both backward times.

    A number is the time of one micro-batch in a stage's whole share of the model, which the
    stage's chunks divide equally. A list has a time for each piece, or for each cut in `transfer`.
    A transfer delays its receiver and occupies no stage. Within one stage it takes no time.

    >>> from meshwright.schedules import build
    >>> simulate(build("1f1b", stages=4, microbatches=9), forward=1, backward=2).bubble
    0.25
    """
    validate(schedule)
    steps, pieces = schedule.steps, schedule.pieces
    passes = {"forward": forward, "backward": backward, "backward_weights": backward_weights}
    f, b, w = (
        _each(name, value, pieces, "piece", schedule.chunks) for name, value in passes.items()
    )
    starts, ends = steps.run(f, b, w, _each("transfer", transfer, pieces - 1, "cut"))
    makespan = max(ends)
    busy = schedule.microbatches * math.fsum(f + b + w) / schedule.stages
    bubble = max(0.0, 1 - busy / makespan) if makespan else 0.0
    return Simulation(makespan, bubble, steps.microbatches_held, steps.actions, starts, ends)


def dispatch_order(schedule: Schedule, backward_weights: float = 1) -> tuple[Action, ...]:
    """All the actions by simulated start, for one thread to dispatch.

    Each comes after those that it waits for, and each stage's own order is kept.
    """
    run = simulate(schedule, 1, 1, backward_weights)
    # The sort is stable, so actions that take no time still follow what they wait for.
    return tuple(run.actions[n] for n in sorted(range(len(run.starts)), key=run.starts.__getitem__))


def _each(name: str, value: Times, count: int, unit: str, chunks: int = 1) -> list[float]:
    if not isinstance(value, Iterable):
        return [_seconds(name, value) / chunks] * count
    times = [_seconds(name, time) for time in value]
    if len(times) != count:
        raise Error(f"{name} has {len(times)} times. Give one number, or {count}: one per {unit}.")
    return times


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a list of numbers, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise Error(f"{name}={value} is not a time. Use a finite number, 0 or more.")
    return float(value)
