"""Between an engine's arrays and the blocks of them that this process writes or reads."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.distributed.agreement import exchange
from meshwright.frontends.base import is_inexact
from meshwright.runtime.engine import Engine
from meshwright.runtime.holdings import Portion
from meshwright.sharding.digests import added, block_digest
from meshwright.sharding.layouts import Shape
from meshwright.sharding.placement import Shaped, bits, from_bits
from meshwright.task import TracedTask
from meshwright.training.identity import Run

Name = tuple[str, str]
"""An array's kind, "variables" or "slots", and its path."""
Box = tuple[tuple[int, int], ...]
"""Where a block starts and stops along each dim of the whole array."""
Blocks = dict[Box, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Shards:
    """This process's blocks of an array. Every process's blocks lie on a grid of `tile`."""

    shape: Shape
    dtype: np.dtype
    tile: Shape
    blocks: Blocks


def state_shapes(task: TracedTask) -> dict[Name, Shaped]:
    """The shape and type of each whole array that a trainer keeps."""
    variables = {("variables", path): x for path, x in task.abstract_model.shapes.items()}
    return variables | {("slots", slot.path): slot for slot in task.slots}


def frozen_paths(task: TracedTask) -> list[str]:
    """The parameters that no step changes."""
    shapes = task.abstract_model.shapes
    return sorted(p for p in task.frozen & task.abstract_model.trainable if shapes[p].size)


def snapshot(task: TracedTask, engine: Engine, names: Collection[Name]) -> dict[Name, Shards]:
    """Copy to the host the blocks that this process writes. Empty arrays have none."""
    shapes, found = state_shapes(task), dict[Name, Shards]()
    held = engine.portions()
    arrays = {
        portion: bits(x)
        for portion, x in held.items()
        if x.size and (portion.kind, portion.path) in names
    }
    mine = {
        portion: [(shard.index, _copying(shard.data)) for shard in _to_write(x, turn)]
        for turn, (portion, x) in enumerate(arrays.items())
    }
    for portion, array in arrays.items():
        name, tile = (portion.kind, portion.path), array.sharding.shard_shape(array.shape)
        shape = (*shapes[name].shape, *array.shape[len(shapes[name].shape) :])
        so_far = found.get(name, Shards(shape, array.dtype, tile, {}))
        blocks = {_box(portion, index, array.shape): _on_host(x) for index, x in mine[portion]}
        tile = tuple(map(math.gcd, tile, so_far.tile))
        found[name] = Shards(shape, array.dtype, tile, so_far.blocks | blocks)
    return found


def telling(task: TracedTask, run: Run) -> list[Name]:
    """The trained weights that the run loaded at its start, or all if it loaded nothing."""
    return [("variables", p) for p in sorted(run.start or task.trained) if p not in task.frozen]


def weight_digests(task: TracedTask, run: Run, arrays: Mapping[Name, Shards]) -> list[str]:
    """Digests of a snapshot's weights, in each type that an export may store. All must call this.

    They cover what the run loaded and trains, as its `init` would load that from an export.
    """
    names = telling(task, run)
    if not (
        weights := [arrays[name] for name in names if name in arrays and is_inexact(arrays[name])]
    ):
        return []
    own = [
        added(
            block_digest(block, [start for start, _ in box], array.shape, dtype) * (2 * i + 1)
            for i, array in enumerate(weights)
            for box, block in array.blocks.items()
        )
        for dtype in (None, jnp.bfloat16, np.float16)
    ]
    return [f"{added(shares):016x}" for shares in zip(*exchange(own), strict=True)]


def wanted(engine: Engine) -> dict[Name, set[Box]]:
    """The blocks that this process's devices hold."""
    found: dict[Name, set[Box]] = {}
    for portion, held in engine.portions().items():
        if held.size:
            array = bits(held)
            boxes = {_box(portion, s.index, array.shape) for s in array.addressable_shards}
            found.setdefault((portion.kind, portion.path), set()).update(boxes)
    return found


def install(engine: Engine, blocks: Mapping[Name, Blocks]) -> None:
    """Replace those of the engine's arrays, one by one so that no device holds two of each."""
    old = engine.portions()
    while old:
        portion, array = old.popitem()
        if (name := (portion.kind, portion.path)) in blocks:
            engine.replace(portion, _like(array, portion, blocks[name]))


def _like(old: jax.Array, portion: Portion, blocks: Blocks) -> jax.Array:
    plain = bits(old)
    # On CPU a device may adopt the host's buffer, and replicas must not share what a step donates.
    buffers = [
        jax.device_put(
            np.array(blocks[_box(portion, shard.index, plain.shape)], plain.dtype), shard.device
        )
        for shard in plain.addressable_shards
    ]
    new = jax.make_array_from_single_device_arrays(
        plain.shape, plain.sharding, buffers, dtype=plain.dtype
    )
    return from_bits(new, old)


def _to_write(array: jax.Array, turn: int) -> list[jax.Shard]:
    """One replica's shards. The replicas take turns, so that the hosts share the writing."""
    distinct = array.size // math.prod(array.sharding.shard_shape(array.shape))
    replica = turn % (array.sharding.num_devices // distinct)
    return [shard for shard in array.addressable_shards if shard.replica_id == replica]


def _copying(shard: jax.Array) -> jax.Array:
    """JAX keeps a host copy for as long as its array lives, so it gets one that does not last."""
    own = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    own.copy_to_host_async()
    return own


def _on_host(shard: jax.Array) -> np.ndarray:
    """On CPU the array would be a view of a buffer that the next step reuses."""
    return np.array(shard, copy=True if next(iter(shard.devices())).platform == "cpu" else None)


def _box(portion: Portion, index: Sequence[slice], shape: Shape) -> Box:
    bounds = (each.indices(size)[:2] for each, size in zip(index, shape, strict=True))
    shifts = (portion.start * (dim == portion.dim) for dim in range(len(shape)))
    return tuple((a + shift, b + shift) for (a, b), shift in zip(bounds, shifts, strict=True))
