"""Running a formula's nodes on one tile."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.frontends.base import wide
from meshwright.ir.draws import bits_at
from meshwright.ir.interpreter import apply
from meshwright.kernels.arrays import Named, Sizes
from meshwright.patterns.factors import Factor, Factors, flat, roots
from meshwright.patterns.formula import Formula, Node, ancestors


@dataclasses.dataclass(frozen=True)
class Stripes:
    """Queries dealt out in turn: device `r` has entries `r`, `r + devices`... of every block."""

    length: int
    block: int
    devices: int

    @property
    def count(self) -> int:
        """How many a device has, with padding."""
        return self.block + -self.block % self.devices

    def position(self, number: Any) -> Any:
        """That of a query, numbered device by device. Padding repeats the one before it."""
        device, own = divmod(number, self.count)
        block, turn = divmod(own, self.count // self.devices)
        entry = (turn * self.devices + device).clip(max=self.block - 1)
        return (block * self.block + entry).clip(max=self.length - 1)


@dataclasses.dataclass(frozen=True)
class Share:
    """What one device has of a formula."""

    formula: Formula
    sizes: Sizes
    axes: tuple[str, ...] = ()
    """The manual mesh axes that split the inner factor."""
    devices: int = 1
    """How many devices those have."""
    rows: tuple[int, int] = (1, 1)
    """The rows of a replica, and those of the micro-batch for which random numbers are drawn."""
    stripes: Stripes | None = None

    def ordered(self, dims: Sequence[Factor]) -> Factors:
        return tuple(factor for factor in self.formula.factors if factor in dims)


@dataclasses.dataclass(frozen=True)
class Tile:
    share: Share
    sizes: Sizes
    origin: jax.Array
    """Where it starts along each of the formula's factors, and then the number of its replica."""

    def evaluate(self, wanted: Sequence[Node], given: Mapping[Node, Named]) -> list[Named]:
        """`given` has the tile's part of each operand."""
        found = dict(given)
        for node in ancestors(wanted):
            if node not in found:
                found[node] = _RULES[node.kind](self, node, *(found[arg] for arg in node.args))
        return [found[node] for node in wanted]

    def positions(self, dim: Sequence[Factor]) -> Named:
        """The positions along a dim of the graph that is made of these factors."""
        own = flat((tuple(dim),))
        dims, total = tuple(factor.root for factor in own), jnp.int32(0)
        for index, factor in enumerate(own):
            start = self.origin[self.share.formula.factors.index(factor.root)] - factor.start
            counted = lax.broadcasted_iota(np.int32, [self.sizes[x] for x in dims], index)
            at = counted + start
            if self.share.stripes and factor.root is self.share.formula.query:
                at = self.share.stripes.position(at + factor.start) - factor.start
            total = total * factor.size + at
        return Named(total, dims)

    def elementwise(self, fn: Callable[..., Any], *args: Named) -> Named:
        dims = self.share.ordered([dim for arg in args for dim in arg.dims])
        return Named(fn(*(arg.spread(dims, self.sizes) for arg in args)), dims)

    def within(self, node: Node, terms: Named, neutral: Any) -> Named:
        """The terms of a reduction, with `neutral` for padding and for what a slice leaves out."""
        (inner,), share = flat(node.layout), self.share
        dims = share.ordered([*terms.dims, inner.root])
        terms = Named(terms.spread(dims, self.sizes), dims)
        if inner.within is None and share.sizes[inner] * share.devices == inner.size:
            return terms
        inside = self.positions([inner])
        inside = Named((inside.array >= 0) & (inside.array < inner.size), inside.dims)
        return self.elementwise(lambda test, x: jnp.where(test, x, neutral), inside, terms)

    def reduced(self, name: str, node: Node, terms: Named) -> Named:
        """A reduction over the inner factor, on all the devices that share it."""
        reduce, neutral = _REDUCTIONS[name]
        dtype, inner = terms.array.dtype, self.share.formula.inner
        terms = self.within(node, terms, np.asarray(neutral(dtype), dtype))
        array = self.combined(reduce, reduce(terms.array, (terms.dims.index(inner),)))
        return Named(array, tuple(dim for dim in terms.dims if dim is not inner))

    def combined(self, reduce: Callable[..., jax.Array], part: jax.Array) -> jax.Array:
        """By a gather, which has a derivative where `pmax` has none."""
        if not self.share.axes:
            return part
        wide = jnp.float32 if jnp.issubdtype(part.dtype, jnp.floating) else part.dtype
        parts = lax.all_gather(part.astype(jnp.promote_types(part.dtype, wide)), self.share.axes)
        return reduce(parts, (0,)).astype(part.dtype)


def _extreme(dtype: Any, sign: int) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return sign * np.inf
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


_REDUCTIONS: dict[str, tuple[Callable[..., jax.Array], Callable[[Any], Any]]] = {
    "reduce_sum": (lax.reduce_sum, lambda dtype: 0),
    "reduce_max": (lax.reduce_max, lambda dtype: _extreme(dtype, -1)),
    "reduce_min": (lax.reduce_min, lambda dtype: _extreme(dtype, 1)),
    "reduce_or": (lax.reduce_or, lambda dtype: 0),
    "reduce_and": (lax.reduce_and, lambda dtype: ~np.zeros((), dtype)),
}


def _number(tile: Tile, node: Node) -> Named:
    return Named(jnp.asarray(node.value.data, node.value.dtype).reshape(()), ())


def _iota(tile: Tile, node: Node) -> Named:
    array, dims = tile.positions(node.layout[0])
    return Named(array.astype(node.value.dtype), dims)


def _map(tile: Tile, node: Node, *args: Named) -> Named:
    op = node.op
    assert op is not None
    return tile.elementwise(lambda *arrays: apply(op, arrays)[0], *args)


def _draw(tile: Tile, node: Node, key: Named) -> Named:
    value, (own, whole) = node.value, tile.share.rows
    dims = tile.share.ordered([*key.dims, *roots(node.layout)])
    places, stride = [], 1
    for dim, factors in zip(reversed(range(value.ndim)), reversed(node.layout), strict=False):
        at, size = tile.positions(factors).aligned(dims), value.shape[dim]
        if dim == value.row_dim:
            at, size = at + tile.origin[-1] * size, size // own * whole
        places.append((at, stride))
        stride *= size
    bits = bits_at(key.aligned(dims), places, value.dtype)
    return Named(bits, dims)


def _reduce(tile: Tile, node: Node, terms: Named) -> Named:
    if node.name in _REDUCTIONS:
        return tile.reduced(node.name, node, terms)
    terms = Named(lax.stop_gradient(terms.array), terms.dims)
    best = tile.reduced(f"reduce_{node.name.removeprefix('arg')}", node, terms)

    def place(x: jax.Array, best: jax.Array, at: jax.Array) -> jax.Array:
        return jnp.where((x == best) | (x != x), at, np.iinfo(np.int32).max)

    places = tile.elementwise(place, terms, best, tile.positions(node.layout[0]))
    array, dims = tile.reduced("reduce_min", node, places)
    return Named(array.astype(node.value.dtype), dims)


def _pick(tile: Tile, node: Node, entries: Named, index: Named) -> Named:
    """As a masked sum, which fuses, splits over devices, and has no scatter for its gradient."""

    def term(x: jax.Array, index: jax.Array, at: jax.Array) -> jax.Array:
        return jnp.where(at == index, x, jnp.zeros_like(x))

    terms = tile.elementwise(term, entries, _clipped(node, index), tile.positions(node.layout[0]))
    total = "reduce_or" if node.value.dtype == np.bool_ else "reduce_sum"
    return _out_of_bounds(tile, node, index, tile.reduced(total, node, terms))


def _lookup(tile: Tile, node: Node, table: Named, index: Named) -> Named:
    at = table.dims.index(node.layout[0][0])
    # Its gradient is a scatter, which a GPU adds up in the table's type.
    entries = table.array.astype(wide(table.array.dtype))
    found = jnp.take(entries, _clipped(node, index).array, at, mode="clip")
    found = found.astype(table.array.dtype)
    dims = (*table.dims[:at], *index.dims, *table.dims[at + 1 :])
    return _out_of_bounds(tile, node, index, Named(found, dims))


def _clipped(node: Node, index: Named) -> Named:
    return Named(jnp.clip(index.array.astype(np.int32), 0, node.layout[0][0].size - 1), index.dims)


def _out_of_bounds(tile: Tile, node: Node, index: Named, found: Named) -> Named:
    """What the gather's mode makes of an index past the ends."""
    assert node.op is not None
    mode, fill = node.op.params["mode"], node.op.params["fill_value"]
    if mode == lax.GatherScatterMode.CLIP:
        return found

    def amended(x: jax.Array, index: jax.Array, clipped: jax.Array) -> jax.Array:
        fills = mode == lax.GatherScatterMode.FILL_OR_DROP
        other = jnp.full_like(x, fill) if fills else lax.stop_gradient(x)
        return jnp.where(index.astype(np.int32) == clipped, x, other)

    return tile.elementwise(amended, found, index, _clipped(node, index))


def _dot(tile: Tile, node: Node, left: Named, right: Named) -> Named:
    """As matrices, with one batch dim at most: XLA's CPU backend is slow at any other form."""
    assert node.op is not None
    summed, sizes = roots(node.layout), tile.sizes
    if over_inner := tile.share.formula.inner in summed:
        left = tile.within(node, left, np.zeros((), left.array.dtype))
    shared = tuple(dim for dim in left.dims if dim in right.dims and dim not in summed)
    batch = [shared] * (math.prod(sizes[dim] for dim in shared) > 1)
    arrays, sums, frees = [], [], []
    for side in (left, right):
        frees.append(tuple(dim for dim in side.dims if dim not in (*shared, *summed)))
        own = [dim for dim in side.dims if dim not in shared]
        leads = bool(own) and own[0] in summed
        groups = [shared, *((summed, frees[-1]) if leads else (frees[-1], summed))]
        array = side.grouped(groups, sizes)
        arrays.append(array if batch else array[0])
        sums.append((len(batch) + (not leads),))
    numbers = (tuple(sums), ((0,) * len(batch),) * 2)
    dot = node.op.replace(params={**node.op.params, "dimension_numbers": numbers})
    dims = (*shared, *frees[0], *frees[1])
    array = apply(dot, arrays)[0].reshape([sizes[dim] for dim in dims])
    return Named(tile.combined(lax.reduce_sum, array) if over_inner else array, dims)


_RULES: dict[str, Callable[..., Named]] = {
    "number": _number,
    "iota": _iota,
    "map": _map,
    "draw": _draw,
    "reduce": _reduce,
    "pick": _pick,
    "lookup": _lookup,
    "dot": _dot,
}
