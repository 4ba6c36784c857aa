"""Data-parallel collectives under `shard_map`: gradient all-reduce or reduce-scatter, once a step.

Weights that ZeRO shards are all-gathered here too, unless `gathers.py` does so layer by layer.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import wide
from meshwright.parallel.data import merging
from meshwright.parallel.tensor.collectives import TensorAxis
from meshwright.sharding.axes import POOL, STATE, TENSOR
from meshwright.sharding.layouts import axes_of, spec_of

_Sums = dict[merging.Names, dict[int, int | None]]
"""For some axes, the arrays to add up over them, each with the dim to scatter, if any."""


def manual_axes(mesh: Mesh) -> frozenset[str]:
    """The axes of a replica's `shard_map`. XLA keeps the tensor axis, if that splits anything."""
    return frozenset(POOL.on(mesh).names if TENSOR.size(mesh) > 1 else mesh.axis_names)


def shard_spec(spec: P) -> P:
    """How a replica's `shard_map` takes or returns its shard of an array in this layout."""
    return spec_of([() if TENSOR.names[0] in entry else entry for entry in axes_of(spec, 0)])


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The pool of one stage: its replicas, each perhaps of several devices along the sequence."""

    mesh: Mesh
    buckets: bool
    """Whether a collective takes all arrays as one message."""

    def manual(
        self, fn: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any
    ) -> Callable[..., Any]:
        """Run `fn(its number in the pool, *args)` on each device."""
        mapped: Callable[..., Any] = jax.shard_map(
            lambda numbers, *args: fn(numbers[0], *args),
            mesh=self.mesh,
            in_specs=(POOL.on(self.mesh).spec(), *in_specs),
            out_specs=out_specs,
            axis_names=manual_axes(self.mesh),
            check_vma=False,
        )
        return lambda *args: mapped(jnp.arange(POOL.size(self.mesh), dtype=jnp.int32), *args)

    def reduce(
        self, gradients: Sequence[jax.Array], taken: Sequence[P], specs: Sequence[P]
    ) -> list[jax.Array]:
        """Inside `manual`, the sums over the pool. Each device keeps only the part that it updates.

        A gradient is already summed over the axes along which its weight was `taken` in shards.
        What is scattered within a shard group is then added across groups, so only shards cross.
        """
        # XLA aborts on the all-reduce of a complex constant, such as an unused weight's gradient.
        terms = [lax.optimization_barrier(g) if jnp.iscomplexobj(g) else g for g in gradients]
        within: _Sums = collections.defaultdict(dict)
        across: _Sums = collections.defaultdict(dict)
        for i, pair in enumerate(zip(taken, specs, strict=True)):
            held, wanted = (axes_of(shard_spec(spec), terms[i].ndim) for spec in pair)
            new = {d: x[len(held[d]) :] for d, x in enumerate(wanted) if x[len(held[d]) :]}
            for dim, axes in new.items():
                within[axes][i] = dim
            if rest := tuple(x for x in POOL.on(self.mesh).names if x not in sum(wanted, ())):
                (across if new else within)[rest][i] = None
        for axes, dims in (*within.items(), *across.items()):
            own = [terms[i] for i in dims], [*dims.values()], axes
            sums = (
                merging.reduce(*own) if self.buckets else self._each(*own, [specs[i] for i in dims])
            )
            terms = _replaced(terms, dict(zip(dims, sums, strict=True)))
        return terms

    def _each(
        self, arrays: list[jax.Array], dims: list[int | None], axes: merging.Names, specs: list[P]
    ) -> list[jax.Array]:
        """The sums of arrays that each travel by themselves."""

        def scattered(array: jax.Array, dim: int, spec: P) -> Any:
            move: Callable[..., Any] = functools.partial(
                lax.psum_scatter, axis_name=axes, scatter_dimension=dim, tiled=True
            )
            if (split := TENSOR.dim(spec)) is not None and TENSOR.size(self.mesh) > 1:
                # Left to itself, XLA first gathers the array along the tensor axis.
                move = TensorAxis(self.mesh, manual=True).each(move, [split], split)
            return move(array)

        found = list(zip(arrays, dims, specs, strict=True))
        whole = iter(lax.psum([array for array, dim, _ in found if dim is None], axes))
        return [next(whole) if dim is None else scattered(x, dim, spec) for x, dim, spec in found]

    def gather(self, weights: Sequence[jax.Array], specs: Sequence[P]) -> list[jax.Array]:
        """The weights, gathered here wherever XLA would be slow at it."""
        if not (dims := self._bucket(specs)):
            return list(weights)
        state = STATE.on(self.mesh)
        in_specs = [[state.spec(dim) for dim in dims.values()]]
        gather = self.manual(
            lambda _, x: merging.gather(x, list(dims.values()), state.names), in_specs, P()
        )
        return _replaced(weights, dict(zip(dims, gather([weights[i] for i in dims]), strict=True)))

    def squares(self, arrays: Sequence[jax.Array], specs: Sequence[P]) -> jax.Array:
        """`squares` of arrays in these layouts, with one collective for all that are sharded."""
        if not (dims := self._bucket(specs)):
            return squares(arrays)
        state = STATE.on(self.mesh)
        in_specs = [[state.spec(dim) for dim in dims.values()]]
        split = self.manual(lambda _, x: lax.psum(squares(x), state.names), in_specs, P())
        rest = squares([array for i, array in enumerate(arrays) if i not in dims])
        return jnp.add(split([arrays[i] for i in dims]), rest)

    def _bucket(self, specs: Sequence[P]) -> dict[int, int]:
        dims = enumerate(map(STATE.on(self.mesh).own_dim, specs if self.buckets else ()))
        return {i: dim for i, dim in dims if dim is not None}


def squares(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of the squares of all the elements."""
    return jnp.asarray(sum(jnp.square(jnp.abs(x.astype(wide(x.dtype)))).sum() for x in arrays))


def _replaced(arrays: Sequence[jax.Array], new: dict[int, jax.Array]) -> list[jax.Array]:
    return [new.get(i, array) for i, array in enumerate(arrays)]
