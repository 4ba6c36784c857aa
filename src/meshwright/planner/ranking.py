"""Ranking the candidates: thousands by formula, and the best few by simulating their schedule."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from meshwright.errors import Error
from meshwright.planner.candidates import Candidates
from meshwright.planner.choices import Choice
from meshwright.planner.estimate.estimator import Estimator
from meshwright.plans.estimate import Estimate

ALTERNATIVES = 4
# Choices that must be slower than the best by this factor are not looked at more closely. Once
# there are plenty to take the alternatives from, the second factor holds.
_HOPELESS, _PLENTY, _NO_RIVAL = 1.5, 200, 1.05
# The most simulations that look for the fastest choice.
_SIMULATIONS = 12


class Ranked(NamedTuple):
    choice: Choice
    estimate: Estimate


@dataclasses.dataclass(frozen=True)
class Ties:
    """Steps count as equally fast if they differ by less than a share plus some seconds."""

    share: float
    seconds: float

    def limit(self, best: float) -> float:
        return best * (1 + self.share) + self.seconds


class Ranking:
    """Orders choices for one estimator and one size of memory."""

    def __init__(
        self,
        candidates: Candidates,
        estimator: Estimator,
        memory: int,
        ties: Ties | None = None,
        by_layer: bool = False,
    ) -> None:
        """Without `ties`, speed does not matter, and the simplest choice that fits is the best.

        With `by_layer`, a choice that recomputes stands for that of the fewest layers that fits.
        """
        self._estimator, self._memory, self._ties = estimator, memory, ties
        self._by_layer, self._fewest = by_layer, functools.cache(self._fewest_layers)
        self._peak = functools.cache(lambda c: estimator.footprint.rough_peak(self._step(c)))
        self._candidates, self._step = candidates, candidates.step
        self._least = functools.cache(self._least_seconds)
        self._estimate = functools.cache(lambda choice: estimator.estimate(self._step(choice)))
        self.errors: dict[tuple[int, ...], Error] = {}
        """The degrees and chunks that cannot work, each with the reason."""
        self.smallest: tuple[float, Choice] | None = None
        """Of all that was tried, what needs the least memory."""

    def best(self, choices: Iterable[Choice]) -> list[Ranked]:
        """The winner and then the alternatives, or nothing if no choice fits."""
        by_simplicity = sorted(choices, key=lambda choice: choice.complexity)
        if self._ties is None:
            found = self._varied(filter(self._may_fit, by_simplicity), [], (_all_but_count,))
        else:
            seconds = self._rough(by_simplicity)
            seconds = self._corrected(seconds)
            by_speed = sorted(seconds, key=seconds.__getitem__)
            found = self._winner(by_speed, seconds, self._ties)
            found = self._varied(by_speed, found, (_degrees, _all_but_count, tuple))
        found[1:] = sorted(found[1:], key=lambda each: each.estimate.step_seconds)
        # The formula for a schedule's memory may be too careful.
        if not found and self.smallest and self.smallest[1] in by_simplicity:
            found = list(self._fitting([self.smallest[1]]))
        return found

    def any_fits(self, choices: Iterable[Choice]) -> Ranked | None:
        """The first choice that fits, however slow."""
        return next(self._fitting(filter(self._may_fit, choices)), None)

    def _lowers(self, choice: Choice) -> bool:
        if (key := (*_degrees(choice), choice.chunks)) not in self.errors:
            try:
                self._step(choice)
            except Error as error:
                self.errors[key] = error
        return key not in self.errors

    def _may_fit(self, choice: Choice) -> bool:
        if not self._lowers(choice):
            return False
        nbytes = self._peak(choice)
        if self.smallest is None or nbytes < self.smallest[0]:
            self.smallest = nbytes, choice
        return nbytes <= self._memory

    def _fitting(self, choices: Iterable[Choice]) -> Iterator[Ranked]:
        fitting = filter(self._fits, choices)
        return (Ranked(choice, self._estimate(choice)) for choice in map(self._fewest, fitting))

    def _fits(self, choice: Choice) -> bool:
        return self._estimate(choice).peak_bytes <= self._memory

    def _recomputed_share(self, choice: Choice) -> float:
        """Roughly the share of its layers that a choice that fits must recompute."""
        if not self._by_layer or choice.remat == "none":
            return 1
        without, every = self._peak(choice._replace(remat="none")), self._peak(choice)
        return (without - self._memory) / (without - every) if without > self._memory > every else 1

    def _fewest_layers(self, choice: Choice) -> Choice:
        if self._recomputed_share(choice) == 1:
            return choice
        starts = self._estimator.footprint.state.held(self._step(choice)).starts
        counts = range(1, self._estimator.load.segments.most_layers(starts))
        each = [*(choice._replace(remat_layers=count) for count in counts), choice]
        at = bisect.bisect(each, False, hi=len(counts), key=lambda c: self._peak(c) <= self._memory)
        # The simulation has the last word.
        while at and self._fits(each[at - 1]):
            at -= 1
        return next(filter(self._fits, each[at:]))

    def _rough(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """The seconds of each choice that may fit and is not hopeless."""
        fewest = {"remat": "none"} if self._by_layer else {}
        bounds = {c: self._least(_unpipelined(c, **fewest)) / c.stages for c in choices}
        seconds: dict[Choice, float] = {}
        best = math.inf
        for choice in sorted(choices, key=bounds.__getitem__):
            factor = _HOPELESS if len(seconds) < _PLENTY else _NO_RIVAL
            if bounds[choice] > factor * best and len(seconds) > ALTERNATIVES:
                break
            if self._may_fit(choice):
                seconds[choice] = self._rough_seconds(choice)
                best = min(best, seconds[choice])
        return seconds

    def _rough_seconds(self, choice: Choice) -> float:
        seconds = self._estimator.rough_seconds(self._step(choice))
        if (share := self._recomputed_share(choice)) == 1:
            return seconds
        without = self._estimator.rough_seconds(self._step(choice._replace(remat="none")))
        return without + share * (seconds - without)

    def _least_seconds(self, choice: Choice) -> float:
        try:
            return self._estimator.least_seconds(self._candidates.uncut(choice))
        except Error:  # `_lowers` will say why.
            return 0.0

    def _corrected(self, seconds: dict[Choice, float]) -> dict[Choice, float]:
        """With the most promising pipelines simulated, and the others slower if all those were."""
        promising = sorted(seconds, key=seconds.__getitem__)[:_SIMULATIONS]
        simulated = self._fitting(choice for choice in promising if choice.stages > 1)
        exact = {self._listed(x.choice): x.estimate.step_seconds for x in simulated}
        factor = max(min((exact[choice] / seconds[choice] for choice in exact), default=1), 1)
        return {c: exact.get(c, x * (factor if c.stages > 1 else 1)) for c, x in seconds.items()}

    def _winner(
        self, by_speed: Sequence[Choice], seconds: dict[Choice, float], ties: Ties
    ) -> list[Ranked]:
        """The simplest of those that tie with the fastest."""
        # Without stages the formula is exact, so the best of those is always worth a look.
        plain = next(self._fitting(choice for choice in by_speed if choice.stages == 1), None)
        best = math.inf if plain is None else plain.estimate.step_seconds
        for count, each in enumerate(self._fitting(by_speed), start=1):
            best = min(best, each.estimate.step_seconds)
            if seconds[self._listed(each.choice)] >= best or count == _SIMULATIONS:
                break
        limit = ties.limit(best)
        near = [c for i, c in enumerate(by_speed) if seconds[c] <= limit or i < _SIMULATIONS]
        simplest = self._fitting(sorted(near, key=lambda choice: choice.complexity))
        winner = next((each for each in simplest if each.estimate.step_seconds <= limit), None)
        return [winner] if winner else []

    def _listed(self, choice: Choice) -> Choice:
        """The choice that stands for this one."""
        return choice._replace(remat_layers=None) if self._by_layer else choice

    def _varied(
        self, choices: Iterable[Choice], found: list[Ranked], kinds: Sequence[Any]
    ) -> list[Ranked]:
        """Add the first choice of each kind: by the coarsest of `kinds`, then by finer ones."""
        for kind in kinds:
            seen = {kind(self._listed(each.choice)) for each in found}
            # One place is left for a variation in the other settings.
            most = ALTERNATIVES + (kind is not _degrees)
            new = self._fitting(choice for choice in choices if kind(choice) not in seen)
            while len(found) < most and (each := next(new, None)):
                found = [*found, each]
                seen.add(kind(self._listed(each.choice)))
        return found


def _degrees(choice: Choice) -> tuple[int, ...]:
    return choice.data, choice.context, choice.tensor, choice.stages, choice.expert


def _unpipelined(choice: Choice, **changes: Any) -> Choice:
    """The choice with the same work for a micro-batch, and no cuts to find."""
    whole = choice._replace(shard="none", regather=False, shard_group=None, **changes)
    return whole._replace(stages=1, schedule="1f1b", chunks=1)


def _all_but_count(choice: Choice) -> Choice:
    return choice._replace(microbatches=1)
