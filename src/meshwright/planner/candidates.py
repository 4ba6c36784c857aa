"""From a choice of settings to a lowered step, with the cuts and layouts that follow from it."""

import functools
from collections.abc import Sequence

from meshwright.hardware.targets import Target
from meshwright.lowering.step import Step, lower
from meshwright.parallel.tensor.layouts import tensor_layouts
from meshwright.planner.choices import Choice
from meshwright.planner.cuts import choose_cuts
from meshwright.planner.estimate.workload import Workload
from meshwright.plans.settings import Settings
from meshwright.sharding.layouts import LayoutMap


class Candidates:
    def __init__(
        self, load: Workload, target: Target, layouts: LayoutMap, cuts: Sequence[str] = ()
    ) -> None:
        """`layouts` and `cuts` are those that the user pinned."""
        self.load, self.target, self.pinned, self._pinned_cuts = load, target, layouts, cuts
        self.step = functools.cache(self._step)
        self._cuts = functools.cache(self._cuts_for)
        self._layouts = functools.cache(self._layouts_for)

    def _step(self, choice: Choice) -> Step:
        """Raises `Error` if the layouts or the cuts cannot work."""
        return self._lower(choice, self._pinned_cuts or self._cuts(choice.stages * choice.chunks))

    def uncut(self, choice: Choice) -> Step:
        """The step of a choice with one stage, whatever cuts are pinned."""
        return self._lower(choice, ())

    def _lower(self, choice: Choice, cuts: Sequence[str]) -> Step:
        plan = Settings(**choice._asdict(), cuts=cuts, layouts=self._layouts(choice.tensor))
        return lower(self.load.task, plan, self.target)

    def _cuts_for(self, pieces: int) -> tuple[str, ...]:
        chain = self.load.chain
        return tuple(chain.segments[start].name for start in choose_cuts(chain, pieces))

    def _layouts_for(self, degree: int) -> LayoutMap:
        derived = tensor_layouts(self.load.task, degree, self.pinned)
        return LayoutMap({**self.pinned, **derived.layouts})
