"""The bytes of a step's weights, gradients and optimizer state, added up by piece and by stage."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from meshwright.frontends.base import wide
from meshwright.lowering.step import Step
from meshwright.parallel.pipeline.staging import Staging
from meshwright.parallel.state import Kind, Kinds, StateSharding
from meshwright.planner.estimate.pacing import by_stage
from meshwright.planner.estimate.segments import Array
from meshwright.planner.estimate.workload import Workload
from meshwright.sharding.axes import EXPERT, POOL, STATE


class Sizes(NamedTuple):
    """Bytes on one device, each for a variable or as an array with an entry for each piece."""

    weights: Any
    """As they lie between steps."""
    copies: Any
    """What is gathered, or cast to the compute type, once for the step."""
    cast: Any
    """What a cast for the whole step writes."""
    read: Any
    """The weights as matmuls read them."""
    regathered: Any
    """What each pass gathers."""
    fresh: Any
    """A micro-batch's gradients, as matmuls write them."""
    wide: Any
    """The same in the wide type, as a lookup writes them."""
    scattered: Any
    """Those that are reduce-scattered at once, in the wide type."""
    wide_experts: Any
    """Those of experts, which their blocks add up in the wide type."""
    sums: Any
    """A device's sums of gradients."""
    unreduced: Any
    """Those of the sums that the replicas have yet to add up when the step ends."""
    reduced: Any
    """The gradients that a device applies."""
    shared: Any
    """The weights that the replicas update in shards, and then gather."""
    updated: Any
    """The weights that a device updates."""
    slots: Any
    arrays: Any
    """No bytes: the number of trained variables."""


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """What the variables take under some cuts."""

    starts: tuple[int, ...]
    """The first segment of each piece."""
    pieces: Sizes
    stages: Sizes
    copies: Sizes
    """For each stage, those that it reads and another keeps."""
    used: Sizes
    """For each segment, those that its layer reads."""
    first: Sizes
    last: Sizes
    """For each segment, those that it is the first to read, and the last."""
    experts: Sizes
    """The part of `pieces` that is experts, where devices share them out."""


class _Places(NamedTuple):
    """How many variables of each kind lie in each place, as `[kind, place]`."""

    starts: tuple[int, ...]
    pieces: Array
    copies: Array
    used: Array
    first: Array
    last: Array


class StateBytes:
    def __init__(self, load: Workload) -> None:
        self._load = load
        self._places, self._held = functools.cache(self._places_of), functools.cache(self._held_of)
        self.loose = sum(
            math.prod(s.shape) * s.dtype.itemsize for s in load.task.slots if s.owner is None
        )
        """The bytes of the optimizer state that belongs to no variable, such as counters."""

    def held(self, step: Step) -> Held:
        return self._held(step.sharding, step.staging, step.microbatches.manual)

    def _held_of(self, sharding: StateSharding, staging: Staging, manual: bool) -> Held:
        starts, *places = self._places(sharding.kinds, staging)
        sizes = np.array([self._sizes(sharding, kind, manual) for kind in sharding.layouts]).T
        pieces, *others = (sizes @ each for each in places)
        stages = by_stage(pieces, staging.placement)
        apart = [
            EXPERT.size(sharding.axes) > 1 and x.expert_dim is not None for x in sharding.layouts
        ]
        experts = Sizes(*(sizes * apart) @ places[0])
        each = (Sizes(*x) for x in (pieces, stages, *others))
        return Held(starts, *each, experts=experts)  # type: ignore[misc]

    def _places_of(self, kinds: Kinds, staging: Staging) -> _Places:
        chain, count = self._load.chain, len(staging.placement)
        widths = (count, max(staging.placement) + 1, *[len(chain.segments)] * 3)
        pieces, copies, used, first, last = (np.zeros((len(kinds.paths), n)) for n in widths)
        starts = [0] + [len(chain.segments) - 1] * count
        for row, (kind, paths) in enumerate(kinds.paths.items()):
            for path in paths:
                held, spans = staging.variables[path], chain.read.get(path, [range(1)])
                spans = [x[:1] if kind.layer_dim is None else x for x in spans]
                span = spans[0]
                for table, some in ((used, {*spans}), (first, spans[:1]), (last, spans[-1:])):
                    for each in some:
                        table[row, each.start : each.stop] += 1 / len(each)
                for part, shape in zip(held.parts, held.shapes, strict=True):
                    share = math.prod(shape) / math.prod(kind.shape) if held.spans else 1
                    piece = staging.partition.holders[part][0]
                    pieces[row, piece] += share
                    for stage in staging.readers(part)[1:]:
                        copies[row, stage] += share
                    if kind.parameter and path in chain.read:
                        starts[piece] = min(starts[piece], span[min(part.start, len(span) - 1)])
        firsts = tuple(min(starts[piece:]) for piece in range(count))
        return _Places(firsts, pieces, copies, self._load.segments.by_layer(used), first, last)

    def _sizes(self, sharding: StateSharding, kind: Kind, manual: bool) -> Sizes:
        layouts, compute = sharding.layouts[kind], self._load.task.task.compute_dtype
        gathered = STATE if kind.expert_dim is None or not self._load.fuse else STATE - EXPERT
        stored, taken, whole, updated = (
            sharding.nbytes(spec, kind.shape, np.dtype("int8"))
            for spec in (
                layouts.stored,
                layouts.taken,
                gathered.without(layouts.stored),
                layouts.gradient,
            )
        )
        size, summed = kind.dtype.itemsize, wide(kind.dtype).itemsize * kind.trained
        casts = kind.parameter and compute is not None and compute != kind.dtype
        read = whole * (compute.itemsize if casts else size) * kind.parameter
        each = POOL.splits(layouts.taken) and (taken < whole or kind.expert_dim is None)
        once = kind.parameter and not each
        local = manual and not each
        gathers = whole > updated and (whole == stored or not each)
        slots = zip(layouts.slots, kind.slots, strict=True)
        return Sizes(
            weights=stored * size,
            copies=(whole * size * (whole > stored) + read * casts) * once,
            cast=read * casts * once,
            read=read,
            regathered=read * each,
            fresh=read * kind.trained,
            wide=whole * summed,
            scattered=whole * summed * each,
            wide_experts=whole
            * summed
            * (kind.expert_dim is not None and self._load.fuse and not each),
            sums=(whole if local else taken if manual else updated) * summed,
            unreduced=whole * summed * local,
            reduced=updated * summed,
            shared=whole * size * gathers * kind.trained,
            updated=updated * size * kind.trained,
            slots=sum(sharding.nbytes(spec, *slot) for spec, slot in slots),
            arrays=kind.trained,
        )
