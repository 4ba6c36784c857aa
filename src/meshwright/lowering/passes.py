"""The passes of lowering, in order: from a micro-batch's body to the graphs that stages run."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from meshwright.hardware.targets import Target
from meshwright.ir.bodies import stacked
from meshwright.ir.extract import extract, narrowed_inputs
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.loss import LossGraph
from meshwright.ir.remat import rematerialize
from meshwright.lowering.fusion import fuse, with_expected_cotangents
from meshwright.lowering.loops import with_lean_loops
from meshwright.lowering.microbatches import MicrobatchProgram
from meshwright.parallel.context.sequence import split_sequence
from meshwright.parallel.data.gathers import Shard, with_gathers
from meshwright.parallel.data.interacting import for_one_replica
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.data.reduction import shard_spec
from meshwright.parallel.expert.dispatch import with_dispatch
from meshwright.parallel.pipeline.pieces import Part, Piece, uncut
from meshwright.parallel.pipeline.staging import Staging
from meshwright.parallel.state import StateSharding
from meshwright.parallel.tensor.layouts import find_features
from meshwright.parallel.tensor.partition import partition
from meshwright.parallel.tensor.propagation import Propagation
from meshwright.patterns.fusing import recognise
from meshwright.plans.settings import Settings, schedule_of
from meshwright.schedules import Schedule
from meshwright.sharding.layouts import shard_shape
from meshwright.task import TracedTask


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """What is settled before any graph is rewritten."""

    task: TracedTask
    plan: Settings
    target: Target
    train: bool
    sharding: StateSharding
    staging: Staging
    microbatches: MicrobatchProgram

    @property
    def loss(self) -> LossGraph:
        return self.microbatches.analysis.whole

    @property
    def schedule(self) -> Schedule:
        """Without the micro-batches that would be empty."""
        return schedule_of(self.plan, self.microbatches.count)


def split_interacting_rows(step: Decisions, piece: Piece, group: Group) -> Sequence[Piece]:
    """Where replicas must see each other's rows and still run by hand, each gets its own graph."""
    rows = step.microbatches
    if not rows.partitioned:
        return [piece]
    sums = rows.split.partial_sums
    return _with(piece, for_one_replica(step.loss, piece.graph, sums, group, rows.replicas))


def fuse_kernels(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """Attention and a linear cross-entropy become single operations, each with its kernel."""
    if not step.plan.fuse:
        return [piece]
    graph, backbone = piece.graph, step.loss.backbone(piece.graph)
    trained = [piece.held[Part(path)] for path in step.task.trained] if step.train else []
    pairs = zip(step.loss.leaves, backbone.leaves, strict=True)
    scale = max((whole.size / (own.size or 1) for whole, own in pairs), default=1)
    scale = math.inf if step.plan.context > 1 else scale  # However small, a kernel splits better.

    def is_uncut(op: Op) -> bool:
        """Whether one piece has all of its parameters, unlike a head that is cut from its bias."""
        read = (v for each in (*backbone.support(op.inputs, set()), op) for v in each.inputs)
        paths = {backbone.parameters[value] for value in read if value in backbone.parameters}
        holders = step.staging.partition.holders
        own = [{*holders[Part(path)]} for path in paths - step.staging.partition.spans.keys()]
        return len(own) < 2 or bool(set.intersection(*own))

    fused = fuse(graph, trained, step.target, scale, is_uncut).graph
    if fused is graph or not step.train:
        return _with(piece, fused)
    split = step.microbatches.split
    # In a second pass the loss's derivative is that at the whole batch's sums, not at these shares.
    shares = fused.outputs[: len(split.partial_sums)] if split.two_pass else ()
    return _with(piece, with_expected_cotangents(fused, [*trained, *shares], split.joined(fused)))


def split_sequences(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """Context parallelism: the graph for one block of each row's sequence."""
    if step.plan.context == 1:
        return [piece]
    findings = () if step.plan.fuse else recognise(piece.graph, lambda op: None).findings
    found = split_sequence(step.loss, piece.graph, findings, step.plan.context)
    return _with(piece, found.partitioned(len(piece.results)))


def route_experts(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """Each mixture gets the sizes in which its tokens travel, and in which its experts run."""
    if not (step.microbatches.manual or step.plan.data == 1):
        return [piece]
    trained = [piece.held[Part(path)] for path in step.task.trained] if step.train else []
    return _with(piece, with_dispatch(piece.graph, trained, step.plan.expert, step.target.platform))


def split_tensors(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """Tensor parallelism: the collectives at the edges of each split region."""
    dims, plan = dict(step.sharding.kinds.tensor_dims), step.plan
    if plan.tensor == 1 or not dims:
        return [piece]
    given = {value: dims[part.path] for part, value in piece.held.items() if part.path in dims}
    features = find_features(step.loss, piece.graph)
    found = Propagation(features, given, plan.tensor, plan.sequence_parallel)
    return _with(piece, partition(found, by_hand=step.microbatches.manual or plan.data == 1))


def cut_and_recompute(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """Both follow the layers, which a pipeline first puts in the order of its stages."""
    remat, layers = step.plan.remat if step.train else "none", step.plan.remat_layers
    if step.staging.pipelined:
        return step.staging.partition.pieces(step.loss, piece.graph, remat, layers)
    backbone = step.loss.backbone(piece.graph)
    # The first layers of a model that is called twice are those of both calls.
    backbone = backbone.in_depth_order() if layers and remat != "none" else backbone
    return _with(piece, rematerialize(backbone, remat, layers))


def gather_weights(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """FSDP and experts: the piece takes shards, and each layer gathers its own."""
    sharding, shards = step.sharding, {}
    for part, value in piece.held.items():
        if (kind := sharding.in_shards.get(part.path)) is not None:
            spec = sharding.taken[part.path]
            own = shard_shape(shard_spec(spec), value.shape, sharding.axes)
            shard = Value(own if step.microbatches.manual else value.shape, value.dtype)
            shards[value] = Shard(shard, spec, kind.layer_dim)
    if not shards:
        return [piece]
    paths = {v: part.path for part, v in piece.held.items() if part.path in step.loss.parameters}
    backbone = Backbone(piece.graph, paths, piece.graph.inputs[len(piece.parts) :])
    axes = sharding.axes if step.microbatches.manual else None
    return _with(piece, with_gathers(backbone, shards, axes))


def hoist_casts(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """A pipeline casts its weights once for the step, so a piece takes them in the compute type."""
    if not step.staging.pipelined:
        return [piece]
    casts, graph = narrowed_inputs(piece.graph), piece.graph
    fixed = {value for part, value in piece.held.items() if part not in piece.written}
    inputs = [casts.get(value, value) if value in fixed else value for value in graph.inputs]
    return _with(piece, extract(graph, inputs, graph.outputs, effects=True))


def unroll_stacks(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """A loop over layers cannot leave its weights' gradients for later, as Zero Bubble does."""
    if not (step.train and step.staging.pipelined and step.schedule.split):
        return [piece]
    graph, count = piece.graph, len(piece.parts)
    weights = graph.reached(graph.inputs[:count]) - graph.reached(graph.inputs[count:])

    def unrolled(op: Op) -> Op:
        if weights.isdisjoint(stacked(op)):
            return op
        return op.replace(params={**op.params, "written_out": True})

    return _with(piece, Graph(graph.inputs, tuple(map(unrolled, graph.ops)), graph.outputs))


def trim_loops(step: Decisions, piece: Piece) -> Sequence[Piece]:
    """A loop stacks only the residuals that are costly to derive again."""
    return _with(piece, with_lean_loops(piece.graph)) if step.train else [piece]


PASSES: Sequence[Callable[[Decisions, Piece], Sequence[Piece]]] = (
    fuse_kernels,
    split_sequences,
    route_experts,
    split_tensors,
    cut_and_recompute,
    gather_weights,
    hoist_casts,
    unroll_stacks,
    trim_loops,
)


def lower_body(step: Decisions, group: Group) -> Sequence[Piece]:
    """Run every pass on the body of a group's micro-batches."""
    pieces = split_interacting_rows(step, uncut(step.loss, step.microbatches.body(group)), group)
    for each in PASSES:
        pieces = [new for piece in pieces for new in each(step, piece)]
    return pieces


def _with(piece: Piece, graph: Graph) -> list[Piece]:
    return [dataclasses.replace(piece, graph=graph)]
