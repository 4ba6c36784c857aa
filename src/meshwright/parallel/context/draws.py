"""Random draws along a split sequence that equal those of one device."""

from typing import Any

import jax.numpy as jnp

from meshwright.ir.graph import Op
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.spmd.blocks import Blocks
from meshwright.parallel.spmd.collectives import Place


def own_bits(op: Op, key: Any, rows: RowSlice, place: Place) -> Any:
    """A device's blocks of what `random_bits` gives for the whole micro-batch."""
    blocks: Blocks = op.params["blocks"]
    (out,), own = op.outputs, place.positions(blocks).clip(0, blocks.length - 1)
    places, shape = [jnp.arange(size) for size in out.shape], list(out.shape)
    runs = shape[blocks.dim] // blocks.size
    places[blocks.dim] = (jnp.arange(runs)[:, None] * blocks.length + own).ravel()
    shape[blocks.dim] = runs * blocks.length
    return rows.bits(out, key, places, shape)
