"""Step time: kernels, collectives, the pipeline's bubble, the update and dispatch, added up."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshwright.planner.choices import Choice
from meshwright.planner.estimate.footprint import Footprint
from meshwright.planner.estimate.holdings import Sizes
from meshwright.planner.estimate.rates import Rates
from meshwright.planner.estimate.workload import (
    AGAIN,
    BACKWARD,
    COLLECTIVES,
    FORWARD,
    WEIGHTS,
    Array,
)
from meshwright.planner.review import example_analysis
from meshwright.plans.estimate import Estimate, PieceTime


class _Passes(NamedTuple):
    """The seconds of one micro-batch, by segment."""

    passes: Array
    """Forward, backward and weights."""
    causes: Mapping[str, float]
    """Their sum over all segments, by cause."""


class Estimator:
    """Estimates any number of choices for one task, and shares all that they have in common."""

    def __init__(self, footprint: Footprint, rates: Rates) -> None:
        self.footprint, self.load, self.rates = footprint, footprint.load, rates
        self._passes = functools.cache(self._passes_of)
        self._live = np.array([segment.live for segment in self.load.chain.segments], float)
        self._cpu_processes = rates.platform == "cpu" and rates.devices > rates.host_devices
        analysis = example_analysis(self.load.task)
        self._rows_apart = analysis.reason is None and not analysis.state_reads_rows

    def least_seconds(self, choice: Choice) -> float:
        """A bound on a step's time, from below, that takes no cuts."""
        causes = self._passes_for(choice).causes
        return self._count(choice) * sum(causes.values()) / choice.stages

    def rough_seconds(self, choice: Choice) -> float:
        """With a formula for the schedule."""
        pipeline, passes, transfers = self.footprint.pipeline(choice), *self._piece_times(choice)
        time, _ = self._time(choice, pipeline.rough_makespan(passes, transfers), passes, transfers)
        return sum(time.values())

    def estimate(self, choice: Choice) -> Estimate:
        """With the schedule simulated."""
        passes, transfers = self._piece_times(choice)
        residuals = self.footprint.activations(choice).residuals
        makespan, held = self.footprint.pipeline(choice).simulated(passes, transfers, residuals)
        time, bubble = self._time(choice, makespan, passes, transfers)
        kinds = self.footprint.by_kind(choice, held)
        memory = tuple(
            {kind: round(sizes[stage]) for kind, sizes in kinds.items()}
            for stage in range(choice.stages)
        )
        seconds = sum(time.values())
        ideal = sum(flops / self.rates.peak(half) for half, flops in self.load.flops.items())
        return Estimate(
            step_seconds=seconds,
            peak_bytes=max(sum(stage.values()) for stage in memory),
            mfu=min(ideal / (seconds * choice.devices), 1.0),
            bubble=bubble,
            memory=memory,
            time=time,
            pieces=tuple(PieceTime(*x) for x in np.vstack([passes, [*transfers, 0]]).T.tolist()),
        )

    def _count(self, choice: Choice) -> int:
        return min(choice.microbatches, self.load.task.example.rows)

    def _passes_for(self, choice: Choice) -> _Passes:
        layouts = (choice.tensor, choice.sequence_parallel, choice.remat)
        return self._passes(*layouts, self.footprint.share(choice), choice.data > 1)

    def _passes_of(
        self, tensor: int, sequence_parallel: bool, remat: str, share: float, replicas: bool
    ) -> _Passes:
        part = self.load.share(tensor, sequence_parallel)
        kernels, collectives = part.kernels(remat), part.collectives(remat)
        layer = self.load.by_layer(part.activations("none"))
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

    def _piece_times(self, choice: Choice) -> tuple[Array, Array]:
        """Each piece's forward, backward and weights seconds, and each cut's transfer."""
        starts = self.footprint.starts(choice.stages * choice.chunks)
        passes = np.add.reduceat(self._passes_for(choice).passes, starts, -1)
        sizes = self.footprint.held(choice).pieces
        passes[:2] += self._traffic_in_passes(choice, sizes, passes)
        passes[2] += self._adding_up(choice, sizes)
        size = choice.data * choice.tensor
        hosts = np.arange(len(starts)) % choice.stages * size // self.rates.host_devices
        crossing = self._live[list(starts[1:])] * self.footprint.share(choice) / choice.tensor
        return passes, self.rates.send(crossing, hosts[1:] != hosts[:-1]) * (choice.stages > 1)

    def _adding_up(self, choice: Choice, sizes: Sizes) -> Array:
        """A micro-batch's gradients are read, and added to the sums in place."""
        moved = sizes.fresh + 2 * sizes.sums
        if choice.regather:
            moved = 3 * sizes.reduced
        loops = self._count(choice) > 1 or choice.stages * choice.chunks > 1
        return np.asarray(moved * loops / self.rates.bandwidth)

    def _reduces_each(self, choice: Choice) -> bool:
        """Whether the replicas reduce every micro-batch's gradient, and not only the step's."""
        return choice.regather or not self._rows_apart

    def _traffic_in_passes(self, choice: Choice, sizes: Sizes, passes: Array) -> Array:
        """The collectives on the data axis that each piece's two passes cannot hide."""
        if choice.data == 1 or not self._reduces_each(choice):
            return np.zeros_like(passes[:2])
        ring = self.rates.ring(choice.data, choice.tensor, choice.data * choice.tensor)
        messages = self._messages(sizes)
        gather = ring.gather(sizes.read, messages) * choice.regather
        reduce = ring.gather(sizes.fresh, messages) * (2 if choice.shard == "none" else 1)
        traffic = np.array([gather, gather + reduce])
        work = np.array([passes[0], passes[1] + passes[2]])
        return np.asarray(traffic - self.rates.traits.overlap * np.minimum(traffic, work))

    def _messages(self, sizes: Sizes) -> Array:
        """Compilers for accelerators combine small collectives. That for CPUs does not."""
        if self.rates.platform == "cpu":
            return np.asarray(sizes.arrays)
        return np.asarray(np.minimum(sizes.arrays, np.ceil(sizes.sums / 2**28)))

    def _closing(self, choice: Choice, backward: Array) -> tuple[float, float, float]:
        """The seconds after the last backward pass: data traffic, tied weights, and the update."""
        _, own, copies, _ = self.footprint.held(choice)
        ring = self.rates.ring(choice.data, choice.tensor, choice.data * choice.tensor)
        messages = self._messages(own)
        if self._cpu_processes and choice.tensor == 1 and choice.data > self.rates.host_devices:
            messages = np.minimum(messages, 1)  # The runtime merges these itself.
        reduce = gather = np.zeros(choice.stages)
        if not self._reduces_each(choice):
            rounds = 2 if choice.shard == "none" else 1
            reduce = rounds * ring.gather(own.sums + copies.sums, messages * (rounds == 1) + 1)
        if choice.shard != "none" and not choice.regather:
            gather = ring.gather(own.updated * choice.data, messages)
        if self._count(choice) == choice.stages == 1:  # Nothing overlaps the end of a loop.
            reduce = reduce - self.rates.traits.overlap * np.minimum(reduce, backward)
        crosses = np.array(self.rates.devices > self.rates.host_devices)
        tied = self.rates.send(copies.weights + copies.reduced, crosses) * (copies.weights > 0)
        # The sums start as zeros, and are read for their norm and for the update.
        moved = 3 * own.reduced + 2 * (own.updated + own.slots)
        moved = moved + (own.cast + own.read * (own.cast > 0) * 2) * (not choice.regather)
        update = moved / self.rates.bandwidth + own.arrays * self.rates.traits.launch
        return float((reduce + gather).max()), float(tied.max()), float(update.max())

    def _time(
        self, choice: Choice, makespan: float, passes: Array, transfers: Array
    ) -> tuple[dict[str, float], float]:
        """The seconds by cause, and the bubble."""
        count, stages, speeds = self._count(choice), choice.stages, self.rates.speeds
        pipeline = self.footprint.pipeline(choice)
        each = count / stages
        time = {cause: x * each for cause, x in self._passes_for(choice).causes.items()}
        busy = float(passes.sum()) * each
        adding = float(self._adding_up(choice, self.footprint.held(choice).pieces).sum()) * each
        in_passes = max(busy - adding - sum(time.values()), 0.0) * self._reduces_each(choice)
        traffic, tied, update = self._closing(choice, pipeline.by_stage(passes[1] + passes[2]))
        idle = max(makespan - busy, 0.0) * (stages > 1)
        # Where devices share cores, those that work get the cores of those that wait.
        lost = idle * max(stages / speeds.speedup_alone - 1, 0) / max(stages - 1, 1)
        if self._cpu_processes:  # The cores that compute also copy each transfer, there and back.
            lost += 2 * each * float(transfers.sum())
        time |= {"data traffic": in_passes + traffic, "pipeline": lost + tied}
        time["optimizer"] = adding + update

        pieces = stages * choice.chunks
        actions = pieces * (count * (2 + pipeline.splits) + 2) if pieces > 1 else 0
        host = actions * self.rates.traits.action * speeds.dispatch
        # The host runs ahead of an accelerator, but takes its time from a CPU's own cores.
        hidden = 0 if self.rates.platform == "cpu" else min(host, makespan)
        time["dispatch"] = speeds.dispatch + host - hidden
        return time, idle / makespan if makespan else 0.0
