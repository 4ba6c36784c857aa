"""Running a kernel on each device's own rows, heads or vocabulary, with every axis manual.

XLA can partition neither a library's call nor a loop over tiles. Each operand gets a leading dim
for each axis, so that heads which several devices need, as with grouped keys, are plain repeats.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Op
from meshwright.kernels.arrays import Split, dealt, joined, named, unnamed
from meshwright.kernels.evaluate import Share
from meshwright.kernels.kernel import Kernel
from meshwright.parallel.context.attention import Exchange
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.spmd.blocks import Work, kernel_layouts
from meshwright.parallel.spmd.collectives import Place
from meshwright.parallel.tensor.collectives import TensorAxis
from meshwright.patterns.factors import Factor, Factors, roots
from meshwright.patterns.formula import ATTENTION, CROSS_ENTROPY, Formula
from meshwright.sharding.axes import ROWS, TENSOR, Role


def run_kernel(
    op: Op, args: Sequence[jax.Array], mesh: Mesh, manual: bool, rows: RowSlice, context: Place
) -> list[jax.Array]:
    """With `manual`, the pool is manual already."""
    kernel: Kernel = op.params["kernel"]
    formula, count = kernel.formula, len(kernel.formula.operands)
    work: Work = op.params.get("blocks") or Work([None] * len(args), [None] * len(op.outputs))
    by_role = _splits(op, mesh, manual, work.factors)
    splits = list(by_role.values())
    parts = {factor: n for split in splits for factor, n in split.parts.items()}
    sizes = {x: math.ceil(x.size / parts.get(x, 1)) for x in formula.factors}
    axes = TENSOR.names if formula.inner in parts else ()
    share = Share(formula, sizes, axes, parts.get(formula.inner, 1), (rows.size, rows.group.rows))

    local = {x: x.size // blocks.length * blocks.size for x, blocks in work.factors.items()}
    held = [
        next(x for x in local if x in roots(layout)) if blocks else None
        for layout, blocks in zip(kernel_layouts(op), (*work.inputs, *work.outputs), strict=True)
    ]
    own = [{factor: local[factor]} if factor else {} for factor in held]
    operands = [named(*each) for each in zip(args[:count], kernel_layouts(op), own, strict=False)]
    expected = {
        i: named(rows.real_gradient(op.outputs[i], x), formula.layouts[i], local, "constant")
        for i, x in zip(op.params["expected"], args[count:], strict=True)
    }
    origins = jnp.asarray(_origins(formula, splits, sizes)).at[..., -1].set(rows.index)
    if op.name == CROSS_ENTROPY:
        share = dataclasses.replace(share, sizes=sizes | local)
        for factor, blocks in work.factors.items():
            origins = origins.at[..., formula.factors.index(factor)].set(
                context.positions(blocks)[0]
            )
    given = (
        [dealt(x, splits, "edge") for x in operands],
        origins,
        {i: dealt(x, splits, "constant") for i, x in expected.items()},
        jnp.full(origins.shape[:-1], context.index),
    )
    made = [{r: x for r, x in by_role.items() if x.reaches(roots(y))} for y in formula.layouts]

    def on_device(*parts: Any) -> list[jax.Array]:
        arrays, origin, known, index = jax.tree.map(
            lambda x: x.reshape(x.shape[len(splits) :]), parts
        )
        if op.name == ATTENTION and work.factors:
            exchange = Exchange(kernel, context.axes, work.factors, held[:count], _rows(formula))
            results: Sequence[jax.Array] = exchange(share, arrays, origin, index)
        else:
            results = kernel(share, arrays, origin, known)
        return [x.reshape((1,) * len(by) + x.shape) for x, by in zip(results, made, strict=True)]

    if splits:
        axis = TensorAxis(mesh, manual)
        with axis.context():
            mapped = axis.shard_map(on_device, [_spec(by_role)] * len(given), [*map(_spec, made)])
            results = mapped(*given)
    else:
        results = on_device(*given)
    whole = {factor: factor.size for factor in parts}
    return [
        unnamed(joined(x, roots(layout), [*by.values()], whole), layout, value.shape, local)
        for x, by, layout, value in zip(results, made, formula.layouts, op.outputs, strict=True)
    ]


def _spec(splits: Mapping[Role, Split]) -> P:
    return P(*(role.names for role in splits))


def _rows(formula: Formula) -> Factors:
    row_dim = formula.scores.value.row_dim
    return () if row_dim is None else roots((formula.layout[row_dim],))[:1]


def _splits(op: Op, mesh: Mesh, manual: bool, taken: Collection[Factor]) -> dict[Role, Split]:
    """Any outer factor gives the right result. These are the ones that move no data."""
    formula: Formula = op.params["formula"]
    # Which keys a block of queries skips is known only if a device has all the queries.
    free = [x for x in formula.outer if x is not formula.query or op.name == CROSS_ENTROPY]
    free = [factor for factor in free if factor not in taken]
    rowed = free[:1] if formula.scores.value.row_dim is None else _rows(formula)
    found = {}
    if not manual and (devices := ROWS.size(mesh)) > 1:
        found[ROWS.on(mesh)] = Split(devices, {x: devices for x in rowed if x in free})
        free = [factor for factor in free if factor not in rowed]
    if (devices := TENSOR.size(mesh)) > 1:
        chosen = [formula.inner] if op.name == CROSS_ENTROPY else _heads(op, free)
        parts = dict.fromkeys(chosen[:1], devices)
        if chosen[1:] and devices % chosen[0].size == 0:  # Fewer key heads than devices.
            parts = {chosen[0]: chosen[0].size, chosen[1]: devices // chosen[0].size}
        found[TENSOR] = Split(devices, parts)
    return found


def _heads(op: Op, free: Sequence[Factor]) -> list[Factor]:
    """The factor along which the operands are split, or else the last, and those after it."""
    work, operands = op.params.get("work"), op.params["formula"].operands
    pairs = zip(operands, work.inputs if work else (), strict=False)
    held = (x for node, dim in pairs if dim is not None for x in roots((node.layout[dim],))[:1])
    first = min((free.index(x) for x in held if x in free), default=len(free) - 1)
    return list(free[first:])


def _origins(formula: Formula, splits: Sequence[Split], sizes: Mapping[Factor, int]) -> np.ndarray:
    found = np.zeros(len(formula.factors) + 1, np.int32)
    for split in splits:
        found = found[..., None, :] + split.origins(formula.factors, sizes)
    return found
