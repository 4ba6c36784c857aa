"""Cutting a formula into tiles: their sizes, and the keys that each block of queries needs."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.kernels.arrays import Sizes
from meshwright.patterns.factors import Factor, Factors
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY, Formula
from meshwright.patterns.masks import Sight

AS_WRITTEN_BYTES = 8 * 2**20
"""Scores of a whole batch that are no larger than this are one tile, and so run as written."""

TILE_BYTES = {
    ("cpu", ATTENTION): 32 * 2**20,
    ("cpu", CROSS_ENTROPY): 64 * 10**6,
    **{(platform, ATTENTION): 2**31 for platform in ("gpu", "tpu")},
    **{(platform, CROSS_ENTROPY): 2**30 for platform in ("gpu", "tpu")},
}
"""The most that a tile's scores take in float32."""

QUERIES = {"cpu": 256, "gpu": 512, "tpu": 512}
# A block of queries takes more heads and rows only while it is this many times below the limit.
_SPARE = 8
# Each width of keys compiles to a loop of its own.
_WIDTHS = 8
# A sum of this many terms in 16 bits is off by about three roundings, and takes half the memory.
_NARROW_SUMS = 16


class Band(NamedTuple):
    """The blocks of queries that need equally many keys."""

    keys: int
    queries: Sequence[int]
    firsts: Sequence[int]
    """For each of those first queries, the first key."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    sizes: Sizes
    """Those of a tile that has all the keys."""
    bands: Sequence[Band]

    def share(self, inner: Factor) -> float:
        """The part of the scores that is computed."""
        blocks = sum(len(band.queries) for band in self.bands)
        return sum(b.keys * len(b.queries) for b in self.bands) / (blocks * self.sizes[inner])

    def adds_often(self, formula: Formula, sizes: Sizes, dims: Factors) -> bool:
        """Whether so many tiles add to a gradient with these dims that 16 bits would not do."""
        summed = (factor for factor in formula.outer if factor not in dims)
        return math.prod(math.ceil(sizes[x] / self.sizes[x]) for x in summed) > _NARROW_SUMS


def tile_sizes(formula: Formula, sizes: Sizes, platform: str) -> dict[Factor, int]:
    """For a device that has `sizes`."""
    found, attention = dict(sizes), formula.kind == ATTENTION
    room = TILE_BYTES[platform, formula.kind] // (4 * sizes[formula.inner])
    if (query := formula.query) is not None:
        found[query] = _even(sizes[query], min(room, QUERIES[platform]) if attention else room)
        room //= found[query] * (_SPARE if attention else 1)
    for factor in reversed(formula.outer):
        if factor is not query:
            found[factor] = _even(sizes[factor], room)
            room //= found[factor]
    return found


def _even(size: int, most: int) -> int:
    """The size of the fewest equal parts, as a multiple of 8 if that is possible."""
    part = math.ceil(size / math.ceil(size / max(most, 1)))
    return part + -part % 8 if part + -part % 8 <= min(most, size) and size % part else part


def tiling(formula: Formula, sizes: Sizes, platform: str, sight: Sight | None) -> Tiling:
    """Without `sight`, no key is skipped. The last tile along a factor overlaps the one before."""
    tile, keys = tile_sizes(formula, sizes, platform), sizes[formula.inner]
    count, block = (sizes[formula.query], tile[formula.query]) if formula.query else (1, 1)
    starts = range(0, count, block)
    if sight is None or not sight.skips:
        return Tiling(tile, [Band(keys, starts, [0] * len(starts))])
    blocks = [slice(min(start, count - block), start + block) for start in starts]
    spans = [(int(sight.first[each].min()), int(sight.stop[each].max())) for each in blocks]
    step = block * math.ceil(max(stop - first for first, stop in spans) / (block * _WIDTHS))
    bands = collections.defaultdict(list)
    for start, (first, stop) in zip(starts, spans, strict=True):
        width = min(step * math.ceil((stop - first) / step), keys)
        bands[width].append((start, min(first, keys - width)))
    return Tiling(tile, [Band(width, *zip(*each, strict=True)) for width, each in bands.items()])
