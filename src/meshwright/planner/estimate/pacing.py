"""A schedule's makespan and residuals in flight: by formula in the search, then by simulation."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from meshwright import schedules
from meshwright.lowering.step import Step
from meshwright.parallel.pipeline.staging import placement_of
from meshwright.planner.estimate.segments import Array


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A schedule, or the name and counts of one."""

    schedule: str | schedules.Schedule
    stages: int
    microbatches: int
    chunks: int

    @classmethod
    def of(cls, step: Step) -> "Pipeline":
        return cls(step.plan.schedule, step.plan.stages, step.microbatches.count, step.plan.chunks)

    @property
    def splits(self) -> bool:
        """Whether it puts off the weights' gradients."""
        if isinstance(self.schedule, str):
            return _splits(self.schedule)
        return bool(self._built(1).split)

    def by_stage(self, pieces: Array) -> Array:
        """The sums over each stage's pieces, along the last dim."""
        return by_stage(pieces, placement_of(self.schedule, self.stages, self.chunks))

    def rough_makespan(self, passes: Array, transfers: Array) -> float:
        """`passes` holds each piece's forward, backward and weights seconds."""
        forward, backward, weights = self.by_stage(passes)
        busy = forward + backward + weights
        # Before the slowest stage starts and after it ends, one micro-batch passes the others.
        trip = (busy - 2 * weights * self.splits).clip(forward) / self.chunks
        ramps = np.cumsum(trip) - trip
        alone = (busy - weights * self.splits).sum()
        steady = (self.microbatches * busy + ramps).max()
        sending = 2 * transfers.sum() / self.chunks
        # 1F1B admits a micro-batch only when one has come back, so transfers slow every round.
        rounds = self.microbatches / self.stages * (self.schedule == "1f1b")
        paced = rounds * (alone + sending) + ramps[-1] if rounds >= 1 else 0
        return float(max(steady, alone, paced) + sending)

    def rough_held(self, sizes: Array) -> Array:
        """The most that each stage holds, if a micro-batch leaves `sizes` in each piece."""
        later = np.arange(self.stages)[::-1]
        if self.schedule == "gpipe":
            held = np.full(self.stages, self.microbatches)
        elif self.chunks > 1 and not self.splits:
            held = (2 * later + (self.chunks - 1) * self.stages + 1) / self.chunks
        else:
            held = np.full(self.stages, self.stages) if self.splits else later + 1
        return np.asarray(np.minimum(held, self.microbatches) * self.by_stage(sizes))

    def simulated(self, passes: Array, transfers: Array, sizes: Array) -> tuple[float, Array]:
        """The makespan, and what each stage holds. A long steady state is extrapolated."""

        def run(count: int) -> Array:
            steps = self._built(count).steps
            _, ends = steps.run(*passes.tolist(), transfers.tolist())  # type: ignore[call-arg]
            return np.array([max(ends), *steps.held(sizes.tolist())])

        period, count = self.stages, self.microbatches
        regular = isinstance(self.schedule, str) and (self.chunks == 1 or count % period == 0)
        if not regular or count <= 5 * period:
            found = run(count)
        else:
            short, found = run(2 * period), run(3 * period)
            slope = (found - short) / period
            slope[0] = max(slope[0], self.by_stage(passes).sum(0).max())
            found = found + slope * (count - 3 * period)
        return float(found[0]), found[1:]

    def _built(self, count: int) -> schedules.Schedule:
        if isinstance(self.schedule, str):
            return schedules.build(self.schedule, self.stages, count, self.chunks)
        return self.schedule.first(count)


def by_stage(pieces: Array, placement: Sequence[int], combine: np.ufunc = np.add) -> Array:
    """Figures for each piece, along the last dim, combined for each stage."""
    return np.asarray(combine.reduce(pieces[..., _members(tuple(placement))], -1))


@functools.cache
def _members(placement: tuple[int, ...]) -> Array:
    return np.argsort(placement, kind="stable").reshape(max(placement) + 1, -1)


@functools.cache
def _splits(name: str) -> bool:
    return bool(schedules.build(name, stages=2, microbatches=2).split)
