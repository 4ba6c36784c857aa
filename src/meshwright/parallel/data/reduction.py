"""Data-parallel collectives under `shard_map`: gradient all-reduce or reduce-scatter, once a step.

Sharded weights are all-gathered here too, as in ZeRO.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from meshwright.parallel.data import merging
from meshwright.parallel.data.partial_sums import wide
from meshwright.parallel.state import DATA, TENSOR
from meshwright.sharding.layouts import axes_of


def manual(
    fn: Callable[..., Any], mesh: Mesh, in_specs: Sequence[Any], out_specs: Any
) -> Callable[..., Any]:
    """Run `fn(replica's number, *args)` on each replica. XLA keeps the tensor axis."""
    mapped: Callable[..., Any] = jax.shard_map(
        lambda numbers, *args: fn(numbers[0], *args),
        mesh=mesh,
        in_specs=(P(DATA), *in_specs),
        out_specs=out_specs,
        axis_names=frozenset([DATA] if mesh.shape[TENSOR] > 1 else mesh.axis_names),
        check_vma=False,
    )
    return lambda *args: mapped(jnp.arange(mesh.shape[DATA], dtype=jnp.int32), *args)


def rows_spec(dim: int | None) -> P:
    """The layout that splits one dim, if any, among the replicas."""
    return P() if dim is None else P(*[None] * dim, DATA)


def reduced_spec(spec: P) -> P:
    """How `reduce_gradients` leaves a gradient split over the data axis."""
    return rows_spec(_scattered_dim(spec))


def reduce_gradients(gradients: Sequence[Any], specs: Sequence[P], mesh: Mesh) -> list[Any]:
    """Sum over the data axis under `shard_map`. A replica keeps only the part that it updates."""
    dims = [_scattered_dim(spec) for spec in specs]
    # XLA aborts on the all-reduce of a complex constant, such as an unused weight's gradient.
    gradients = [lax.optimization_barrier(g) if jnp.iscomplexobj(g) else g for g in gradients]
    if merging.pays(mesh):
        return merging.reduce(gradients, dims)
    pairs = list(zip(gradients, dims, strict=True))
    whole = iter(lax.psum([gradient for gradient, dim in pairs if dim is None], DATA))
    return [
        next(whole)
        if dim is None
        else lax.psum_scatter(gradient, DATA, scatter_dimension=dim, tiled=True)
        for gradient, dim in pairs
    ]


def gather_weights(weights: Sequence[Any], specs: Sequence[P], mesh: Mesh) -> list[Any]:
    """The weights, gathered over the data axis here wherever XLA would be slow at it."""
    dims = {i: dim for i, spec in enumerate(specs) if (dim := _scattered_dim(spec)) is not None}
    if not dims or not merging.pays(mesh):
        return list(weights)
    in_specs = [[rows_spec(dim) for dim in dims.values()]]
    gather = manual(lambda _, x: merging.gather(x, list(dims.values())), mesh, in_specs, P())
    whole = dict(zip(dims, gather([weights[i] for i in dims]), strict=True))
    return [whole.get(i, weight) for i, weight in enumerate(weights)]


def squared_norm(arrays: Sequence[Any], specs: Sequence[P], mesh: Mesh) -> Any:
    """`squares` of arrays in these layouts, with one collective for all that replicas share out."""
    dims = {i: dim for i, spec in enumerate(specs) if (dim := _scattered_dim(spec)) is not None}
    if not dims or not merging.pays(mesh):
        return squares(arrays)
    in_specs = [[rows_spec(dim) for dim in dims.values()]]
    split = manual(lambda _, x: lax.psum(squares(x), DATA), mesh, in_specs, P())
    rest = squares([array for i, array in enumerate(arrays) if i not in dims])
    return split([arrays[i] for i in dims]) + rest


def squares(arrays: Sequence[Any]) -> Any:
    """The sum of the squares of all the elements."""
    return sum(jnp.square(jnp.abs(array.astype(wide(array.dtype)))).sum() for array in arrays)


def _scattered_dim(spec: P) -> int | None:
    return next((i for i, entry in enumerate(axes_of(spec, 0)) if entry == (DATA,)), None)
