"""Pipeline partitioning: where a model can be cut, and the cuts that balance its stages."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from meshwright.cost.rules import flops, matmul_flops
from meshwright.errors import Error
from meshwright.ir.graph import Op, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.loss import LossGraph
from meshwright.ir.stacks import find_stacks
from meshwright.parallel.pipeline.pieces import Partition, depth_ordered
from meshwright.planner.balance import balance

# Work is counted in FLOPs of forward matmuls. Other operations wait for memory, so each of theirs
# weighs more, and each weight costs its update even if, like an embedding, it needs no matmul.
_OTHER_FLOP, _WEIGHT = 8, 30
# The work that a stage could do while one byte crosses a cut.
_CROSSING_BYTE = 20


@dataclasses.dataclass(frozen=True)
class Segment:
    """What lies between one place to cut and the next."""

    name: str
    """The cut that would start a piece here."""
    live: int
    """The bytes that would cross that cut, for the whole example batch."""
    inside: bool
    """Whether that cut would fall inside a layer."""
    work: float
    matmuls: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """A loss as segments, divided wherever a cut is possible."""

    segments: tuple[Segment, ...]
    made: Mapping[Value, range]
    """The segments that compute a value: one, or those among which a scan's steps are divided."""
    read: Mapping[str, Sequence[range]]
    """The same for the operations that need a variable, in order."""
    places: Sequence[int]
    """The segments at which a piece can start."""

    @functools.cached_property
    def layers(self) -> list[int]:
        """The places at which a layer starts."""
        return [i for i in self.places if not self.segments[i].inside]


@functools.lru_cache(maxsize=8)
def chain_of(loss: LossGraph) -> Chain:
    """Find the places to cut, and what lies between them."""
    backbone = depth_ordered(loss)
    state = zip(loss.changed, loss.state, strict=True)
    together = {p: uses for p, new in state if (uses := backbone.uses(loss.variables[p], new))}
    places = {
        boundary.index: boundary
        for boundary in backbone.boundaries
        if not any(first < boundary.index <= last for first, last in together.values())
    }
    stacks = {stack.op: stack for stack in find_stacks(loss, backbone)}
    found, spans = [Segment("", 0, False, 0.0)], []
    scanned: dict[str, tuple[Op, range]] = {}
    for index, (op, paths) in enumerate(zip(backbone.ops, backbone.first_reads, strict=True)):
        if place := places.get(index):
            found.append(Segment(place.name, place.live, place.inside, 0.0))
        work = _work(op) + _WEIGHT * sum(loss.variables[path].size for path in paths)
        stack = stacks.get(op)
        shared = [path for path, (first, last) in together.items() if first <= index <= last]
        layers = stack.length if stack and all(path in stack.dims for path in shared) else 1
        if stack and stack.name in scanned:
            # Another call runs beside the first, layer by layer, unless it needs its result.
            first_call, span = scanned[stack.name]
            beside = backbone.graph.reached(first_call.outputs).isdisjoint(op.inputs)
            spans.append(span if beside else range(len(found) - 1, len(found)))
            for i in spans[-1]:
                found[i] = dataclasses.replace(found[i], work=found[i].work + work / len(spans[-1]))
            continue
        spans.append(range(len(found) - 1, len(found) - 1 + max(layers, 1)))
        found[-1] = dataclasses.replace(
            found[-1],
            work=found[-1].work + work / len(spans[-1]),
            matmuls=found[-1].matmuls or bool(stack or matmul_flops(op)),
        )
        if stack and layers > 1:
            scanned[stack.name] = op, spans[-1]
            carried = sum(value.nbytes for value in op.outputs[: op.params["carry"]])
            live = max(carried, backbone.live[index])
            names = (f"{stack.name}[{layer}]" for layer in range(1, layers))
            found += [Segment(name, live, False, work / layers, True) for name in names]
    # Cutting a stack moves the readers of its layers, as when it is also read whole, or two scans
    # run side by side. So the partition itself says which of the cuts it would take.
    misplaced = Partition(loss, [each.name for each in found[1:]]).misplaced() if scanned else ()
    starts = [i for i, segment in enumerate(found) if not i or segment.name not in misplaced]
    return Chain(tuple(found), *_locate(loss, backbone, spans), starts)


def _locate(
    loss: LossGraph, backbone: Backbone, spans: Sequence[range]
) -> tuple[dict[Value, range], dict[str, list[range]]]:
    paths = {value: path for path, value in loss.variables.items()}
    made: dict[Value, range] = {}
    read: dict[str, list[range]] = collections.defaultdict(list)
    for span, members in itertools.groupby(zip(spans, backbone.ops, strict=True), lambda x: x[0]):
        ops = [op for _, op in members]
        ops += backbone.support([value for op in ops for value in op.inputs], set())
        made |= {value: made.get(value, span) for op in ops for value in op.outputs}
        for path in {paths[value] for op in ops for value in op.inputs if value in paths}:
            read[path].append(span)
    return made, dict(read)


def choose_cuts(chain: Chain, pieces: int) -> list[int]:
    """The segment at which each later piece starts, so that the slowest piece is fastest.

    The cuts fall between layers if there are enough of them.
    """
    count = len(chain.places)
    if pieces > count:
        raise Error(
            f"The model can be cut into at most {count} piece{'s' * (count > 1)}, and "
            f"stages times chunks is {pieces}.\nUse fewer stages or chunks, and give the other "
            "devices to data or tensor. Stacked layers count singly only if one scan takes them."
        )
    starts = chain.layers if pieces <= len(chain.layers) else chain.places
    work = np.add.reduceat([segment.work for segment in chain.segments], starts).tolist()
    live = [chain.segments[i].live for i in starts]
    # Every cut sends something, so only what it sends beyond a narrow one counts against it.
    usual = np.quantile(live[1:] or [0], 0.25, method="lower")
    tolls = [max(crossing - usual, 0) * _CROSSING_BYTE for crossing in live]
    return [starts[i] for i in balance(work, tolls, pieces)]


def _work(op: Op) -> float:
    matmuls = matmul_flops(op)
    return matmuls + _OTHER_FLOP * (flops(op) - matmuls)
