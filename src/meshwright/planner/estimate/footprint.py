"""Peak memory on each stage: weights, gradients, optimizer state and residuals in flight."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshwright.lowering.step import Step
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY
from meshwright.planner.estimate.pacing import Pipeline, by_stage
from meshwright.planner.estimate.share import Share
from meshwright.planner.estimate.state import StateBytes
from meshwright.planner.estimate.workload import Array, Workload

# A tile's scores, and their gradient.
_LIVE_TILES = 2


class Activations(NamedTuple):
    """The bytes of one micro-batch."""

    residuals: Array
    """What each piece saves for its backward pass."""
    working: Array
    """By each stage, while it runs a layer."""
    handed: Array
    """By each stage, if it puts off the weights' gradients."""


class Footprint:
    """Works out any number of one task's steps, and shares all that they have in common."""

    def __init__(self, load: Workload) -> None:
        self.load, self.state = load, StateBytes(load)
        self._amounts, self._tiles = functools.cache(self._amounts_of), functools.cache(_tiles_of)
        self._activations = functools.cache(self._activations_of)
        self._share = functools.cache(functools.partial(Share, load))

    def share(self, step: Step) -> Share:
        return self._share(step.tensor, step.plan.context)

    def activations(self, step: Step) -> Activations:
        share, starts = self.share(step), self.state.held(step).starts
        placement = step.staging.placement
        return self._activations(share, step.plan.remat, starts, placement, row_share(step))

    def _activations_of(
        self, share: Share, remat: str, starts: Sequence[int], placement: Sequence[int], rows: float
    ) -> Activations:
        amounts = self._amounts(share, remat, starts, placement)
        residuals, working, handed = (fixed + rows * scaled for fixed, scaled in amounts)

        def tiles(kind: str) -> Array:
            limit, *own = self._tiles(kind, share, starts, placement)
            scores, gradients = own[0] + rows * own[1], own[2] + rows * own[3]
            return np.asarray(_LIVE_TILES * np.minimum(limit, scores) + gradients)

        # No layer runs beside the loss.
        working = np.maximum(working + tiles(ATTENTION), tiles(CROSS_ENTROPY))
        return Activations(residuals, working, handed)

    def rough_peak(self, step: Step) -> float:
        """The bytes on the fullest stage, with a formula for the micro-batches in flight."""
        in_flight = Pipeline.of(step).rough_held(self.activations(step).residuals)
        return float(np.sum([*self.by_kind(step, in_flight).values()], 0).max())

    def by_kind(self, step: Step, in_flight: Array) -> dict[str, Array]:
        """Each stage's bytes, given those that its micro-batches in flight keep."""
        _, _, own, copies, layer, _ = self.state.held(step)
        _, working, handed = self.activations(step)
        count, stage = step.microbatches.count, np.arange(step.plan.stages)
        if Pipeline.of(step).splits:
            in_flight = in_flight + handed * np.minimum(stage + 1, count)
        # One layer is in use while the next is gathered.
        regathered = np.minimum(2 * layer.regathered, own.regathered + copies.regathered)
        working = working + np.maximum(layer.fresh * (count > 1), layer.scattered)
        if step.microbatches.two_pass:  # The last stage runs the tail, for all rows at once.
            results, tail = np.outer(self.load.tail, stage == step.staging.placement[-1])
            working = np.maximum(working, tail / step.plan.data) + results
        return {
            "weights": own.weights + copies.weights,
            "gradients": own.sums + copies.sums,
            "slots": own.slots + self.state.loose * (stage == 0),
            "activations": in_flight,
            "gathered": own.copies + copies.copies + regathered,
            "working": working,
        }

    def _amounts_of(
        self, share: Share, remat: str, starts: Sequence[int], placement: Sequence[int]
    ) -> Activations:
        """The same, with an `Amount` in place of each figure."""
        # A value and its gradient, and all that a recomputed layer keeps while it runs backward.
        recomputed = self.load.by_layer(share.activations("none", False)) * (remat != "none")
        working = np.maximum.reduceat(2 * share.largest + recomputed, starts, -1)
        return Activations(
            np.add.reduceat(share.activations(remat, len(placement) > 1), starts, -1),
            by_stage(working, placement, np.maximum),
            by_stage(np.add.reduceat(share.handed, starts, -1), placement),
        )


def _tiles_of(kind: str, share: Share, starts: Sequence[int], placement: Sequence[int]) -> Array:
    return by_stage(np.maximum.reduceat(share.tiles(kind), starts, -1), placement, np.maximum)


def row_share(step: Step) -> float:
    """The part of the example's rows that a replica runs at once, with any padding."""
    rows = step.microbatches
    return -(-rows.groups[0].rows // rows.replicas) / step.loss.batch.rows
