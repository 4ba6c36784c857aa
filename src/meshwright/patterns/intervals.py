"""Interval arithmetic on a formula: bounds on each node, for each query over a range of keys."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from meshwright.patterns.factors import flat
from meshwright.patterns.formula import Formula, Node, is_real

Array = np.ndarray[Any, Any]

SCORES = 2e3
"""Scores, and biases that are added to them, are taken to be smaller than this."""
FLOOR = -4e3
"""A query *sees* a key whose masked score is above this. The mildest mask in use adds -10,000."""
_UNDERFLOW, _LEAST_SUM = -200, 1e-37
_MOST_ELEMENTS = 2**26


class Bounds(NamedTuple):
    low: Any
    high: Any

    @property
    def zero(self) -> Array:
        return np.asarray((self.low == 0) & (self.high == 0))


def bounds(
    formula: Formula, first: Array, last: Array, scores: float = SCORES
) -> dict[Node, Bounds]:
    """For query `i`, over the keys from `first[i]` to `last[i]`. It is taken to see some key."""
    found: dict[Node, Bounds] = {}
    with np.errstate(all="ignore"):
        for node in formula.nodes:
            args = [found[arg] for arg in node.args]
            if node is formula.scores:
                own = Bounds(-scores, scores)
            elif node.number is not None:
                own = Bounds(node.number, node.number)
            elif node.kind == "iota":
                own = _positions(formula, node, first, last)
            elif node.kind == "operand" and node.value.constant and is_real(node.value.dtype):
                own = _constant(formula, node, first, last)
            elif node.name == "add" and node in formula.from_scores:
                pairs = zip(args, node.args, strict=True)
                own = _add(*(x if arg in formula.from_scores else _as_bias(x) for x, arg in pairs))
            elif node.name == "convert_element_type" and node.value.dtype == np.bool_:
                own = _not(_equal(args[0], Bounds(0, 0)))
            elif node.name == "reduce_sum" and node.args[0].name == "exp":
                own = Bounds(_LEAST_SUM, np.inf)
            elif node.name in _LOGIC and node.value.dtype != np.bool_:
                own = _ANY
            else:
                own = _RULES[node.name](*args) if node.name in _RULES else _ANY
            found[node] = _in_type(own, node.value.dtype)
    return found


_ANY = Bounds(-np.inf, np.inf)


def _in_type(x: Bounds, dtype: Any) -> Bounds:
    """Rounding keeps order. An integer that may wrap around may be anything."""
    low, high = (
        np.where(np.isnan(x.low), -np.inf, x.low),
        np.where(np.isnan(x.high), np.inf, x.high),
    )
    if dtype == np.bool_:
        return Bounds(np.maximum(low, 0.0), np.minimum(high, 1.0))
    if jnp.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        fits = (low >= float(limits.min)) & (high <= float(limits.max))
        return Bounds(
            np.where(fits, np.trunc(low), -np.inf), np.where(fits, np.trunc(high), np.inf)
        )
    if jnp.issubdtype(dtype, np.floating):
        return Bounds(low.astype(dtype).astype(float), high.astype(dtype).astype(float))
    return _ANY


def _as_bias(x: Bounds) -> Bounds:
    return Bounds(x.low, np.where(x.high == np.inf, SCORES, x.high))


def _positions(formula: Formula, node: Node, first: Array, last: Array) -> Bounds:
    total = Bounds(0.0, 0.0)
    for factor in flat(node.layout):
        own = Bounds(0, factor.root.size - 1)
        if factor.root is formula.query:
            own = Bounds(*(np.arange(len(first)),) * 2)
        elif factor.root is formula.inner:
            own = Bounds(first, last)
        total = Bounds(
            *(a * factor.size + b - factor.start for a, b in zip(total, own, strict=True))
        )
    return total


def _constant(formula: Formula, node: Node, first: Array, last: Array) -> Bounds:
    own = flat(node.layout)
    data = np.asarray(node.value.data).reshape([factor.size for factor in own])
    picks = [
        next((i for i, factor in enumerate(own) if factor.root is wanted), None)
        for wanted in (formula.query, formula.inner)
    ]
    present = [i for i in picks if i is not None]
    queries, keys = (1 if i is None else own[i].size for i in picks)
    table = np.moveaxis(data, present, range(len(present))).reshape(queries, keys, -1)
    row, column = (0 if i is None else own[i].start for i in picks)
    rows = np.clip(np.arange(len(first)) - row, 0, queries - 1)
    ends = [rows * keys + np.clip(x - column, 0, keys - 1) for x in (first, last)]

    def over_range(reduce: np.ufunc) -> Array:
        values = (reduce.reduce(table, -1) if table.shape[-1] > 1 else table).ravel()
        if queries == 1 and (values[1:] >= values[:-1]).all():
            return np.asarray(reduce(values[ends[0]], values[ends[1]]), float)
        if queries == 1 and len(first) * keys > _MOST_ELEMENTS:
            return np.asarray(reduce.reduce(values), float)
        before_last = reduce.reduceat(values, np.stack(ends, -1).ravel())[::2]
        return np.asarray(reduce(before_last, values[ends[1]]), float)

    return Bounds(over_range(np.minimum), over_range(np.maximum))


def _hull(values: Sequence[Any]) -> Bounds:
    return Bounds(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def _where(test: Any, x: Bounds, y: Bounds) -> Bounds:
    return Bounds(np.where(test, x.low, y.low), np.where(test, x.high, y.high))


def _rising(fn: Callable[..., Any]) -> Callable[..., Bounds]:
    return lambda *args: Bounds(fn(*(x.low for x in args)), fn(*(x.high for x in args)))


_add = _rising(np.add)


def _negative(x: Bounds) -> Bounds:
    return Bounds(-x.high, -x.low)


def _multiply(x: Bounds, y: Bounds) -> Bounds:
    return _hull([np.where((a == 0) | (b == 0), 0.0, a * b) for a, b in itertools.product(x, y)])


def _divide(x: Bounds, y: Bounds) -> Bounds:
    apart = _where((y.low > 0) | (y.high < 0), _hull([a / b for a in x for b in y]), _ANY)
    return _where(x.zero, x, apart)


def _remainder(x: Bounds, y: Bounds) -> Bounds:
    fixed = (y.low == y.high) & (y.low > 0) & (x.low >= 0)
    one_period = x.low // y.low == x.high // y.low
    within = _where(one_period, Bounds(x.low % y.low, x.high % y.low), Bounds(0, y.low))
    return _where(fixed, within, _ANY)


def _truth(always: Any, ever: Any) -> Bounds:
    return Bounds(np.asarray(always, float), np.asarray(ever, float))


def _less(x: Bounds, y: Bounds) -> Bounds:
    return _truth(x.high < y.low, x.low < y.high)


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return _truth((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def _not(x: Bounds) -> Bounds:
    return Bounds(1 - x.high, 1 - x.low)


def _select(which: Bounds, *cases: Bounds) -> Bounds:
    if len(cases) != 2:
        return _ANY
    either = _hull([*cases[0], *cases[1]])
    return _where(which.zero, cases[0], _where(which.low == 1, cases[1], either))


_LOGIC: dict[str, Callable[..., Bounds]] = {
    "and": _rising(np.minimum),
    "or": _rising(np.maximum),
    "not": _not,
}
_RULES: dict[str, Callable[..., Bounds]] = {
    **_LOGIC,
    **dict.fromkeys(("convert_element_type", "stop_gradient", "copy", "name"), lambda x: x),
    **{name: _rising(getattr(np, name)) for name in ("tanh", "log", "sign", "floor", "ceil")},
    "exp": _rising(lambda x: np.where(x < _UNDERFLOW, 0.0, np.exp(x))),
    "add": _add,
    "sub": lambda x, y: _add(x, _negative(y)),
    "neg": _negative,
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "abs": lambda x: Bounds(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(-x.low, x.high)),
    "max": _rising(np.maximum),
    "min": _rising(np.minimum),
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "ge": lambda x, y: _not(_less(x, y)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
    "select_n": _select,
    "reduce_max": lambda x: Bounds(FLOOR, np.inf),  # Over all the keys, whatever the range.
}
