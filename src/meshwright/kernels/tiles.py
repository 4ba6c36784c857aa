"""A formula in plain JAX, tile by tile. Only its operands are residuals, as in FlashAttention.

The backward pass computes each tile again. Where the cotangents are known beforehand, as in Liger's
fused linear cross-entropy (Hsu et al. 2024), the forward pass takes the gradients as it goes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.kernels.arrays import Named, zeros_after
from meshwright.kernels.evaluate import Share, Tile
from meshwright.kernels.sizes import Band, Tiling
from meshwright.patterns.factors import Factor, Factors, roots
from meshwright.patterns.formula import Node

Arrays = Sequence[jax.Array]
ByIndex = dict[int, jax.Array]


class Given(NamedTuple):
    operands: Arrays
    origin: jax.Array
    """Where the device's share starts. See `Tile.origin`."""
    only: jax.Array | None = None
    """Over the outer factors: the tiles that hold none of these are left as zeros."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """A loop over the tiles of one device's share."""

    share: Share
    tiling: Tiling
    results: Sequence[tuple[Node, Factors]]
    wrt: Sequence[int]
    """The operands that get a gradient."""
    inner_last: bool
    """Whether the operands are first transposed to that order. On a CPU, the matmuls for their
    gradients otherwise read the scores by columns, which can take 25 times as long."""

    def __call__(self, given: Given, expected: ByIndex | None = None) -> list[jax.Array]:
        """The results. `expected` has their cotangents, up to one factor for them all."""
        pairs = enumerate(zip(given.operands, self.share.formula.operands, strict=True))
        operands = [Named(x, roots(node.layout)).aligned(self._dims(i)) for i, (x, node) in pairs]
        given = given._replace(operands=operands)
        if not self.wrt:
            return self.run(lax.stop_gradient(given), {})[0]
        return list(_differentiable(self, given, expected or {}))

    def run(
        self, given: Given, cotangents: ByIndex, results: bool = True
    ) -> tuple[list[jax.Array], ByIndex]:
        """The results if they are wanted, and the gradients if there are cotangents."""
        sizes = self.share.sizes
        like = (
            [
                jax.ShapeDtypeStruct([sizes[dim] for dim in dims], node.value.dtype)
                for node, dims in (self.results if results else ())
            ],
            {i: self._sum(i, given.operands[i]) for i in (self.wrt if cotangents else ())},
        )
        carry = zeros_after(given.operands[0], like)
        for band in self.tiling.bands:
            step = functools.partial(self._step, band, given, cotangents)
            carry = _repeat(len(band.queries) * math.prod(self._counts.values()), step, carry)
        return carry[0], {i: x.astype(given.operands[i].dtype) for i, x in carry[1].items()}

    @functools.cached_property
    def _counts(self) -> dict[Factor, int]:
        formula = self.share.formula
        others = (factor for factor in formula.outer if factor is not formula.query)
        return {x: math.ceil(self.share.sizes[x] / self.tiling.sizes[x]) for x in others}

    def _dims(self, operand: int) -> Factors:
        formula = self.share.formula
        dims = roots(formula.operands[operand].layout)
        if not self.inner_last or formula.inner not in dims:
            return dims
        return (*(x for x in self.share.ordered(dims) if x is not formula.inner), formula.inner)

    def _sum(self, operand: int, like: jax.Array) -> jax.ShapeDtypeStruct:
        wide = self.tiling.adds_often(self.share.formula, self.share.sizes, self._dims(operand))
        dtype = jnp.promote_types(like.dtype, np.float32) if wide else like.dtype
        return jax.ShapeDtypeStruct(like.shape, dtype)

    def _place(self, band: Band, number: jax.Array) -> "_Place":
        formula, sizes = self.share.formula, {**self.tiling.sizes}
        sizes[formula.inner] = band.keys
        number, block = jnp.divmod(number, len(band.queries))
        starts = {formula.inner: jnp.asarray(band.firsts)[block]} if any(band.firsts) else {}
        if formula.query is not None:
            starts[formula.query] = jnp.asarray(band.queries)[block]
        for factor, count in reversed(self._counts.items()):
            number, index = jnp.divmod(number, count)
            starts[factor] = index * sizes[factor]
        starts = {x: at for x, at in starts.items() if sizes[x] < self.share.sizes[x]}
        uneven = [x for x in starts if x is not formula.inner and self.share.sizes[x] % sizes[x]]
        overlaps = {x: jnp.maximum(starts[x] + sizes[x] - self.share.sizes[x], 0) for x in uneven}
        return _Place({x: at - overlaps.get(x, 0) for x, at in starts.items()}, sizes, overlaps)

    def _step(self, band: Band, given: Given, cotangents: ByIndex, number: Any, carry: Any) -> Any:
        place = self._place(band, number)
        work = functools.partial(self._work, place, given, cotangents)
        if given.only is None:
            return work(carry)
        needed = place.cut(given.only, self.share.formula.outer).any()
        return lax.cond(needed, work, lambda carry: carry, carry)

    def _work(self, place: "_Place", given: Given, cotangents: ByIndex, carry: Any) -> Any:
        (outputs, sums), formula = carry, self.share.formula
        shift = [place.starts.get(factor, 0) for factor in formula.factors]
        tile = Tile(self.share, place.sizes, given.origin + jnp.array([*shift, 0], np.int32))
        parts = [place.cut(x, self._dims(i)) for i, x in enumerate(given.operands)]

        def compute(varied: ByIndex) -> tuple[ByIndex, Arrays]:
            operands = {
                node: Named(varied.get(i, parts[i]), self._dims(i))
                for i, node in enumerate(formula.operands)
            }
            found = tile.evaluate([node for node, _ in self.results], operands)
            pairs = zip(found, self.results, strict=True)
            results = [each.spread(dims, place.sizes) for each, (_, dims) in pairs]
            return {i: results[i] for i in cotangents}, results

        if cotangents:
            _, pull, results = jax.vjp(compute, {i: parts[i] for i in sums}, has_aux=True)
            (new,) = pull({i: place.own(x, self.results[i][1]) for i, x in cotangents.items()})
            sums = {i: place.added(total, new[i], self._dims(i)) for i, total in sums.items()}
        else:
            _, results = compute({})
        written = zip(outputs, results, self.results, strict=False)
        return [place.put(whole, part, dims) for whole, part, (_, dims) in written], sums


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a tile lies in a device's share."""

    starts: Mapping[Factor, jax.Array]
    sizes: Mapping[Factor, int]
    overlaps: Mapping[Factor, jax.Array]
    """How many of its first positions the tile before has too."""

    def _at(self, dims: Factors) -> list[Any]:
        return [self.starts.get(dim, np.int32(0)) for dim in dims]

    def cut(self, array: jax.Array, dims: Factors) -> jax.Array:
        sizes = [self.sizes[dim] for dim in dims]
        return lax.dynamic_slice(array, self._at(dims), sizes, allow_negative_indices=False)

    def put(self, array: jax.Array, part: jax.Array, dims: Factors) -> jax.Array:
        return lax.dynamic_update_slice(array, part, self._at(dims), allow_negative_indices=False)

    def added(self, array: jax.Array, part: jax.Array, dims: Factors) -> jax.Array:
        return self.put(array, self.cut(array, dims) + part.astype(array.dtype), dims)

    def own(self, cotangent: jax.Array, dims: Factors) -> jax.Array:
        """Its part of a cotangent, with zeros where the tile before has taken it."""
        part = self.cut(cotangent, dims)
        for factor, overlap in self.overlaps.items():
            positions = lax.broadcasted_iota(np.int32, part.shape, dims.index(factor))
            part = jnp.where(positions >= overlap, part, 0)
        return part


def _repeat(count: int, step: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """A `while`, since a checkpoint's policy would stack what the steps of a `scan` compute."""
    return lax.while_loop(
        lambda state: state[0] < count,
        lambda state: (state[0] + 1, step(*state)),
        (jnp.int32(0), carry),
    )[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(sweep: Sweep, given: Given, expected: ByIndex) -> Arrays:
    return sweep.run(given, {})[0]


def _forward(sweep: Sweep, given: Given, expected: ByIndex) -> tuple[Arrays, Any]:
    results, gradients = sweep.run(given, expected)
    return results, (None if expected else given, expected, gradients)


def _backward(sweep: Sweep, residuals: Any, cotangents: Arrays) -> tuple[Given, None]:
    given, expected, gradients = residuals
    if expected:
        actual = sum((cotangents[i] * jnp.sign(x)).sum(dtype="f4") for i, x in expected.items())
        assumed = sum(jnp.abs(x).sum(dtype="f4") for x in expected.values())
        factor = actual / jnp.where(assumed == 0, 1, assumed)
        gradients = {i: (x * factor).astype(x.dtype) for i, x in gradients.items()}
    else:
        floats = {i: x for i, x in enumerate(cotangents) if jnp.issubdtype(x.dtype, jnp.inexact)}
        # Otherwise XLA would keep a lone tile from the forward pass.
        given, floats = lax.optimization_barrier((given, floats))
        _, gradients = sweep.run(given, floats, results=False)
    operands = [gradients.get(i) for i in range(len(sweep.share.formula.operands))]
    return Given._make([operands, None, None]), None


_differentiable.defvjp(_forward, _backward)
