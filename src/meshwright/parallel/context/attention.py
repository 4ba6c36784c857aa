"""Attention over a split sequence, as one device runs it with every axis manual.

Where the devices divide the heads, an all-to-all gives each the whole sequence of some heads, as in
DeepSpeed-Ulysses. Otherwise keys and values are gathered, and the queries are dealt out in stripes,
as in Striped Attention, so that each device has an equal share of a causal mask's work.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.kernels.arrays import Named, Sizes, Split, dealt, joined, window
from meshwright.kernels.evaluate import Share, Stripes
from meshwright.kernels.kernel import Kernel
from meshwright.parallel.spmd.blocks import Blocks
from meshwright.patterns.factors import Factor, Factors, roots
from meshwright.patterns.formula import Formula


def head_parts(
    formula: Formula, sizes: Sizes, rows: Factors, devices: int
) -> dict[Factor, int] | None:
    """In how many parts to split each factor of the heads, or `None` if they do not divide.

    The keys' own heads go first. Past those, several devices get the same keys.
    """
    heads = [x for x in formula.outer if x is not formula.query and x not in rows]
    parts = {}
    for factor in sorted(heads, key=lambda x: x not in formula.scores.args[1].varies):
        if (count := math.gcd(sizes[factor], devices)) > 1:
            parts[factor], devices = count, devices // count
    return parts if devices == 1 else None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """One call of attention. `index` is the device's place among the context axes."""

    kernel: Kernel
    axes: tuple[str, ...]
    blocks: Mapping[Factor, Blocks]
    """Those of the queries and of the keys."""
    held: Sequence[Factor | None]
    """The factor along which each operand is split."""
    rows: Factors

    def __call__(
        self, share: Share, operands: Sequence[jax.Array], origin: jax.Array, index: jax.Array
    ) -> list[jax.Array]:
        formula = share.formula
        pairs = zip(operands, formula.operands, strict=True)
        named = [Named(array, roots(node.layout)) for array, node in pairs]
        devices = self.blocks[formula.inner].devices
        if (parts := head_parts(formula, share.sizes, self.rows, devices)) is None:
            return self._by_stripes(share, named, origin, index)
        return self._by_heads(share, named, origin, index, Split(devices, parts))

    def _by_heads(
        self, share: Share, operands: list[Named], origin: jax.Array, index: jax.Array, split: Split
    ) -> list[jax.Array]:
        formula, query = share.formula, share.formula.query
        assert query is not None

        def own(operand: Named, held: Factor | None) -> jax.Array:
            if not split.reaches(operand.dims):
                return self._gathered(operand, held)
            parts = dealt(operand, [split], "edge")
            if held is None:
                return jnp.asarray(parts[index])
            at = operand.dims.index(held)
            return self._real(lax.all_to_all(parts, self.axes, 0, at + 1, tiled=True)[0], at, held)

        def back(result: jax.Array, dims: Factors) -> jax.Array:
            at, blocks = dims.index(query), self.blocks[query]
            padded = window(result, at, 0, blocks.size * blocks.devices)
            parts = lax.all_to_all(padded[None], self.axes, at + 1, 0, tiled=True)
            return joined(parts, dims, [split], share.sizes)

        sizes = {x: n // split.parts.get(x, 1) for x, n in share.sizes.items()}
        origin += jnp.asarray(split.origins(formula.factors, sizes))[index]
        given = list(map(own, operands, self.held))
        results = self.kernel(dataclasses.replace(share, sizes=sizes), given, origin, {})
        return [back(x, roots(layout)) for x, layout in zip(results, formula.layouts, strict=True)]

    def _by_stripes(
        self, share: Share, operands: list[Named], origin: jax.Array, index: jax.Array
    ) -> list[jax.Array]:
        formula, query = share.formula, share.formula.query
        assert query is not None
        blocks = self.blocks[query]
        stripes = Stripes(query.size, blocks.size, blocks.devices)

        def own(operand: Named, held: Factor | None) -> jax.Array:
            if query not in operand.dims:
                return self._gathered(operand, held)
            at = operand.dims.index(query)
            if held is None:
                places = stripes.position(jnp.arange(stripes.count) + index * stripes.count)
                return jnp.take(operand.array, places, at, mode="clip")
            padded = window(operand.array, at, 0, stripes.count)
            return self._turned(_transposed(padded, at, blocks.devices), at)

        def back(result: jax.Array, dims: Factors) -> jax.Array:
            at = dims.index(query)
            ordered = _transposed(self._turned(result, at), at, stripes.count // blocks.devices)
            return window(ordered, at, 0, blocks.size)

        share = dataclasses.replace(
            share, sizes={**share.sizes, query: stripes.count}, stripes=stripes
        )
        origin = origin.at[formula.factors.index(query)].add(index * stripes.count)
        results = self.kernel.striped(stripes)(share, [*map(own, operands, self.held)], origin, {})
        return [back(x, roots(layout)) for x, layout in zip(results, formula.layouts, strict=True)]

    def _gathered(self, operand: Named, held: Factor | None) -> jax.Array:
        if held is None:
            return operand.array
        at = operand.dims.index(held)
        return self._real(lax.all_gather(operand.array, self.axes, axis=at, tiled=True), at, held)

    def _real(self, array: jax.Array, dim: int, factor: Factor) -> jax.Array:
        return window(array, dim, 0, factor.size)

    def _turned(self, array: jax.Array, dim: int) -> jax.Array:
        return jnp.asarray(lax.all_to_all(array, self.axes, dim, dim, tiled=True))


def _transposed(array: jax.Array, dim: int, columns: int) -> jax.Array:
    """A dim, read as a matrix with so many columns, in the order of its transpose."""
    matrix = array.reshape(*array.shape[:dim], -1, columns, *array.shape[dim + 1 :])
    return matrix.swapaxes(dim, dim + 1).reshape(array.shape)
