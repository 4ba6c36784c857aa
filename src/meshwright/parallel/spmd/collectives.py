"""The operations that `partition.py` writes, as one device runs them under `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.frontends.base import wide
from meshwright.ir.graph import Op
from meshwright.kernels.arrays import window
from meshwright.parallel.data.row_slices import neutral
from meshwright.parallel.spmd.blocks import Blocks


@dataclasses.dataclass(frozen=True)
class Place:
    """A device among those of some manual mesh axes."""

    axes: tuple[str, ...]
    index: Any
    widens: bool = False
    """XLA's CPU backend aborts on a sum in bfloat16 while some axis is not manual."""

    def positions(self, blocks: Blocks) -> jax.Array:
        """Of the entries of its block. Those of the padding are out of range."""
        return jnp.asarray(jnp.arange(blocks.size) + self.index * blocks.size - blocks.start)

    def is_real(self, blocks: Blocks, array: jax.Array) -> jax.Array:
        at = jnp.tile(self.positions(blocks), array.shape[blocks.dim] // blocks.size)
        return lax.broadcast_in_dim((at >= 0) & (at < blocks.length), array.shape, [blocks.dim])


def _by_run(array: jax.Array, dim: int, length: int, fn: Callable[[jax.Array], Any]) -> Any:
    """`fn` of the array with a dim as `[runs, length]`, and the dim joined again."""
    before, after = array.shape[:dim], array.shape[dim + 1 :]
    runs = array.shape[dim] // length
    result = fn(array.reshape(*before, runs, length, *after))
    return result.reshape(*before, runs * result.shape[dim + 1], *after)


def _own_block(place: Place, op: Op, whole: jax.Array) -> Any:
    """The padding repeats a real position, so whatever is computed from it is finite."""
    blocks: Blocks = op.params["blocks"]
    at, size = blocks.dim + 1, blocks.size

    def own(runs: jax.Array) -> Any:
        if blocks.padded:
            return jnp.take(runs, place.positions(blocks), at, mode="clip")
        return lax.dynamic_slice_in_dim(runs, place.index * size, size, at)

    return _by_run(jnp.asarray(whole), blocks.dim, blocks.length, own)


def _all_blocks(place: Place, op: Op, own: jax.Array) -> Any:
    blocks: Blocks = op.params["blocks"]
    at = blocks.dim + 1

    def whole(runs: jax.Array) -> Any:
        if blocks.length > blocks.size:
            joined = lax.all_gather(runs, place.axes, axis=at, tiled=True)
            return window(joined, at, blocks.start, blocks.length)
        # Each device sends only as many entries as there are positions.
        owner, entry = divmod(blocks.start + jnp.arange(blocks.length), blocks.size)
        sent = lax.all_gather(
            jnp.take(runs, entry, at, mode="clip"), place.axes, axis=at, tiled=True
        )
        return jnp.take(sent, owner * blocks.length + jnp.arange(blocks.length), at, mode="clip")

    widened = own.astype(wide(own.dtype)) if place.widens and own.dtype == jnp.bfloat16 else own
    found = _by_run(widened, blocks.dim, blocks.size, whole)
    return found if widened is own else found.astype(own.dtype)


def _without_padding(place: Place, op: Op, own: jax.Array) -> Any:
    fill = neutral(op.params["reduce"] or "sum", own.dtype)
    return jnp.where(place.is_real(op.params["blocks"], own), own, fill)


def _combined(place: Place, op: Op, term: jax.Array) -> Any:
    """An extreme goes by a gather, which has a derivative where `pmax` has none."""
    widened = term.astype(wide(term.dtype))
    if op.params["reduce"] == "sum":
        return lax.psum(widened, place.axes).astype(term.dtype)
    extreme = jnp.max if op.params["reduce"] == "max" else jnp.min
    return extreme(lax.all_gather(widened, place.axes), 0).astype(term.dtype)


def _real_gradient(place: Place, op: Op, array: jax.Array) -> Any:
    """The same array. Padding gets no gradient, and only the first copy of a whole value does."""
    blocks = op.params["blocks"]
    counts = place.is_real(blocks, array) if blocks else place.index == 0
    return jnp.where(counts, array, lax.stop_gradient(array))


def _first_only(place: Place, op: Op, whole: jax.Array) -> Any:
    return jnp.where(place.index == 0, whole, jnp.zeros_like(whole))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_summed_gradient(axes: tuple[str, ...], whole: jax.Array) -> jax.Array:
    return whole


_with_summed_gradient.defvjp(
    lambda axes, whole: (whole, None),
    lambda axes, _, term: (lax.psum(term.astype(wide(term.dtype)), axes).astype(term.dtype),),
)

BLOCK_OPS: dict[str, Callable[[Place, Op, jax.Array], Any]] = {
    "own_block": _own_block,
    "all_blocks": _all_blocks,
    "without_padding": _without_padding,
    "combined": _combined,
    "real_gradient": _real_gradient,
    "first_only": _first_only,
    "summed_gradient": lambda place, op, whole: _with_summed_gradient(place.axes, whole),
}
