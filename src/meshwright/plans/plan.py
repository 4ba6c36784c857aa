"""`mw.Plan`: a parallelism configuration. It is data, and needs no device."""

import dataclasses
import functools
import os
from typing import Any

from meshwright.plans import file, page, printing
from meshwright.plans.estimate import Estimate
from meshwright.plans.report import Report
from meshwright.plans.settings import Settings, settings_by_name
from meshwright.text import html
from meshwright.text.terminal import SharedText


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """How to run a task. `mw.plan` makes one, and printing it shows who holds what.

    Plans are equal if their settings are. Changing one with `dataclasses.replace` drops the notes,
    the estimate and the alternatives, which were about the old settings.

    Attributes:
        data: The number of replicas, which share a batch's rows.
        context: The number of devices that split each row's sequence: context parallelism.
        tensor: The size of the mesh axis over which `layouts` split variables.
        stages: The number of pipeline stages.
        microbatches: The number of parts in which a batch runs, one after another.
        schedule: The order in which stages work: a name, or a `mw.schedules.Schedule`.
            "zero-bubble" is ZB-H1, and "zero-bubble-v" is ZB-V, which has two chunks.
        chunks: The number of pieces of the model on each stage.
        shard: What is split over a shard group: "none", "optimizer" or "weights" (and optimizer).
            "optimizer" is ZeRO-1, and "weights" with `regather` is FSDP or ZeRO-3.
        regather: With `shard="weights"`, whether each micro-batch gathers a weight where it is
            used and scatters its gradient at once. That saves memory and sends more.
        shard_group: How many of the `data * context` devices share one copy of the sharded state.
            The groups are replicas of each other, as in HSDP. `None` is all of them.
        expert: How many devices of a shard group share out a mixture's experts, under any `shard`.
        remat: What the backward pass recomputes: "none", "selective" or "full".
        remat_layers: In how many layers it does so: the first ones, of each piece in a pipeline.
            `None` is all of them.
        sequence_parallel: Whether activations outside the tensor-parallel regions are split too.
        fuse: Whether attention, a linear cross-entropy and routed experts run as kernels where
            they are recognised. If false, the model runs as written.
        cuts: The path at which each piece after the first starts.
        layouts: Patterns and their specs, over the mesh axes "data" and "tensor".
    """

    # `dataclasses.replace` copies this, so it may be about other settings. `report` never is.
    _report: Report | None = dataclasses.field(default=None, compare=False, repr=False)

    @staticmethod
    def of(report: Report) -> "Plan":
        """The plan that a report is about."""
        return Plan(**settings_by_name(report.settings), _report=report)

    @functools.cached_property
    def report(self) -> Report:
        """What the planner adds to the settings. It is empty in a plan made by hand."""
        settings = Settings(**settings_by_name(self))
        return Report(settings) if self._report is None else self._report.about(settings)

    def with_report(self, **changes: Any) -> "Plan":
        """This plan with some fields of its report replaced."""
        return Plan.of(dataclasses.replace(self.report, **changes))

    @property
    def notes(self) -> tuple[str, ...]:
        """What the planner wants you to know."""
        return self.report.notes

    @property
    def estimate(self) -> Estimate | None:
        """The predicted `step_seconds`, `peak_bytes`, `mfu` and `bubble`, and their parts."""
        return self.report.estimate

    @property
    def alternatives(self) -> tuple["Plan", ...]:
        """The next best plans. The first note of each says why it lost."""
        return tuple(map(Plan.of, self.report.alternatives))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A file that is already there is replaced only by a whole one."""
        file.save(self.report, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """The plan that `save` wrote. A damaged file, or a newer format, raises `mw.Error`."""
        return Plan.of(file.load(path))

    def __str__(self) -> str:
        return SharedText(printing.describe(self.report))

    def _repr_html_(self) -> str:
        title = html.tag("h1", f"Plan for {self.devices:,} device{'s' * (self.devices > 1)}")
        return html.fragment([title, *page.body(self.report)])
