"""`MicrobatchProgram`: how a batch's rows are shared among micro-batches and replicas."""

import dataclasses
import functools
from collections.abc import Sequence

from meshwright.ir.graph import Graph
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.ops import can_be_manual
from meshwright.parallel.data.partial_sums import Group, groups
from meshwright.parallel.data.split import Split, split, unsplit


@dataclasses.dataclass(frozen=True)
class MicrobatchProgram:
    analysis: BatchAnalysis
    groups: Sequence[Group]
    replicas: int
    manual: bool
    """Whether each replica runs its own rows under `shard_map`, and reduces its gradient once.

    Otherwise a body runs whole micro-batches, and XLA divides the work.
    """

    @property
    def count(self) -> int:
        """The micro-batches that are not empty."""
        return sum(group.count for group in self.groups)

    @property
    def copies(self) -> int:
        """How many times a body runs side by side."""
        return self.replicas if self.manual else 1

    def rows(self, group: Group) -> int:
        """The rows that a body runs."""
        return group.padded // self.copies

    @functools.cached_property
    def split(self) -> Split:
        if self.count == 1 and not (self.replicas > 1 and _separable(self.analysis)):
            return unsplit(self.analysis, mark_rows=self.replicas > 1)
        return _separable(self.analysis) or split(self.analysis, self.groups[-1].rows)

    def body(self, group: Group) -> Graph:
        return self.split.body(self.rows(group))


def divide(analysis: BatchAnalysis, microbatches: int, replicas: int) -> MicrobatchProgram:
    """Replicas run by themselves wherever that is exact."""
    separable = replicas > 1 and _separable(analysis) is not None
    parts = groups(analysis.whole.batch.rows, microbatches, replicas if separable else 1)
    return MicrobatchProgram(analysis, parts, replicas, separable and _can_be_manual(analysis))


@functools.lru_cache(maxsize=8)
def _separable(analysis: BatchAnalysis) -> Split | None:
    """The split whose body may run on any share of the rows, if there is one."""
    found = None if analysis.reason else split(analysis, analysis.whole.batch.rows)
    return found if found is not None and found.separable else None


@functools.lru_cache(maxsize=8)
def _can_be_manual(analysis: BatchAnalysis) -> bool:
    found = _separable(analysis)
    return found is not None and can_be_manual(found.body(analysis.whole.batch.rows))
