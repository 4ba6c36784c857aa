"""`lower`: every decision about a step, made once.

The estimate prices a `Step`, both engines run it, and `mw.check` compiles it. Each part is worked
out on first use and cached on the settings that it reads, so the search can lower thousands of
plans and pay only for the graphs of the one that runs.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec as P

from meshwright.hardware.targets import Target
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.microbatches import divide
from meshwright.lowering.passes import Decisions, lower_body
from meshwright.parallel.context.sequence import require_attention, split_sequence
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.pipeline.pieces import Piece
from meshwright.parallel.pipeline.staging import staging
from meshwright.parallel.state import state_sharding
from meshwright.parallel.tensor.layouts import TensorSplit, tensor_split
from meshwright.patterns.fusing import Finding, recognise
from meshwright.plans.settings import Settings
from meshwright.sharding.axes import CONTEXT, ROWS
from meshwright.sharding.layouts import spec_of
from meshwright.task import TracedTask, per_task


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Decisions):
    """A training step or an evaluation, for one shape of batch."""

    @functools.cached_property
    def pieces(self) -> Mapping[Group, Sequence[Piece]]:
        """For each size of micro-batch, the graphs that the stages run."""
        return {group: lower_body(self, group) for group in self.microbatches.groups}

    @functools.cached_property
    def tensor(self) -> TensorSplit:
        """What the tensor axis splits and sends, at the size of the example batch."""
        dims, plan = self.sharding.kinds.tensor_dims, self.plan
        return tensor_split(self.task, dims, plan.tensor, plan.sequence_parallel)

    @property
    def buckets(self) -> bool:
        """Whether the replicas exchange all their arrays as one message.

        XLA combines small collectives on accelerators, but not between CPU processes. Arrays that
        are split over the tensor axis cannot be joined for free.
        """
        crosses = (
            self.target.platform == "cpu"
            and self.plan.devices // self.plan.stages > self.target.host_devices
        )
        return crosses and self.plan.tensor == 1

    def dealt_spec(self, piece: Piece, index: int) -> P:
        """How a piece takes an array of the batch that has rows, with its micro-batches stacked."""
        leaf, axes = self.loss.batch.leaves[index], self.plan.axes
        own = piece.graph.inputs[len(piece.parts) + piece.given.index(1 + index)]
        return spec_of(
            [()]
            + [
                ROWS.on(axes).names
                if dim == leaf.row_axis
                else CONTEXT.on(axes).names * (n != size)
                for dim, (n, size) in enumerate(zip(own.shape, leaf.shape, strict=True))
            ]
        )

    @functools.cached_property
    def sequence_dims(self) -> dict[str, int]:
        """By path, the dim along which devices need only a block of an array of the batch."""
        if self.plan.context == 1:
            return {}
        loss = self.task.loss_graph(self.task.example, True)
        found = split_sequence(loss, loss.graph, findings_of(self.task), self.plan.context).found
        pairs = zip(loss.batch.leaves, map(found.blocks.get, loss.leaves), strict=True)
        return {leaf.path: blocks.dim for leaf, blocks in pairs if blocks}

    def unrolls(self, group: Group) -> bool:
        """Whether one stage's loop over these micro-batches is written out.

        In a loop, XLA's CPU backend is ten or more times slower at a convolution's gradient.
        """
        ops = self.pieces[group][0].graph.ops if self.target.platform == "cpu" else ()
        return self.train and any(op.name == "conv_general_dilated" for op in ops)


@per_task
def findings_of(task: TracedTask) -> Sequence[Finding]:
    """The attention and the cross-entropies of the example's loss, as it is written."""
    return recognise(task.loss_graph(task.example, True).graph, lambda op: None).findings


def lower(
    task: TracedTask,
    plan: Settings,
    target: Target,
    analysis: BatchAnalysis | None = None,
    microbatches: int | None = None,
    train: bool = True,
) -> Step:
    """The step of a plan. Raises `Error` if its layouts or cuts do not fit the task.

    By default it trains on a batch like the example, in the plan's micro-batches.
    """
    task, _ = task.under(plan.fuse), plan.axes
    if plan.context > 1:
        require_attention(findings_of(task), plan.context)
    analysis = analysis or task.analysis(task.example, True)
    train = train and bool(task.trained)
    rows = divide(analysis, microbatches or plan.microbatches, plan)
    return Step(task, plan, target, train, state_sharding(task, plan), staging(task, plan), rows)
