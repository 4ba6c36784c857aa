"""Sums over a chain's segments: by layer, by scan, and over the layers that are recomputed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.planner.cuts import Chain

Array = np.ndarray[Any, Any]


class Runs(NamedTuple):
    """For each segment, the stretch that runs as one with it: its layer, or its scan."""

    first: Array
    stop: Array
    scanned: Array

    def total(self, each: Array) -> Array:
        sums = np.append(0, np.cumsum(each))
        return np.asarray(sums[self.stop] - sums[self.first])

    def later(self, each: Array) -> Array:
        """The sum over all that follows the stretch."""
        return np.asarray(np.append(np.cumsum(each[::-1])[::-1], 0)[self.stop])


class Segments:
    def __init__(self, chain: Chain) -> None:
        self._layers, self._count = chain.layers, len(chain.segments)
        self._lengths = np.diff([*chain.layers, self._count])
        self._spans = {span for span in chain.made.values() if len(span) > 1}
        self._has_matmul = np.logical_or.reduceat([x.matmuls for x in chain.segments], chain.layers)
        self.multiplies = np.repeat(self._has_matmul, self._lengths)
        """For each segment, whether its layer has a matmul."""
        self.runs = functools.cache(self._runs)
        self.recomputed = functools.cache(self._recomputed)

    def before(self, each: Array) -> Array:
        """For each segment, the figure of the layer before its own, or 0."""
        return np.repeat(np.append(0, each[list(self._layers[:-1])]), self._lengths)

    def after(self, each: Array) -> Array:
        return np.repeat(np.append(each[list(self._layers[1:])], 0), self._lengths)

    def by_layer(self, each: Array, combine: np.ufunc = np.add) -> Array:
        """For each segment, along the last dim, the sum over the layer that it is part of."""
        return np.repeat(combine.reduceat(each, self._layers, -1), self._lengths, -1)

    def most_layers(self, starts: Sequence[int]) -> int:
        """The count of layers, as `remat_layers` counts them, in the piece that has the most."""
        return int(self._numbers(starts).max()) + 1

    def _recomputed(self, remat: str, layers: int | None, starts: Sequence[int]) -> Array:
        """Whether each segment is."""
        return np.asarray((self._numbers(starts) < (layers or np.inf)) & (remat != "none"))

    def _numbers(self, starts: Sequence[int]) -> Array:
        """For each segment, how many layers with a matmul its piece runs before its own."""
        counts = np.repeat(np.cumsum(self._has_matmul) - self._has_matmul, self._lengths)
        return np.asarray(counts - np.repeat(counts[list(starts)], np.diff([*starts, self._count])))

    def _runs(self, starts: Sequence[int]) -> Runs:
        inner = {i for span in self._spans for i in span[1:]}
        bounds = np.array(sorted({*self._layers} - inner | {*starts, self._count}))
        scanned = np.isin(np.arange(self._count), [i for span in self._spans for i in span])
        lengths = np.diff(bounds)
        return Runs(np.repeat(bounds[:-1], lengths), np.repeat(bounds[1:], lengths), scanned)
