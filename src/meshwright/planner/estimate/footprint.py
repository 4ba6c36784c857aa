"""Peak memory on each stage: what is live as the backward pass runs each layer, at its worst."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.lowering.step import Step
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY
from meshwright.planner.estimate.pacing import Pipeline, by_stage
from meshwright.planner.estimate.segments import Array
from meshwright.planner.estimate.share import Share
from meshwright.planner.estimate.state import Held, StateBytes
from meshwright.planner.estimate.workload import Workload

# The share of a program's temporaries that is lost between them. Barriers around gathers add to it.
_GAPS, _GAPS_IN_SHARDS = 0.08, 0.13
_CACHED = 1024
_LOSS_TILES = "tiles of the loss"


class Activations(NamedTuple):
    """The bytes of one micro-batch."""

    residuals: Array
    """What each piece saves for its backward pass."""
    handed: Array
    """By each stage, if it puts off the weights' gradients."""
    freed: Array
    """For each segment, the residuals that are gone by the time its backward pass runs."""
    working: dict[str, Array]
    """For each segment, the temporaries of that pass."""


class _Moments(NamedTuple):
    """For each segment, what is live during its backward pass besides the state and residuals."""

    working: dict[str, Array]
    gathered: Array
    absent: Array
    """The gradients that do not exist yet."""
    freed: Array
    total: Array


class Footprint:
    """Works out any number of one task's steps, and shares all that they have in common."""

    def __init__(self, load: Workload) -> None:
        self.load, self.state = load, StateBytes(load)
        self._activations = functools.lru_cache(_CACHED)(self._activations_of)
        self._share = functools.cache(functools.partial(Share, load))
        self._weights = functools.lru_cache(_CACHED)(self._weights_of)
        self._batch = sum(value.nbytes for value in load.loss.leaves)

    def share(self, step: Step) -> Share:
        return self._share(step.tensor, step.plan.context)

    def activations(self, step: Step) -> Activations:
        plan, starts = step.plan, self.state.held(step).starts
        remat = plan.remat, plan.remat_layers
        lean = step.staging.pipelined or bool(step.sharding.in_shards)
        return self._activations(
            self.share(step), *remat, lean, starts, step.staging.placement, row_share(step)
        )

    def rough_peak(self, step: Step) -> float:
        """The bytes on the fullest stage, with a formula for the micro-batches in flight."""
        in_flight = Pipeline.of(step).rough_held(self.activations(step).residuals)
        held, total = self.state.held(step), self._moments(step).total
        worst = by_stage(
            np.maximum.reduceat(total, held.starts), step.staging.placement, np.maximum
        )
        lasting = self._lasting(step, in_flight)
        # An estimate rounds each kind.
        return float((sum(lasting.values()) + worst).max()) - len(lasting) / 2

    def by_kind(self, step: Step, in_flight: Array) -> dict[str, Array]:
        """Each stage's bytes at its peak, given those that its micro-batches in flight keep."""
        kinds, moments, at = self._lasting(step, in_flight), self._moments(step), self._worst(step)
        # Gradients that have taken the place of residuals still count as those.
        gradients = kinds["gradients"] - moments.absent[at]
        replaced = np.minimum(gradients, moments.freed[at]) * (not self._loops(step))
        kinds["gradients"] = gradients - replaced
        kinds["activations"] = kinds["activations"] - moments.freed[at] + replaced
        kinds["gathered"] = kinds["gathered"] + moments.gathered[at]
        kinds["working"] = kinds["working"] + sum(each[at] for each in moments.working.values())
        return kinds

    def working(self, step: Step, stage: int) -> dict[str, float]:
        """The parts of a stage's temporaries at its peak."""
        at, chain = self._worst(step)[stage], self.load.chain
        layer = chain.segments[max(i for i in chain.layers if i <= at)].name or "the first layer"
        parts = self._moments(step).working.items()
        found = {name.format(layer): float(each[at]) for name, each in parts}
        return found | {"the batch": self._batch_bytes(step) * (stage == 0)}

    def _worst(self, step: Step) -> Array:
        """For each stage, the segment in whose backward pass the most is live."""
        total, starts = self._moments(step).total, self.state.held(step).starts
        found = [
            max(range(a, max(b, a + 1)), key=total.__getitem__)
            for a, b in zip(starts, [*starts[1:], len(total)], strict=True)
        ]
        pieces = list(zip(found, step.staging.placement, strict=True))
        own = ([at for at, where in pieces if where == stage] for stage in range(step.plan.stages))
        return np.array([max(each, key=total.__getitem__) for each in own])

    def _lasting(self, step: Step, in_flight: Array) -> dict[str, Array]:
        held, plan = self.state.held(step), step.plan
        own, copies, stage = held.stages, held.copies, np.arange(plan.stages)
        if Pipeline.of(step).splits:
            waiting = np.minimum(stage + 1, step.microbatches.count)
            in_flight = in_flight + self.activations(step).handed * waiting
        return {
            "weights": own.weights + copies.weights,
            "gradients": own.sums + copies.sums,
            "slots": own.slots + self.state.loose * (stage == 0),
            "activations": in_flight,
            "gathered": own.copies + copies.copies,
            "working": self._batch_bytes(step) * (stage == 0),
        }

    def _batch_bytes(self, step: Step) -> float:
        """The batch, and the same dealt into micro-batches."""
        return float(self._batch / step.plan.data * (1 + self._loops(step)))

    def _loops(self, step: Step) -> bool:
        return step.microbatches.count > 1 or step.staging.pipelined

    def _moments(self, step: Step) -> _Moments:
        own, held, plan = self.activations(step), self.state.held(step), step.plan
        remat = plan.remat, plan.remat_layers
        gradients, gathered, absent = self._weights(held, *remat, self._loops(step))
        # The loss's tiles are gone by the time its weights' gradient is widened and scattered.
        tiles = np.maximum(own.working[_LOSS_TILES] - held.used.scattered, 0)
        working = own.working | {_LOSS_TILES: tiles, "gradients of the weights in {}": gradients}
        if plan.tensor > 1 and plan.stages > 1:  # XLA zeroes it as the piece's program starts.
            tables = gradients * ~self.load.segments.multiplies
            pieces = np.split(tables, held.starts[1:])
            waiting = np.concatenate([np.cumsum(each) - each for each in pieces])
            working["the gradient of a split embedding"] = waiting
        if step.microbatches.two_pass:  # The last stage runs the tail, for all rows at once.
            results, tail = self.load.tail
            last = np.arange(len(absent)) >= held.starts[-1]
            beyond = np.maximum(tail / plan.data - sum(working.values()), 0)
            working["the end of the loss, for all rows"] = (beyond + results) * last
        total = sum(working.values()) + gathered - absent - own.freed
        if self._loops(step):
            copy = np.full_like(total, self._second_sums(step, own.residuals.sum() + total.max()))
            working["a second copy of the gradients"], total = copy, total + copy
        return _Moments(working, gathered, absent, own.freed, total)

    def _second_sums(self, step: Step, freed: float) -> float:
        """What XLA copies of a loop's sums. `freed` is the room that the loop leaves as it ends."""
        plan, sums = step.plan, self.state.held(step).stages
        if plan.stages > 1 or plan.data * plan.context == 1:
            return 0
        if plan.tensor > 1 and sums.regathered.any():  # It adds to them in another layout.
            return float(sums.sums.max())
        copies = plan.shard == "none" or plan.tensor > 1
        return float(max(sums.unreduced.max() - freed, 0)) * copies

    def _weights_of(
        self, held: Held, remat: str, layers: int | None, loops: bool
    ) -> tuple[Array, Array, Array]:
        """For each segment: its fresh gradients, the change in copies, and the absent sums."""
        load, used = self.load, held.used
        scans = load.segments.runs(held.starts)
        # A gather runs beside the layer before it, and a scatter beside the one after it.
        before, after = load.segments.before, load.segments.after
        gathered = used.regathered + np.maximum(before(used.regathered), after(used.regathered))
        fresh = np.where(load.segments.multiplies, used.fresh, used.wide - used.scattered)
        gradients = fresh + used.scattered + after(used.scattered) * ~scans.scanned
        gradients += used.wide_experts
        # A scan stacks all its layers' gradients, and one that is split copies its weights too.
        stacked = np.where(used.regathered > 0, held.last.sums, held.last.fresh)
        taken = np.where(used.regathered > 0, held.last.weights, held.last.read)
        splits = remat != "none" and layers is not None
        gradients += scans.total(stacked + splits * taken) * scans.scanned
        if loops:
            return gradients, gathered, np.zeros_like(gathered)
        # Without a loop, a copy in the compute type is a residual like any other.
        recast = (
            held.first.cast * load.segments.recomputed(remat, layers, held.starts) * ~scans.scanned
        )
        gathered += (
            load.segments.by_layer(recast) - recast.sum() - scans.later(held.first.cast - recast)
        )
        return gradients, gathered, held.last.sums.sum() - scans.later(held.last.sums)

    def _activations_of(
        self,
        share: Share,
        remat: str,
        layers: int | None,
        lean: bool,
        starts: Sequence[int],
        placement: Sequence[int],
        rows: float,
    ) -> Activations:
        """With `lean`, we choose the residuals. Otherwise XLA does."""

        def sized(amount: Array) -> Array:
            return np.asarray(amount[0] + rows * amount[1])

        load, apart = self.load, len(placement) > 1
        chosen = load.segments.recomputed(remat, layers, starts)
        plain = sized(share.activations("none", lean)) + sized(share.surplus) * (not lean)
        kept = np.where(chosen, sized(share.activations(remat, lean)), plain)
        again = np.maximum(sized(share.activations("none", False)) - kept, 0)
        kept += sized(share.early_gradients) * apart
        transients = sized(share.transients)
        working = {
            "activations that {} derives again": load.segments.by_layer(again),
            "gradients of the activations in {}": transients,
        }
        if share.layouts.degree > 1:  # A layer that is recomputed gathers beside the one after it.
            early = load.segments.before(load.segments.by_layer(sized(share.gathered) * chosen))
            working["what {} gathers and sums over tensor"] = sized(share.moved) + early
        for kind, name in ((ATTENTION, "tiles of attention"), (CROSS_ENTROPY, _LOSS_TILES)):
            limit, *scores = share.tiles(kind)
            working[name] = np.minimum(limit, sized(np.array(scores)))
        handed = by_stage(np.add.reduceat(sized(share.handed), starts), placement)
        # A piece's residuals are its program's arguments, and last as long as that runs.
        freed = load.segments.runs(starts).later(kept) * (not apart)
        # XLA finds a pooling's maxima again early, while the later layers' residuals are there.
        freed *= chosen | lean | ~load.pools
        # One buffer holds all the temporaries of a program, and they do not pack perfectly.
        pieces = np.add.reduceat(kept, starts)
        inside = np.repeat(pieces, np.diff([*starts, len(kept)])) - freed + sum(working.values())
        working["gaps between arrays"] = (_GAPS_IN_SHARDS if lean and not apart else _GAPS) * inside
        return Activations(pieces, handed, freed, working)


def row_share(step: Step) -> float:
    """The part of the example's rows that a replica runs at once, with any padding."""
    rows = step.microbatches
    return -(-rows.groups[0].rows // rows.replicas) / step.loss.batch.rows
