"""`MicrobatchProgram`: a batch's micro-batches and replicas, and the graph that each runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Graph
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.ops import Lowering, can_be_manual
from meshwright.parallel.data.partial_sums import Group, deal, groups
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.data.split import Split, split, unsplit
from meshwright.parallel.tensor.layouts import find_features, tensor_dim
from meshwright.parallel.tensor.partition import partition
from meshwright.parallel.tensor.propagation import Propagation
from meshwright.plans.plan import Plan


@dataclasses.dataclass(frozen=True)
class MicrobatchProgram:
    split: Split
    bodies: Mapping[Group, Graph]
    replicas: int
    """If more than 1, each runs a body on its own rows, and keeps its gradient until the step ends.

    Otherwise a body runs whole micro-batches, and XLA divides the work.
    """

    @property
    def groups(self) -> list[Group]:
        return list(self.bodies)

    def rows(self, group: Group) -> int:
        """The rows that a body runs."""
        return group.padded // self.replicas

    def lowering(self, mesh: Mesh, group: Group, replica: Any) -> Lowering:
        return Lowering(mesh, RowSlice(group, self.rows(group), replica), self.replicas > 1)

    def deal(self, array: Any, dim: int, mesh: Mesh) -> Sequence[Any]:
        """For each group, its micro-batches of one of the batch's arrays, stacked."""
        first, *others = self.groups
        if others or first.padded != first.rows:  # Rows change hands, so every device reads all.
            array = lax.with_sharding_constraint(array, NamedSharding(mesh, P()))
        return deal(array, dim, self.groups)


def divide(
    analysis: BatchAnalysis, plan: Plan, microbatches: int, specs: Mapping[str, P] | None = None
) -> MicrobatchProgram:
    """Divide a batch among micro-batches and replicas, and its activations over the tensor axis.

    `specs` gives the variables' layouts. By default they are the plan's, without the layers' own.
    """
    microbatching = _divide_rows(analysis, plan, microbatches)
    specs = plan.layouts if specs is None else specs
    dims = {path: tensor_dim(specs[path]) for path in analysis.whole.paths if path in specs}
    if plan.tensor == 1 or all(dim is None for dim in dims.values()):
        return microbatching

    def laid_out(body: Graph) -> Graph:
        inputs = zip(analysis.whole.paths, body.inputs, strict=False)
        given = {value: dim for path, value in inputs if (dim := dims.get(path)) is not None}
        features = find_features(analysis.whole, body)
        found = Propagation(features, given, plan.tensor, plan.sequence_parallel)
        return partition(found, by_hand=microbatching.replicas == plan.data)

    bodies = {group: laid_out(body) for group, body in microbatching.bodies.items()}
    return dataclasses.replace(microbatching, bodies=bodies)


def _divide_rows(analysis: BatchAnalysis, plan: Plan, microbatches: int) -> MicrobatchProgram:
    """Replicas run by themselves wherever that is exact."""
    rows = analysis.whole.batch.rows
    parts = groups(rows, microbatches)
    if plan.data > 1 and analysis.reason is None:
        exact = split(analysis, parts[-1].rows)
        if exact.separable:
            parts = groups(rows, microbatches, plan.data)
            bodies = {group: exact.body(group.padded // plan.data) for group in parts}
            if not plan.regather and all(map(can_be_manual, bodies.values())):
                return MicrobatchProgram(exact, bodies, plan.data)
            return MicrobatchProgram(exact, {group: exact.body(group.padded) for group in parts}, 1)
    whole = parts[0].rows == rows
    chosen = (
        unsplit(analysis, mark_rows=plan.data > 1) if whole else split(analysis, parts[-1].rows)
    )
    return MicrobatchProgram(chosen, {group: chosen.body(group.rows) for group in parts}, 1)
