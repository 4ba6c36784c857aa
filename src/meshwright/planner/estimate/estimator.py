"""Step time: kernels, collectives, the pipeline's bubble, the update and dispatch, added up."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.lowering.step import Step
from meshwright.planner.estimate.footprint import Footprint, row_share
from meshwright.planner.estimate.pacing import Pipeline
from meshwright.planner.estimate.rates import Rates, Ring
from meshwright.planner.estimate.segments import Array
from meshwright.planner.estimate.share import COLLECTIVES, Share
from meshwright.planner.estimate.state import Sizes
from meshwright.planner.estimate.workload import AGAIN, BACKWARD, FORWARD, NEEDLESS, WEIGHTS
from meshwright.plans.estimate import Estimate, PieceTime
from meshwright.sharding.axes import CONTEXT, EXPERT, POOL, STATE, TENSOR, Role


class _Passes(NamedTuple):
    """The seconds of one micro-batch, by segment."""

    passes: Array
    """Forward, backward and weights."""
    by_cause: Mapping[str, Array]
    causes: Mapping[str, float]
    """The sums of those over all segments."""

    @classmethod
    def of(cls, passes: Array, by_cause: Mapping[str, Array]) -> "_Passes":
        return cls(passes, by_cause, {cause: float(x.sum()) for cause, x in by_cause.items()})


class _Rings(NamedTuple):
    """Each is among the devices of one role."""

    tensor: Ring
    context: Ring
    expert: Ring
    state: Ring
    within: Ring
    """Those of a shard group that have the same experts."""
    across: Ring
    """One of each shard group."""


class Estimator:
    """Estimates any number of steps of one task, and shares all that they have in common."""

    def __init__(self, footprint: Footprint, rates: Rates) -> None:
        self.footprint, self.load, self.rates = footprint, footprint.load, rates
        self._passes, self._rings_for = (
            functools.cache(self._passes_of),
            functools.cache(self._rings_of),
        )
        self._live = np.array([segment.live for segment in self.load.chain.segments], float)
        self._cpu_processes = rates.platform == "cpu" and rates.devices > rates.host_devices

    def least_seconds(self, step: Step) -> float:
        """A bound on a step's time, from below."""
        causes = self._passes_for(step).causes
        return step.microbatches.count * sum(causes.values()) / step.plan.stages

    def rough_seconds(self, step: Step) -> float:
        """With a formula for the schedule."""
        pipeline, passes, transfers = Pipeline.of(step), *self._piece_times(step)
        time, _ = self._time(step, pipeline.rough_makespan(passes, transfers), passes, transfers)
        return sum(time.values())

    def estimate(self, step: Step) -> Estimate:
        """With the schedule simulated."""
        passes, transfers = self._piece_times(step)
        residuals = self.footprint.activations(step).residuals
        makespan, held = Pipeline.of(step).simulated(passes, transfers, residuals)
        time, bubble = self._time(step, makespan, passes, transfers)
        kinds = self.footprint.by_kind(step, held)
        memory = tuple(
            {kind: round(sizes[stage]) for kind, sizes in kinds.items()}
            for stage in range(step.plan.stages)
        )
        seconds = sum(time.values())
        ideal = sum(flops / self.rates.peak(half) for half, flops in self.load.flops.items())
        ids = self.load.task.example.token_ids
        return Estimate(
            tokens_per_second=None if ids is None else math.prod(ids.shape) / seconds,
            step_seconds=seconds,
            peak_bytes=max(sum(stage.values()) for stage in memory),
            mfu=min(ideal / (seconds * step.plan.devices), 1.0),
            bubble=bubble,
            memory=memory,
            time=time,
            pieces=tuple(PieceTime(*x) for x in np.vstack([passes, [*transfers, 0]]).T.tolist()),
        )

    def _passes_for(self, step: Step) -> _Passes:
        rings, twice = self._rings(step), step.microbatches.two_pass
        expert = rings.expert if self.load.fuse else Ring()
        links = ("tensor", rings.tensor), ("context", rings.context), ("expert", expert)
        plan, part, share = step.plan, self.footprint.share(step), row_share(step)
        found = self._passes(part, plan.remat, share, links, twice)
        if plan.remat_layers is None:
            return found
        plain = self._passes(part, "none", share, links, twice)
        starts = self.footprint.state.held(step).starts
        chosen = self.load.segments.recomputed(plan.remat, plan.remat_layers, starts)
        by_cause = {k: np.where(chosen, x, plain.by_cause[k]) for k, x in found.by_cause.items()}
        return _Passes.of(np.where(chosen, found.passes, plain.passes), by_cause)

    def kernel_seconds(self, part: Share, remat: str, share: float) -> tuple[Array, Array]:
        """For each row of `part.kernels(remat)`: one run's seconds, and whether it is a matmul."""
        layer = self.load.segments.by_layer(part.activations("none", False))
        working = (layer[0] + share * layer[1]).max()
        return self.rates.kernels(part.kernels(remat).columns, share, working)

    def _passes_of(
        self, part: Share, remat: str, share: float, links: Sequence[tuple[str, Ring]], twice: bool
    ) -> _Passes:
        """With `twice`, a first forward pass counts as recomputation."""
        kernels, traits = part.kernels(remat), self.rates.traits
        seconds, is_matmul = self.kernel_seconds(part, remat, share)
        matmuls, others = kernels.total(seconds * is_matmul), kernels.total(seconds * ~is_matmul)
        traffic = {f"{axis} traffic": np.zeros_like(matmuls) for axis, _ in links}
        for axis, ring in ((axis, ring) for axis, ring in links if ring.devices > 1):
            collectives = part.collectives(remat, axis, ring.devices)
            kinds, fixed, scaled = collectives.columns
            rounds, nbytes = 1 + (kinds == COLLECTIVES.index("all_reduce")), fixed + share * scaled
            exchanged = ring.latency + ring.exchange * nbytes / ring.devices
            is_exchange = kinds == COLLECTIVES.index("all_to_all")
            each = np.where(is_exchange, exchanged, rounds * ring.gather(nbytes))
            table = collectives.total(each)
            if axis != "expert":  # Only the matmuls of its own phase can hide a collective.
                shares = np.where(rounds == 1, traits.overlap, traits.sum_overlap)
                room = matmuls.sum(1) / np.maximum(table.sum(1), 1e-30)
                table -= collectives.total(each * shares) * np.minimum(room, 1)[:, None]
            traffic[f"{axis} traffic"] = table
        for table in (matmuls, others, *traffic.values()):
            table[AGAIN] += twice * table[FORWARD] + traits.replayed * table[NEEDLESS]
            table[NEEDLESS] = 0
        each = matmuls + others + sum(traffic.values())
        causes = {
            "products": matmuls[:AGAIN].sum(0),
            "other operations": others[:AGAIN].sum(0),
            "recomputation": (matmuls + others)[AGAIN],
            **{cause: table.sum(0) for cause, table in traffic.items()},
        }
        passes = np.array([each[FORWARD], each[BACKWARD] + each[AGAIN], each[WEIGHTS]])
        return _Passes.of(passes, causes)

    def _piece_times(self, step: Step) -> tuple[Array, Array]:
        """Each piece's forward, backward and weights seconds, and each cut's transfer."""
        plan, held = step.plan, self.footprint.state.held(step)
        starts, sizes = held.starts, held.pieces
        passes = np.add.reduceat(self._passes_for(step).passes, starts, -1)
        passes[:2] += self._traffic_in_passes(step, sizes, passes)
        passes[2] += self._adding_up(step, sizes)
        size = plan.devices // plan.stages
        hosts = np.multiply(step.staging.placement, size) // self.rates.host_devices
        crossing = self._live[list(starts[1:])] * row_share(step) / (plan.tensor * plan.context)
        return passes, self.rates.send(crossing, hosts[1:] != hosts[:-1]) * (plan.stages > 1)

    def _adding_up(self, step: Step, sizes: Sizes) -> Array:
        """A micro-batch's gradients are read, and added to the sums in place."""
        moved = 2 * sizes.sums + np.minimum(sizes.fresh, sizes.sums)
        loops = step.microbatches.count > 1 or step.staging.pipelined
        return np.asarray(moved * loops * self.rates.traits.accumulation / self.rates.bandwidth)

    def _rings(self, step: Step) -> _Rings:
        return self._rings_for(tuple(step.sharding.axes.items()))

    def _rings_of(self, sizes: Sequence[tuple[str, int]]) -> _Rings:
        axes = dict(sizes)

        def ring(role: Role) -> Ring:
            stage = POOL.size(axes) * TENSOR.size(axes)
            if role is TENSOR:  # It is priced alike however many replicas there are.
                stage = min(stage, 2 * role.size(axes))
            devices = role.size(axes)
            return self.rates.ring(devices, role.stride(axes), stage) if devices > 1 else Ring()

        return _Rings(*map(ring, (TENSOR, CONTEXT, EXPERT, STATE, STATE - EXPERT, POOL - STATE)))

    def _in_group(self, step: Step, nbytes: Array, experts: Array, messages: Array) -> Array:
        """The seconds of a gather or a scatter in a shard group. `experts` are among `nbytes`."""
        rings = self._rings(step)
        experts = experts * self.load.fuse
        dense = rings.state.gather(nbytes - experts, messages) * (nbytes > experts)
        return np.asarray(dense + rings.within.gather(experts, messages) * (experts > 0))

    def _sends_in_passes(self, step: Step, sizes: Sizes) -> bool:
        pool = step.plan.data * step.plan.context
        return pool > 1 and (not step.microbatches.manual or bool(sizes.regathered.any()))

    def _traffic_in_passes(self, step: Step, sizes: Sizes, passes: Array) -> Array:
        """The collectives among the replicas that each piece's two passes cannot hide."""
        if not self._sends_in_passes(step, sizes):
            return np.zeros_like(passes[:2])
        experts, messages = self.footprint.state.held(step).experts, self._messages(sizes)
        gather = self._in_group(step, sizes.regathered, experts.regathered, messages)
        if step.microbatches.manual:
            reduce = self._in_group(step, sizes.scattered, experts.scattered, messages)
        else:  # Where XLA divides the rows, it reduces each gradient as the matmul wrote it.
            reduce = self._in_group(step, sizes.fresh, experts.fresh, messages)
            reduce = reduce * (2 if step.plan.shard == "none" else 1)
            reduce += 2 * self._rings(step).across.gather(sizes.reduced, messages)
        traffic = np.array([gather, gather * (1 + step.microbatches.two_pass) + reduce])
        work = np.array([passes[0], passes[1] + passes[2]])
        return np.asarray(traffic - self._overlap(step) * np.minimum(traffic, work))

    def _overlap(self, step: Step) -> float:
        traits = self.rates.traits
        return traits.network_overlap if self._rings(step).state.crosses else traits.overlap

    def _messages(self, sizes: Sizes) -> Array:
        """Compilers for accelerators combine small collectives. That for CPUs does not."""
        if self.rates.platform == "cpu":
            return np.asarray(sizes.arrays)
        return np.asarray(np.minimum(sizes.arrays, np.ceil(sizes.sums / 2**28)))

    def _closing(self, step: Step, backward: Array) -> tuple[float, float, float]:
        """The seconds after the last backward pass: data traffic, tied weights, and the update."""
        held = self.footprint.state.held(step)
        own, copies, by_piece = held.stages, held.copies, held.experts
        experts, messages = (
            Sizes(*Pipeline.of(step).by_stage(np.array(by_piece))),
            self._messages(own),
        )
        messages = np.minimum(messages, 1) if step.buckets else messages
        rounds, unreduced = 2 if step.plan.shard == "none" else 1, own.unreduced + copies.unreduced
        calls = messages * (rounds == 1) + 1
        reduce = rounds * self._in_group(step, unreduced, experts.unreduced, calls)
        gather = self._in_group(step, own.shared, experts.shared, messages)
        if step.microbatches.count == step.plan.stages == 1:  # Nothing overlaps the end of a loop.
            reduce = reduce - self._overlap(step) * np.minimum(reduce, backward)
        if step.microbatches.manual:
            reduce += 2 * self._rings(step).across.gather(own.reduced + copies.reduced, messages)
        crosses = np.array(self.rates.devices > self.rates.host_devices)
        tied = self.rates.send(copies.weights + copies.reduced, crosses) * (copies.weights > 0)
        # The sums start as zeros, and are read for their norm and for the update.
        # A cast reads twice the bytes that it writes.
        moved = 3 * own.reduced + 2 * (own.updated + own.slots) + 3 * own.cast
        update = moved / self.rates.bandwidth + own.arrays * self.rates.traits.launch
        return float((reduce + gather).max()), float(tied.max()), float(update.max())

    def _time(
        self, step: Step, makespan: float, passes: Array, transfers: Array
    ) -> tuple[dict[str, float], float]:
        """The seconds by cause, and the bubble."""
        count, stages, speeds = step.microbatches.count, step.plan.stages, self.rates.speeds
        pipeline = Pipeline.of(step)
        each = count / stages
        time = {cause: x * each for cause, x in self._passes_for(step).causes.items()}
        busy = float(passes.sum()) * each
        sizes = self.footprint.state.held(step).pieces
        adding = float(self._adding_up(step, sizes).sum()) * each
        in_passes = max(busy - adding - sum(time.values()), 0.0) * self._sends_in_passes(
            step, sizes
        )
        traffic, tied, update = self._closing(step, pipeline.by_stage(passes[1] + passes[2]))
        idle = max(makespan - busy, 0.0) * (stages > 1)
        # Where devices share cores, those that work get the cores of those that wait.
        lost = idle * max(stages / speeds.speedup_alone - 1, 0) / max(stages - 1, 1)
        if self._cpu_processes:  # The cores that compute also copy each transfer, there and back.
            lost += 2 * each * float(transfers.sum())
        time |= {"data traffic": in_passes + traffic, "pipeline": lost + tied}
        time["optimizer"] = adding + update

        pieces = stages * step.plan.chunks
        actions = pieces * (count * (2 + pipeline.splits) + 2) if pieces > 1 else 0
        host = actions * self.rates.traits.action * speeds.dispatch
        # The host runs ahead of an accelerator, but takes its time from a CPU's own cores.
        hidden = 0 if self.rates.platform == "cpu" else min(host, makespan)
        time["dispatch"] = speeds.dispatch + host - hidden
        return time, idle / makespan if makespan else 0.0
