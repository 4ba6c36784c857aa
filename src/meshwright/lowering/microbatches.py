"""`MicrobatchProgram`: how a batch's rows are shared among micro-batches and replicas."""

import dataclasses
import functools
from collections.abc import Sequence

from meshwright.errors import Error
from meshwright.ir.graph import Graph
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.ops import can_be_manual
from meshwright.parallel.data.partial_sums import Group, groups
from meshwright.parallel.data.split import Split, split, unsplit
from meshwright.plans.settings import Settings


@dataclasses.dataclass(frozen=True)
class MicrobatchProgram:
    analysis: BatchAnalysis
    groups: Sequence[Group]
    replicas: int
    manual: bool
    """Whether each device runs its own part under `shard_map`, and reduces its gradient once.

    Otherwise a body runs whole micro-batches, and XLA divides the work.
    """
    separable: bool
    """Whether the replicas need nothing of each other's rows."""

    @property
    def count(self) -> int:
        """The micro-batches that are not empty."""
        return sum(group.count for group in self.groups)

    @property
    def two_pass(self) -> bool:
        """Whether a forward pass over all micro-batches must first collect their partial sums."""
        return self.count > 1 and self.analysis.two_pass

    @property
    def partitioned(self) -> bool:
        """Whether a body holds the collectives by which its replicas' rows interact."""
        return self.manual and self.replicas > 1 and not self.separable

    @property
    def copies(self) -> int:
        """How many replicas run a body side by side."""
        return self.replicas if self.manual else 1

    def rows(self, group: Group) -> int:
        """The rows that a body runs."""
        return group.padded // self.copies

    @functools.cached_property
    def split(self) -> Split:
        if self.count == 1 and not self.separable:
            return unsplit(self.analysis, mark_rows=self.replicas > 1 or self.manual)
        return _separable(self.analysis) or split(self.analysis, self.groups[-1].rows)

    def body(self, group: Group) -> Graph:
        return self.split.body(group.rows if self.partitioned else self.rows(group))


def divide(analysis: BatchAnalysis, microbatches: int, plan: Settings) -> MicrobatchProgram:
    """Replicas run by themselves wherever that is exact, and wherever a split needs them to."""
    rows, replicas = analysis.whole.batch.rows, plan.data
    # One micro-batch needs no second pass, if its replicas see each other's rows.
    apart = replicas > 1 and not (min(microbatches, rows) == 1 and analysis.two_pass)
    separable = apart and _separable(analysis) is not None
    needed = {"context": plan.context, "expert": plan.expert}
    by_hand = max(needed.values()) > 1 or (replicas > 1 and analysis.whole.routes)
    manual = (separable or by_hand) and _can_be_manual(analysis)
    for name, degree in needed.items():
        if degree > 1 and not manual:
            raise Error(
                f"{name}={degree} runs the loss under shard_map, and it has a side effect or an "
                "operation that needs the whole mesh, such as a shard_map of its own.\n"
                f"Use {name}=1."
            )
    parts = groups(rows, microbatches, replicas if separable or manual else 1)
    return MicrobatchProgram(analysis, parts, replicas, manual, separable)


@functools.lru_cache(maxsize=8)
def _separable(analysis: BatchAnalysis) -> Split | None:
    """The split whose body may run on any share of the rows, if there is one."""
    found = None if analysis.inexact else split(analysis, analysis.whole.batch.rows)
    return found if found is not None and found.separable else None


@functools.lru_cache(maxsize=8)
def _can_be_manual(analysis: BatchAnalysis) -> bool:
    found = None if analysis.reason else _separable(analysis)
    return can_be_manual(found.body(analysis.whole.batch.rows) if found else analysis.whole.graph)
