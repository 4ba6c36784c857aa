"""Low-rank adapters (LoRA, Hu et al. 2021), and the base weights whose layouts they follow.

Beside a column-parallel `W`, `A` is replicated and `B` is split by columns. Beside a row-parallel
one, `A` is split by rows and `B` is replicated. The rank stays whole, so the adapter lies within
its base weight's region and opens none of its own.
"""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence, Set

from meshwright.ir.graph import Op, Value
from meshwright.parallel.tensor.flow import Flow

ParameterDim = tuple[str, int]
"""A parameter's path, and one of its dims."""

# What may stand between an input and its matmuls, or between the two factors: scaling, dropout,
# casts, and the wrapping of negative indices.
_BETWEEN = frozenset(
    "add broadcast_in_dim convert_element_type copy div lt mul name reshape select_n "  # noqa: SIM905
    "sharding_constraint transpose".split()
)


@dataclasses.dataclass(frozen=True)
class Projection:
    """A matmul of an activation by a weight or a constant, or a lookup in a table."""

    op: Op
    weight: int
    """Which input is the weight."""
    summed: Sequence[Collection[ParameterDim]]
    """For each dim that it sums over, the dims of parameters that run along it."""
    made: Mapping[Hashable, Collection[ParameterDim]]
    """The same for each feature that it makes."""
    factors: Set[str]
    """The parameters that are multiplied by each other for the weight, as in `W + A @ B`."""

    @property
    def paths(self) -> set[str]:
        return {path for dims in (*self.summed, *self.made.values()) for path, _ in dims}

    def only(self, paths: Collection[str]) -> "Projection":
        summed = [[dim for dim in dims if dim[0] in paths] for dims in self.summed]
        made = {key: [dim for dim in dims if dim[0] in paths] for key, dims in self.made.items()}
        return dataclasses.replace(self, summed=summed, made=made)


@dataclasses.dataclass(frozen=True)
class Adapters:
    paths: Collection[str]
    follows: Sequence[tuple[ParameterDim, ParameterDim]]
    """A dim of an adapter, and the dim of its base weight that it is split with."""


def find_adapters(flow: Flow, projections: Sequence[Projection]) -> Adapters:
    """The pairs of factors that take a projection's input and add to its result."""
    paths: set[str] = set()
    follows: list[tuple[ParameterDim, ParameterDim]] = []
    for down, up, base in _bypasses(flow, projections):
        paths |= down.paths | up.paths
        pairs = [*zip(down.summed, base.summed, strict=False)]
        pairs += [(dims, base.made.get(feature, ())) for feature, dims in up.made.items()]
        follows += [(own, other) for mine, theirs in pairs for own in mine for other in theirs]
    return Adapters(paths, follows)


def _bypasses(
    flow: Flow, projections: Sequence[Projection]
) -> Iterator[tuple[Projection, Projection, Projection]]:
    """The projections by `A`, by `B` and by the base weight, of each adapter."""
    origins = _origins(flow)

    def source(projection: Projection) -> Value:
        value = projection.op.inputs[1 - projection.weight]
        return origins.get(value, value)

    makers = {each.op.outputs[0]: each for each in projections}
    readers: dict[Hashable, list[Projection]] = collections.defaultdict(list)
    chains = []
    for each in projections:
        base = each.only(each.paths - each.factors)
        if each.factors and any(base.summed) and any(base.made.values()):
            yield each.only(each.factors), each.only(each.factors), base
        elif each.factors:
            chains.append((each, each))
            continue
        elif down := makers.get(source(each)):
            chains.append((down, each))
        # The base weight makes what the adapter adds to. A constant makes no feature.
        for key in each.made if each.paths else [each.op.outputs[0].size]:
            readers[source(each), key].append(base)
    for down, up in chains:
        size = up.op.outputs[0].size
        beside = (base for key in (*up.made, size) for base in readers[source(down), key])
        bases = [base for base in beside if _outweighs(base, down, up)]
        if bases:  # Queries and keys are one feature, though there may be fewer keys.
            yield down, up, min(bases, key=lambda base: base.op.outputs[0].size != size)


def _outweighs(base: Projection, down: Projection, up: Projection) -> bool:
    whole, *parts = (each.op.inputs[each.weight].size for each in (base, down, up))
    return base.op not in (down.op, up.op) and bool(whole >= min(parts))


def _origins(flow: Flow) -> dict[Value, Value]:
    """For an activation that is another one scaled, cast or reshaped, that other one."""
    found: dict[Value, Value] = {}
    for op in flow.ops:
        read = {found.get(value, value) for value in op.inputs if value in flow.batch}
        if op.name in _BETWEEN and len(read) == 1:
            found[op.outputs[0]] = read.pop()
    return found
