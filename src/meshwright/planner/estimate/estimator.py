"""Step time: kernels, collectives, the pipeline's bubble, the update and dispatch, added up."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshwright.lowering.step import Step
from meshwright.planner.estimate.footprint import Footprint, row_share
from meshwright.planner.estimate.pacing import Pipeline
from meshwright.planner.estimate.rates import Rates, Ring
from meshwright.planner.estimate.state import Sizes
from meshwright.planner.estimate.workload import (
    AGAIN,
    BACKWARD,
    COLLECTIVES,
    FORWARD,
    WEIGHTS,
    Array,
    Share,
)
from meshwright.plans.estimate import Estimate, PieceTime


class _Passes(NamedTuple):
    """The seconds of one micro-batch, by segment."""

    passes: Array
    """Forward, backward and weights."""
    causes: Mapping[str, float]
    """Their sum over all segments, by cause."""


class Estimator:
    """Estimates any number of steps of one task, and shares all that they have in common."""

    def __init__(self, footprint: Footprint, rates: Rates) -> None:
        self.footprint, self.load, self.rates = footprint, footprint.load, rates
        self._passes = functools.cache(self._passes_of)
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
        return Estimate(
            step_seconds=seconds,
            peak_bytes=max(sum(stage.values()) for stage in memory),
            mfu=min(ideal / (seconds * step.plan.devices), 1.0),
            bubble=bubble,
            memory=memory,
            time=time,
            pieces=tuple(PieceTime(*x) for x in np.vstack([passes, [*transfers, 0]]).T.tolist()),
        )

    def _passes_for(self, step: Step) -> _Passes:
        part = self.load.share(step.tensor)
        return self._passes(part, step.plan.remat, row_share(step), step.plan.data > 1)

    def _passes_of(self, part: Share, remat: str, share: float, replicas: bool) -> _Passes:
        tensor = part.layouts.degree
        kernels, collectives = part.kernels(remat), part.collectives(remat)
        layer = self.load.by_layer(part.activations("none", False))
        working = (layer[0] + share * layer[1]).max()
        seconds, is_matmul = self.rates.kernels(kernels.columns, share, working)
        matmuls, others = kernels.total(seconds * is_matmul), kernels.total(seconds * ~is_matmul)

        kinds, fixed, scaled = collectives.columns
        ring = self.rates.ring(tensor, 1, tensor * (1 + replicas))
        rounds = 1 + (kinds == COLLECTIVES.index("all_reduce"))
        parts = np.where(kinds == COLLECTIVES.index("all_to_all"), tensor, 1)
        traffic = collectives.total(rounds * ring.gather((fixed + share * scaled) / parts))

        each = matmuls + others + traffic
        causes = {
            "products": matmuls[:AGAIN].sum(),
            "other operations": others[:AGAIN].sum(),
            "recomputation": (matmuls + others)[AGAIN].sum(),
            "tensor traffic": traffic.sum(),
        }
        passes = np.array([each[FORWARD], each[BACKWARD] + each[AGAIN], each[WEIGHTS]])
        return _Passes(passes, {cause: float(x) for cause, x in causes.items()})

    def _piece_times(self, step: Step) -> tuple[Array, Array]:
        """Each piece's forward, backward and weights seconds, and each cut's transfer."""
        plan, (starts, sizes, *_) = step.plan, self.footprint.state.held(step)
        passes = np.add.reduceat(self._passes_for(step).passes, starts, -1)
        passes[:2] += self._traffic_in_passes(step, sizes, passes)
        passes[2] += self._adding_up(step, sizes)
        size = plan.devices // plan.stages
        hosts = np.multiply(step.staging.placement, size) // self.rates.host_devices
        crossing = self._live[list(starts[1:])] * row_share(step) / plan.tensor
        return passes, self.rates.send(crossing, hosts[1:] != hosts[:-1]) * (plan.stages > 1)

    def _adding_up(self, step: Step, sizes: Sizes) -> Array:
        """A micro-batch's gradients are read, and added to the sums in place."""
        moved = 2 * sizes.sums + np.minimum(sizes.fresh, sizes.sums)
        loops = step.microbatches.count > 1 or step.staging.pipelined
        return np.asarray(moved * loops / self.rates.bandwidth)

    def _ring(self, step: Step) -> Ring:
        return self.rates.ring(step.plan.data, step.plan.tensor, step.plan.data * step.plan.tensor)

    def _sends_in_passes(self, step: Step, sizes: Sizes) -> bool:
        return step.plan.data > 1 and (not step.microbatches.manual or bool(sizes.regathered.any()))

    def _traffic_in_passes(self, step: Step, sizes: Sizes, passes: Array) -> Array:
        """The collectives among the replicas that each piece's two passes cannot hide."""
        if not self._sends_in_passes(step, sizes):
            return np.zeros_like(passes[:2])
        ring, messages = self._ring(step), self._messages(sizes)
        gather = ring.gather(sizes.regathered, messages) * (sizes.regathered > 0)
        # Where XLA divides the rows, it reduces each gradient as the matmul wrote it.
        reduced = sizes.scattered if step.microbatches.manual else sizes.fresh
        reduce = ring.gather(reduced, messages) * (2 if step.plan.shard == "none" else 1)
        traffic = np.array([gather, gather + reduce])
        work = np.array([passes[0], passes[1] + passes[2]])
        return np.asarray(traffic - self.rates.traits.overlap * np.minimum(traffic, work))

    def _messages(self, sizes: Sizes) -> Array:
        """Compilers for accelerators combine small collectives. That for CPUs does not."""
        if self.rates.platform == "cpu":
            return np.asarray(sizes.arrays)
        return np.asarray(np.minimum(sizes.arrays, np.ceil(sizes.sums / 2**28)))

    def _closing(self, step: Step, backward: Array) -> tuple[float, float, float]:
        """The seconds after the last backward pass: data traffic, tied weights, and the update."""
        _, _, own, copies, _ = self.footprint.state.held(step)
        ring, messages = self._ring(step), self._messages(own)
        messages = np.minimum(messages, 1) if step.buckets else messages
        rounds, unreduced = 2 if step.plan.shard == "none" else 1, own.unreduced + copies.unreduced
        reduce = rounds * ring.gather(unreduced, messages * (rounds == 1) + 1) * (unreduced > 0)
        gather = ring.gather(own.shared, messages) * (own.shared > 0)
        if step.microbatches.count == step.plan.stages == 1:  # Nothing overlaps the end of a loop.
            reduce = reduce - self.rates.traits.overlap * np.minimum(reduce, backward)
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
