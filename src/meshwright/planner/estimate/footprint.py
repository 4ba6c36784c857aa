"""Peak memory on each stage: weights, gradients, optimizer state and residuals in flight."""

import functools
from typing import NamedTuple

import numpy as np

from meshwright.planner.choices import Choice
from meshwright.planner.cuts import choose_cuts
from meshwright.planner.estimate.holdings import Holdings, Sizes
from meshwright.planner.estimate.pacing import Pipeline
from meshwright.planner.estimate.workload import Array, Workload
from meshwright.sharding.layouts import resolve


class Held(NamedTuple):
    """What the variables take under some cuts."""

    pieces: Sizes
    stages: Sizes
    copies: Sizes
    """For each stage, those that it reads and another keeps."""
    layer: Sizes
    """For each stage, the most of any one layer."""


class Activations(NamedTuple):
    """The bytes of one micro-batch."""

    residuals: Array
    """What each piece saves for its backward pass."""
    working: Array
    """By each stage, while it runs a layer."""
    handed: Array
    """By each stage, if it puts off the weights' gradients."""


class Footprint:
    """Works out any number of choices for one task, and shares all that they have in common."""

    def __init__(self, load: Workload, starts: tuple[int, ...] | None = None) -> None:
        """`starts` gives the first segment of each piece, if the cuts are pinned."""
        self.load, self._pinned_starts = load, starts
        self.starts = functools.cache(self._starts)
        self._holdings: dict[int, Holdings] = {}
        self._held = functools.cache(self._held_of)
        self._amounts = functools.cache(self._amounts_of)

    def pipeline(self, choice: Choice) -> Pipeline:
        """The schedule, without the micro-batches that would be empty."""
        count = min(choice.microbatches, self.load.task.example.rows)
        return Pipeline(choice.schedule, choice.stages, count, choice.chunks)

    def share(self, choice: Choice) -> float:
        """The part of the example's rows that a replica runs at once, with any padding."""
        rows = self.load.task.example.rows
        return -(-rows // (choice.microbatches * choice.data)) / rows

    def held(self, choice: Choice) -> Held:
        """Raises `Error` if the layouts or the cuts cannot work."""
        if choice.tensor not in self._holdings:
            load, model = self.load, self.load.task.abstract_model
            shapes = {path: array.shape for path, array in model.shapes.items()}
            pinned = resolve(load.pinned, shapes, {"data": 1, "tensor": 1})
            derived = load.share(choice.tensor, choice.sequence_parallel).layouts.layouts
            self._holdings[choice.tensor] = Holdings(load, {**derived, **model.layouts, **pinned})
        return self._held(choice.data, choice.tensor, choice.stages, choice.chunks, choice.shard)

    def activations(self, choice: Choice) -> Activations:
        layouts = (choice.tensor, choice.sequence_parallel, choice.remat)
        amounts, share = self._amounts(*layouts, choice.stages, choice.chunks), self.share(choice)
        return Activations(*(fixed + share * scaled for fixed, scaled in amounts))

    def rough_peak(self, choice: Choice) -> float:
        """The bytes on the fullest stage, with a formula for the micro-batches in flight."""
        in_flight = self.pipeline(choice).rough_held(self.activations(choice).residuals)
        return float(np.sum([*self.by_kind(choice, in_flight).values()], 0).max())

    def by_kind(self, choice: Choice, in_flight: Array) -> dict[str, Array]:
        """Each stage's bytes, given those that its micro-batches in flight keep."""
        _, own, copies, layer = self.held(choice)
        _, working, handed = self.activations(choice)
        pipeline, stage = self.pipeline(choice), np.arange(choice.stages)
        if pipeline.splits:
            in_flight = in_flight + handed * np.minimum(stage + 1, pipeline.microbatches)
        if choice.regather:
            gradients = own.reduced + copies.reduced
            # One layer is in use while the next is gathered.
            gathered = np.minimum(2 * layer.read, own.read + copies.read) * (choice.data > 1)
        else:
            gradients = own.sums + copies.sums
            gathered = own.whole + own.cast + copies.whole + copies.cast
        adds_up = pipeline.microbatches > 1 or choice.regather
        return {
            "weights": own.weights + copies.weights,
            "gradients": gradients,
            "slots": own.slots + self._holdings[choice.tensor].loose * (stage == 0),
            "activations": in_flight,
            "gathered": gathered,
            "working": working + layer.fresh * adds_up,
        }

    def _starts(self, pieces: int) -> tuple[int, ...]:
        return self._pinned_starts or (0, *choose_cuts(self.load.chain, pieces))

    def _held_of(self, data: int, tensor: int, stages: int, chunks: int, shard: str) -> Held:
        holdings, starts = self._holdings[tensor], self.starts(stages * chunks)
        segments = np.array(holdings.segments(data, tensor, shard))
        pieces = np.add.reduceat(segments, starts, -1)
        return Held(
            Sizes(*pieces),
            Sizes(*pieces.reshape(-1, chunks, stages).sum(1)),
            holdings.copies(data, tensor, shard, starts, stages),
            Sizes(*self._largest(self.load.by_layer(segments), stages, chunks)),
        )

    def _amounts_of(
        self, tensor: int, sequence_parallel: bool, remat: str, stages: int, chunks: int
    ) -> Activations:
        """The same, with an `Amount` in place of each figure."""
        share, starts = self.load.share(tensor, sequence_parallel), self.starts(stages * chunks)
        # A value and its gradient, and all that a recomputed layer keeps while it runs backward.
        recomputed = self.load.by_layer(share.activations("none")) * (remat != "none")
        return Activations(
            np.add.reduceat(share.activations(remat), starts, -1),
            self._largest(2 * share.largest + recomputed, stages, chunks),
            np.add.reduceat(share.handed, starts, -1).reshape(2, chunks, stages).sum(1),
        )

    def _largest(self, segments: Array, stages: int, chunks: int) -> Array:
        pieces = np.maximum.reduceat(segments, self.starts(stages * chunks), -1)
        return np.asarray(pieces.reshape(*pieces.shape[:-1], chunks, stages).max(-2))
