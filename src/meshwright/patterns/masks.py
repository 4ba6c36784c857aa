"""What attention's mask is known to hide, before any data is seen."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import numpy as np

from meshwright.patterns.factors import flat
from meshwright.patterns.formula import Formula, Node, ancestors
from meshwright.patterns.intervals import FLOOR, Array, bounds


@dataclasses.dataclass(frozen=True, eq=False)
class Sight:
    """Query `i` gives no weight to a key outside `first[i]:stop[i]`, if it sees any key."""

    first: Array
    stop: Array
    keys: int
    certain: bool
    """Whether every query is known to see one."""
    clear: bool
    """Whether nothing masks or biases the keys in that range."""

    @property
    def skips(self) -> bool:
        return bool((self.stop - self.first < self.keys).any())

    @functools.cached_property
    def band(self) -> tuple[int | None, int | None]:
        """How far before and after itself a query sees. `None` is to the end."""
        queries = np.arange(len(self.first))
        left = int((queries - self.first).max()) if self.first.any() else None
        right = int((self.stop - 1 - queries).max()) if (self.stop < self.keys).any() else None
        return left, right

    @property
    def is_band(self) -> bool:
        """Whether `band` is the whole mask."""
        (left, right), queries = self.band, np.arange(len(self.first))
        first = 0 if left is None else np.maximum(queries - left, 0)
        stop = self.keys if right is None else np.minimum(queries + right + 1, self.keys)
        return self.clear and bool(np.all((self.first == first) & (self.stop == stop)))


def maxima(formula: Formula) -> list[Node]:
    """The largest masked scores of each query, which say whether it sees a key."""
    return [node for node in formula.nodes if node.name == "reduce_max"]


@dataclasses.dataclass(frozen=True)
class _Alike:
    """Equal for the formulas of equal layers."""

    signature: Hashable
    formula: Formula = dataclasses.field(compare=False)


def sight_of(formula: Formula) -> Sight:
    number = {node: i for i, node in enumerate(formula.nodes)}

    def describe(node: Node) -> Hashable:
        dims = [(x.size, x.start, formula.factors.index(x.root)) for x in flat(node.layout)]
        data = id(node.value.data) if node.number is None else node.number
        return node.kind, node.name, node.value.dtype, data, *dims, *map(number.get, node.args)

    sizes = tuple(factor.size for factor in formula.factors)
    roles = tuple(x is formula.query for x in formula.factors)
    return _sight(_Alike((sizes, roles, *map(describe, formula.nodes)), formula))


@functools.lru_cache(maxsize=16)
def _sight(alike: _Alike) -> Sight:
    formula = alike.formula
    count, keys = formula.query.size if formula.query else 1, formula.inner.size
    start, end = np.zeros(count, int), np.full(count, keys - 1)
    reductions = [x for x in formula.nodes if x.kind != "map" and x in formula.from_scores][1:]

    def hidden(first: Array, last: Array) -> Array:
        """Whether leaving these keys out changes no reduction."""
        found, neutral = bounds(formula, first, last), np.ones(count, bool)
        for node in reductions:
            terms = found[node.args[0]]
            if node.name == "reduce_max":
                neutral &= terms.high <= FLOOR
            else:
                neutral &= terms.zero & (node.name in ("reduce_sum", "dot_general"))
        return neutral

    first = _longest(lambda n: hidden(start, n - 1), count, keys)
    stop = keys - _longest(lambda n: hidden(keys - n, end), count, keys)
    blind = first >= stop
    first, stop = np.where(blind, 0, first), np.where(blind, keys, stop)

    masked = [node.args[0] for node in maxima(formula)]
    tried = (first, stop - 1, np.clip(np.arange(count), first, stop - 1))
    sees = np.zeros(count, bool)
    for found in (bounds(formula, key, key) for key in tried):
        sees |= np.all([np.broadcast_to(found[x].low > FLOOR, count) for x in masked], 0)
    plain = bounds(formula, first, stop - 1, scores=0)
    steps = [node for node in formula.from_scores if not set(ancestors([node])) & {*reductions}]
    clear = all(plain[node].zero.all() for node in steps)
    return Sight(first, stop, keys, bool(sees.all()), clear)


def _longest(holds: Callable[[Array], Array], count: int, most: int) -> Array:
    """For each query, the largest length up to `most` that `holds`, or 0, by bisection."""
    low = holds(np.ones(count, int)).astype(int)
    high = low * most
    while (low < high).any():
        middle = (low + high + 1) // 2
        good = holds(np.maximum(middle, 1))
        low, high = np.where(good, middle, low), np.where(good, high, np.maximum(middle - 1, low))
    return low
