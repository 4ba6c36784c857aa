"""`Kernel`: how a recognised operation runs on a target, and running it on one device's share."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from meshwright.hardware.targets import Target
from meshwright.ir.graph import Value
from meshwright.ir.remat import ATTENDED
from meshwright.ir.trace import splice
from meshwright.kernels import sizes
from meshwright.kernels.arrays import Named, Sizes
from meshwright.kernels.evaluate import Share, Stripes
from meshwright.kernels.library import library_for
from meshwright.kernels.standard import LibraryCall
from meshwright.kernels.tiles import Arrays, ByIndex, Given, Sweep
from meshwright.patterns.factors import roots
from meshwright.patterns.formula import ATTENTION, Formula, Node
from meshwright.patterns.intervals import FLOOR
from meshwright.patterns.masks import Sight, maxima, sight_of
from meshwright.patterns.standard import Unusual


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    formula: Formula
    platform: str
    wrt: tuple[int, ...]
    """The operands that get a gradient."""
    library: LibraryCall | None = None
    """Without one, it runs in tiles."""
    refusal: str | None = None
    """Why the target's library does not take it."""
    stripes: Stripes | None = None

    @functools.cached_property
    def sight(self) -> Sight | None:
        """With stripes, all devices run one program, so each looks as far as any of them must."""
        sight = sight_of(self.formula) if self.formula.kind == ATTENTION else None
        if sight is None or (stripes := self.stripes) is None:
            return sight
        at = stripes.position(np.arange(stripes.devices * stripes.count)).reshape(-1, stripes.count)
        return dataclasses.replace(sight, first=sight.first[at].min(0), stop=sight.stop[at].max(0))

    def striped(self, stripes: Stripes) -> "Kernel":
        """For a device's stripe of the queries."""
        return dataclasses.replace(
            self, library=self.library and self.library.with_queries(stripes.count), stripes=stripes
        )

    def tiling(self, own: Sizes | None = None) -> sizes.Tiling:
        """For a device that has these sizes, and by default all."""
        own = own or {factor: factor.size for factor in self.formula.factors}
        return sizes.tiling(self.formula, own, self.platform, self.sight)

    @property
    def computed(self) -> float:
        """The part of the scores that is not skipped."""
        return self.library.computed if self.library else self.tiling().share(self.formula.inner)

    @property
    def tile_bytes(self) -> int:
        tile, formula = self.tiling().sizes, self.formula
        return 4 * math.prod(tile[factor] for factor in (*formula.outer, formula.inner))

    def __call__(
        self, share: Share, operands: Arrays, origin: jax.Array, expected: ByIndex
    ) -> Sequence[jax.Array]:
        """The formula's results. All arrays have the factors of their layouts as dims."""
        formula, given = self.formula, Given(list(operands), origin)
        results = list(zip(formula.results, map(roots, formula.layouts), strict=True))
        sweep = Sweep(share, self.tiling(share.sizes), results, self.wrt, self.platform == "cpu")
        if self.sight is None:
            return sweep(given, expected)
        if self.library is not None:
            found, blind = self.library(share, given)
        elif self.sight.certain or sweep.tiling.share(formula.inner) == 1:
            found, blind = sweep(given), None
        else:
            flags = [(_is_low(node), formula.outer) for node in maxima(formula)]
            both = dataclasses.replace(sweep, results=[*results, *flags])(given)
            found, blind = both[: len(results)], jnp.stack(both[len(results) :]).any(0)
        if blind is not None:
            # A query that sees no key averages over all of them, the skipped ones too.
            blind = checkpoint_name(blind, ATTENDED)
            every_key = sizes.tiling(formula, share.sizes, self.platform, None)
            exact = dataclasses.replace(sweep, tiling=every_key)(given._replace(only=blind))
            found = [
                jnp.where(Named(blind, formula.outer).aligned(dims), patch, x)
                for patch, x, (_, dims) in zip(exact, found, results, strict=True)
            ]
        return found if self.library and blind is None else checkpoint_name(found, ATTENDED)


def choose_kernel(formula: Formula, target: Target, wrt: tuple[int, ...]) -> Kernel:
    tiles = Kernel(formula, target.platform, wrt)
    if formula.kind != ATTENTION or (library := library_for(target)) is None:
        return tiles
    try:
        return dataclasses.replace(tiles, library=LibraryCall.of(formula, library, wrt))
    except Unusual as reason:
        return dataclasses.replace(tiles, refusal=f"{library.name} does not take it: {reason}")


def _is_low(largest: Node) -> Node:
    floor = Value((), largest.value.dtype, np.asarray(FLOOR, largest.value.dtype))
    (test,) = splice(lambda x, y: [lax.le(x, y)], [Value((), floor.dtype)] * 2).ops
    return Node("map", test.outputs[0], (largest, Node("number", floor)), op=test)
