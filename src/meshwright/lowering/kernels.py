"""Running a kernel on each device's own rows, heads or vocabulary, with every axis manual.

XLA can partition neither a library's call nor a loop over tiles. Each operand gets a leading dim
for each axis, so that heads which several devices need, as with grouped keys, are plain repeats.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Op
from meshwright.kernels.arrays import Named, named, unnamed, window
from meshwright.kernels.evaluate import Share
from meshwright.kernels.kernel import Kernel
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.tensor.collectives import TensorAxis
from meshwright.patterns.factors import Factor, Factors, roots
from meshwright.patterns.formula import CROSS_ENTROPY, Formula
from meshwright.sharding.axes import ROWS, TENSOR, Role


@dataclasses.dataclass(frozen=True)
class _Split:
    """The factors that the axes of one role split, each in so many parts. None means copies."""

    role: Role
    devices: int
    parts: Mapping[Factor, int]

    def reaches(self, dims: Factors) -> bool:
        return not self.parts.keys().isdisjoint(dims)


def run_kernel(
    op: Op, args: Sequence[jax.Array], mesh: Mesh, manual: bool, rows: RowSlice
) -> list[jax.Array]:
    """With `manual`, the replicas are manual already."""
    kernel: Kernel = op.params["kernel"]
    formula, count = kernel.formula, len(kernel.formula.operands)
    splits = _splits(op, mesh, manual)
    parts = {factor: n for split in splits for factor, n in split.parts.items()}
    sizes = {x: math.ceil(x.size / parts.get(x, 1)) for x in formula.factors}
    axes = TENSOR.names if formula.inner in parts else ()
    share = Share(formula, sizes, axes, parts.get(formula.inner, 1), (rows.size, rows.group.rows))

    operands = [named(x, node.layout) for x, node in zip(args, formula.operands, strict=False)]
    expected = {
        i: named(rows.real_gradient(op.outputs[i], x), formula.layouts[i], "constant")
        for i, x in zip(op.params["expected"], args[count:], strict=True)
    }
    origins = jnp.asarray(_origins(formula, splits, sizes)).at[..., -1].set(rows.index)
    given = (
        [_dealt(x, splits, "edge") for x in operands],
        origins,
        {i: _dealt(x, splits, "constant") for i, x in expected.items()},
    )
    made = [[split for split in splits if split.reaches(roots(x))] for x in formula.layouts]

    def on_device(*own: object) -> list[jax.Array]:
        results = kernel(share, *jax.tree.map(lambda x: x.reshape(x.shape[len(splits) :]), own))
        return [x.reshape((1,) * len(by) + x.shape) for x, by in zip(results, made, strict=True)]

    if splits:
        axis = TensorAxis(mesh, manual)
        with axis.context():
            results = axis.shard_map(on_device, [_spec(splits)] * 3, [*map(_spec, made)])(*given)
    else:
        results = on_device(*given)
    return [
        unnamed(_joined(x, roots(layout), by), layout, value.shape)
        for x, by, layout, value in zip(results, made, formula.layouts, op.outputs, strict=True)
    ]


def _spec(splits: Sequence[_Split]) -> P:
    return P(*(split.role.names for split in splits))


def _splits(op: Op, mesh: Mesh, manual: bool) -> list[_Split]:
    """Any outer factor gives the right result. These are the ones that move no data."""
    formula: Formula = op.params["formula"]
    # Which keys a block of queries skips is known only if a device has all the queries.
    free = [x for x in formula.outer if x is not formula.query or op.name == CROSS_ENTROPY]
    row_dim = formula.scores.value.row_dim
    rowed = free[:1] if row_dim is None else roots((formula.layout[row_dim],))[:1]
    found = []
    if not manual and (devices := ROWS.size(mesh)) > 1:
        found.append(_Split(ROWS, devices, {x: devices for x in rowed if x in free}))
        free = [factor for factor in free if factor not in rowed]
    if (devices := TENSOR.size(mesh)) > 1:
        chosen = [formula.inner] if op.name == CROSS_ENTROPY else _heads(op, free)
        parts = dict.fromkeys(chosen[:1], devices)
        if chosen[1:] and devices % chosen[0].size == 0:  # Fewer key heads than devices.
            parts = {chosen[0]: chosen[0].size, chosen[1]: devices // chosen[0].size}
        found.append(_Split(TENSOR, devices, parts))
    return found


def _heads(op: Op, free: Sequence[Factor]) -> list[Factor]:
    """The factor along which the operands are split, or else the last, and those after it."""
    work, operands = op.params.get("work"), op.params["formula"].operands
    pairs = zip(operands, work.inputs if work else (), strict=False)
    held = (x for node, dim in pairs if dim is not None for x in roots((node.layout[dim],))[:1])
    first = min((free.index(x) for x in held if x in free), default=len(free) - 1)
    return list(free[first:])


def _origins(formula: Formula, splits: Sequence[_Split], sizes: Mapping[Factor, int]) -> np.ndarray:
    found = np.zeros((*(split.devices for split in splits), len(formula.factors) + 1), np.int32)
    for dim, split in enumerate(splits):
        places = itertools.product(*map(range, split.parts.values()))
        for device, place in enumerate(places):
            for factor, index in zip(split.parts, place, strict=True):
                own = np.moveaxis(found, dim, 0)[device]
                own[..., formula.factors.index(factor)] = index * sizes[factor]
    return found


def _dealt(operand: Named, splits: Sequence[_Split], padding: str) -> jax.Array:
    """Each device's part, along new leading dims."""
    (array, dims), lead = operand, 0
    for split in splits:
        for factor, count in split.parts.items():
            if factor in dims:
                at, size = lead + dims.index(factor), math.ceil(factor.size / count)
                array = window(array, at, 0, size * count, padding)
                array = array.reshape(*array.shape[:at], count, size, *array.shape[at + 1 :])
                array = jnp.moveaxis(array, at, lead)
            else:
                array = jnp.expand_dims(array, lead)
            lead += 1
    counts, own = [n for split in splits for n in split.parts.values()], array.shape[lead:]
    merged = [math.prod(split.parts.values()) for split in splits]
    array = jnp.broadcast_to(array, (*counts, *own)).reshape((*merged, *own))
    return jnp.broadcast_to(array, (*(split.devices for split in splits), *own))


def _joined(array: jax.Array, dims: Factors, splits: Sequence[_Split]) -> jax.Array:
    parts = {factor: n for split in splits for factor, n in split.parts.items()}
    array = array.reshape(*parts.values(), *array.shape[len(splits) :])
    for lead, factor in reversed(list(enumerate(parts))):
        at = lead + dims.index(factor)
        array = jnp.moveaxis(array, lead, at)
        array = array.reshape(*array.shape[:at], -1, *array.shape[at + 2 :])
        array = window(array, at, 0, factor.size)
    return array
