"""Handing standard attention to a library, whatever the order of its dims and its kind of mask."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.ir.graph import Value
from meshwright.ir.remat import is_attended
from meshwright.kernels.arrays import Named
from meshwright.kernels.evaluate import Share, Tile
from meshwright.kernels.library import Call, Library
from meshwright.kernels.tiles import Given
from meshwright.patterns.factors import Factor, Factors, roots
from meshwright.patterns.formula import Formula, ancestors
from meshwright.patterns.intervals import FLOOR
from meshwright.patterns.masks import sight_of
from meshwright.patterns.standard import Standard, Unusual, read_standard


@dataclasses.dataclass(frozen=True)
class LibraryCall:
    formula: Formula
    standard: Standard
    library: Library
    call: Call

    @classmethod
    def of(cls, formula: Formula, library: Library, wrt: Sequence[int]) -> "LibraryCall":
        """Raises `Unusual` if the library does not take the attention."""
        standard, sight = read_standard(formula), sight_of(formula)
        query, key, value = arrays = (*formula.scores.args, standard.value)
        if not set(arrays).issuperset(formula.operands[i] for i in wrt):
            raise Unusual("its mask or its scale is learned")
        if len({node.value.dtype for node in arrays}) > 1:
            raise Unusual("its queries, keys and values differ in type")
        if formula.query in value.varies or formula.query not in query.varies:
            raise Unusual("its values differ from query to query")
        call = Call(
            queries=len(sight.first),
            keys=sight.keys,
            size=_size(roots(formula.scores.layout)),
            value_size=_size(_value_dims(formula)),
            dtype=key.value.dtype,
            scale=standard.scale,
            band=sight.band,
            masked=not sight.is_band,
            cap=standard.cap,
        )
        if reason := library.refusal(call):
            raise Unusual(reason)
        return cls(formula, standard, library, call)

    def with_queries(self, count: int) -> "LibraryCall | None":
        """For some of the queries, if the library takes that. Their band becomes a mask."""
        masked = self.call.masked or self.call.limits != (None, None)
        call = dataclasses.replace(self.call, queries=count, band=(None, None), masked=masked)
        return None if self.library.refusal(call) else dataclasses.replace(self, call=call)

    @property
    def computed(self) -> float:
        """The part of the scores that is not skipped."""
        sight = sight_of(self.formula)
        return float((sight.stop - sight.first).mean() / sight.keys)

    @property
    def mask(self) -> Value | None:
        """The mask that the library holds, if any. It has rows if it differs from row to row."""
        if not self.library.holds_mask(self.call):
            return None
        formula = self.formula
        steps = formula.from_scores.intersection(ancestors([self.standard.masked]))
        terms = {x for node in steps - {formula.scores} for x in node.args} - formula.from_scores
        dims = [x for x in formula.outer if any(x in node.varies for node in terms)]
        others = [x.size for x in dims if x is not formula.query]
        shape = (*others, self.call.queries, self.call.keys)
        return Value(shape, self.call.dtype, row_dim=0 if others else None)

    def __call__(self, share: Share, given: Given) -> tuple[list[jax.Array], jax.Array | None]:
        """The results, and over the outer factors the queries for which they are wrong, if any."""
        if not self.call.masked:
            return self._attend(share, given)
        # The mask is made again for the backward pass.
        found, blind = jax.checkpoint(lambda x: self._attend(share, x), policy=is_attended)(given)
        return found, blind

    def _attend(self, share: Share, given: Given) -> tuple[list[jax.Array], jax.Array | None]:
        formula, sizes, tile = self.formula, share.sizes, Tile(share, share.sizes, given.origin)
        pairs = zip(formula.operands, given.operands, strict=True)
        operands = {node: Named(x, roots(node.layout)) for node, x in pairs}
        query, key, value = tile.evaluate([*formula.scores.args, self.standard.value], operands)
        queries, keys = tuple(filter(None, [formula.query])), (formula.inner,)
        mask, blind = None, None
        masked: Factors = ()
        if self.call.masked:
            zero = {formula.scores: Named(jnp.zeros((), formula.scores.value.dtype), ())}
            (bias,) = tile.evaluate([self.standard.masked], operands | zero)
            masked = tuple(dim for dim in formula.outer if dim in bias.dims and dim not in queries)
            terms = lax.stop_gradient(bias.grouped([masked, (), queries, keys], sizes))
            wrong = ~(terms == 0).any(-1) | ~((terms == 0) | (terms <= 2 * FLOOR)).all(-1)
            mask = (terms == 0) | wrong[..., None]
            dims = (*masked, *queries)
            blind = Named(wrong.reshape([sizes[x] for x in dims]), dims).spread(
                formula.outer, sizes
            )

        # Rows are what precedes the queries, so that the usual order needs no transpose.
        shared = [x for x in formula.outer if x in (*key.dims, *value.dims) and x not in masked]
        leading = query.dims[: query.dims.index(queries[0])]
        rows = (*masked, *(dim for dim in shared if dim in leading))
        key_heads = tuple(dim for dim in shared if dim not in rows)
        groups = (x for x in formula.outer if x not in (*rows, *key_heads, *queries))
        heads, summed, mixed = (
            (*key_heads, *groups),
            roots(formula.scores.layout),
            _value_dims(formula),
        )
        if mask is not None and masked:
            mask = jnp.repeat(mask, _size(rows[len(masked) :], share), axis=0)
        output = self.library.attend(
            self.call,
            query.grouped([rows, queries, heads, summed], sizes),
            key.grouped([rows, keys, key_heads, summed], sizes),
            value.grouped([rows, keys, key_heads, mixed], sizes),
            mask,
        )
        dims = (*rows, *queries, *heads, *mixed)
        found = Named(output.reshape([sizes[dim] for dim in dims]), dims)
        results = zip(formula.results, formula.layouts, strict=True)
        return [found.aligned(roots(x)).astype(node.value.dtype) for node, x in results], blind


def _value_dims(formula: Formula) -> Factors:
    return tuple(dim for dim in roots(formula.layouts[0]) if dim not in formula.outer)


def _size(factors: Sequence[Factor], share: Share | None = None) -> int:
    return math.prod(share.sizes[x] if share else x.size for x in factors)
