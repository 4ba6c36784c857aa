"""Choosing column-parallel and row-parallel weights: which features split over the tensor axis."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from meshwright.errors import listing
from meshwright.ir.graph import Op
from meshwright.parallel.tensor.adapters import ParameterDim
from meshwright.parallel.tensor.features import Feature, Features
from meshwright.sharding.layouts import Shape

_LISTED_SINGLY = 20

_OUTSIDE = (
    "they lie outside the split regions, as norms, positions and the biases after a sum usually do"
)
_COMPARED = "a matmul of two activations sums over their outputs, so it would need an all-reduce"
_SHARED = "their outputs meet an axis that is chosen first, as when all heads share one key head"
_FEW = "each is a table with fewer entries than columns, which is cheaper to repeat than to add up"
_ROUTER = "they score the experts, and each device needs all the scores to pick by them"
_ADAPTER = "an adapter is split only along the axis that it shares with its split base weight"
_LAID_OUT = "a pin or a layer lays out the weights that they work with in another way"


@dataclasses.dataclass(frozen=True)
class Splits:
    dims: Mapping[str, int]
    """The split dim of each parameter that the planner splits."""
    notes: tuple[str, ...]


def choose_splits(
    features: Features,
    shapes: Mapping[str, Shape],
    fixed: Mapping[str, int | None],
    degree: int,
) -> Splits:
    """Split experts and heads first, then the widest features: most work for each byte sent.

    `fixed` gives the split dim, if any, of the parameters that are already laid out.
    """
    tables = (feature.width for feature in features.all if feature.table)
    choice = _Choice(shapes, fixed, degree, max(tables, default=0))

    def rank(feature: Feature) -> tuple[int, ...]:
        asked = any(fixed.get(path) == dim for path, dim in feature.makers + feature.consumers)
        heads = not feature.compared and any(op.name == "dot_general" for op in feature.ops)
        return (
            feature.stream,
            not asked,
            not feature.in_experts,
            not heads,
            -feature.width,
            feature.order,
        )

    for feature in sorted((feature for feature in features.all if feature.makers), key=rank):
        choice.consider(feature)
    choice.split(own for own, base in features.adapters.follows if choice.is_split(base))
    choice.reasons |= dict.fromkeys(features.adapters.paths, _ADAPTER)
    dims = {path: dim for path, dim in choice.dims.items() if dim is not None}
    whole = collections.defaultdict(list)
    for path in shapes:
        if path not in dims and path not in fixed:
            whole[choice.reasons.get(path, _OUTSIDE)].append(path)
    notes = [
        f"tensor={degree} leaves {_alike(paths, shapes)} replicated: {why}."
        for why, paths in whole.items()
    ]
    notes += [
        f"tensor={degree} does not divide the {size} entries of {_alike(paths, shapes)}, so the "
        "other axis is split. To split the logits, each micro-batch exchanges the weight that "
        f"makes them. Pad to {size + -size % degree} entries to save that."
        for size, paths in choice.turned.items()
    ]
    return Splits({path: dim for path, dim in dims.items() if path not in fixed}, tuple(notes))


class _Choice:
    def __init__(
        self, shapes: Mapping[str, Shape], fixed: Mapping[str, int | None], degree: int, table: int
    ) -> None:
        self._shapes, self._fixed, self._degree, self._largest_table = shapes, fixed, degree, table
        self._taken: set[Op] = set()
        self.dims = dict(fixed)
        self.reasons: dict[str, str] = {}
        self.turned: dict[int, list[str]] = collections.defaultdict(list)

    def consider(self, feature: Feature) -> None:
        makers = [(path, dim) for path, dim in feature.makers if self.dims.get(path, dim) == dim]
        if feature.stream:
            # The stream itself stays whole: what is left of its makers is gathered at once.
            self.split(makers)
            self.reasons |= {m[0]: self._odd(m) for m in makers if not self._divides(m)}
            return
        members = [*feature.makers, *feature.consumers, *feature.followers]
        if not makers:
            if all(path in self._fixed for path, _ in feature.makers):
                self.reasons |= {p: _LAID_OUT for p, _ in members if p not in self.reasons}
            return
        if not self._taken.isdisjoint(feature.ops):
            self.reasons |= {path: _SHARED for path, _ in makers if path not in self.reasons}
            return
        self._taken.update(feature.ops)
        if feature.compared:
            self._keep(members, _COMPARED)
        elif feature.routes:
            self._keep(members, _ROUTER)
        elif feature.table and feature.width < min(self._largest_table, self._inputs(feature)):
            self._keep(members, _FEW)
        elif odd := sorted(self._odd_units(feature)):
            self._share_heads(feature, members, odd[0])
        elif all(map(self._divides, makers)):
            self.split(members)
        else:
            self._turn(feature, members, next(m for m in makers if not self._divides(m)))

    def is_split(self, member: ParameterDim) -> bool:
        return self.dims.get(member[0]) == member[1]

    def _odd_units(self, feature: Feature) -> set[int]:
        # Key heads that are cut from a fused projection are gathered, and hold nothing back.
        units = feature.units - feature.repeated if feature.consumers else feature.units
        return {count for count in units if count % self._degree}

    def _share_heads(self, feature: Feature, members: Sequence[ParameterDim], count: int) -> None:
        """Key heads that do not divide are replicated, and the query heads are still split."""
        shared = (
            f"it does not divide the {count} key heads, so each device computes all of them for "
            "its own query heads"
        )
        heads = feature.groups.get(count, count)
        if self._degree % count == 0 and heads % self._degree == 0:
            widest = max(map(self._size, members))
            self.split(member for member in members if self._size(member) == widest)
            self._keep(members, shared)
        elif count in feature.repeated:
            self._keep(members, shared)
        else:
            why = f"it does not divide the {count} heads or groups. Choose a tensor that does"
            self._keep(members, why)

    def _turn(self, feature: Feature, members: Sequence[ParameterDim], maker: ParameterDim) -> None:
        """An array cannot be stored in unequal parts, so a vocabulary is stored the other way."""
        (path, _), size = maker, self._size(maker)
        others = [other for other in feature.others if other[0] == path and self._divides(other)]
        if others and not feature.consumers and size >= self._inputs(feature):
            if path not in self.dims:
                self.turned[size].append(path)
            self.split(others[:1])
        if feature.consumers:
            self._keep(members, self._odd(maker))
        else:  # The layer before may still split it by rows.
            self.reasons |= {path: self._odd(maker) for path, _ in members}

    def _inputs(self, feature: Feature) -> int:
        path = feature.makers[0][0]
        return math.prod(self._size(other) for other in set(feature.others) if other[0] == path)

    def _odd(self, member: ParameterDim) -> str:
        size = self._size(member)
        return f"it does not divide the size {size}. Pad that to {size + -size % self._degree}"

    def _size(self, member: ParameterDim) -> int:
        return self._shapes[member[0]][member[1]]

    def _divides(self, member: ParameterDim) -> bool:
        return self._size(member) % self._degree == 0

    def split(self, members: Iterable[ParameterDim]) -> None:
        for member in members:
            if self._divides(member):
                self.dims.setdefault(*member)

    def _keep(self, members: Iterable[ParameterDim], why: str) -> None:
        for path, _ in members:
            if path not in self.dims:
                self.dims[path], self.reasons[path] = None, why


def _alike(paths: Sequence[str], every: Iterable[str]) -> str:
    """The paths. Of many, one that holds for every layer's number is written once, with `*`."""
    if len(paths) > _LISTED_SINGLY:
        exceptions = {_starred(path) for path in {*every} - {*paths}}
        names = (path if _starred(path) in exceptions else _starred(path) for path in paths)
        paths = list(dict.fromkeys(names))
    return listing(paths, 2 * _LISTED_SINGLY)


def _starred(path: str) -> str:
    return re.sub(r"\d+", "*", path)
