"""Reading a `gather` as the pick of one entry for each token, such as its label's logit."""

from collections.abc import Mapping

import numpy as np

from meshwright.ir.graph import Op, Value
from meshwright.patterns.factors import Factors, Layout, Mismatch


def read_pick(
    op: Op, layout: Layout, inner: int, producers: Mapping[Value, Op]
) -> tuple[Value, Layout, Layout]:
    """The indices into dim `inner` of the operand, their layout, and that of the result."""
    (operand, indices), numbers = op.inputs, op.params["dimension_numbers"]
    made = producers.get(indices)
    joined = made and made.name == "concatenate" and made.params["dimension"] == indices.ndim - 1
    parts = made.inputs if made and joined else (indices,)
    if len(parts) != len(numbers.start_index_map) or inner not in numbers.start_index_map:
        raise Mismatch
    columns = dict(zip(numbers.start_index_map, parts, strict=True))
    # The dim of the indices that runs along each dim of the operand.
    along: dict[int, int | None] = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    whole = {dim for dim, n in enumerate(op.params["slice_sizes"]) if n == operand.shape[dim]}
    for dim, column in columns.items():
        if dim != inner and operand.shape[dim] > 1:
            along[dim] = _counts_along(column, producers)
    own: list[Factors] = [()] * indices.ndim
    for dim, there in along.items():
        if there is None or own[there] or indices.shape[there] != operand.shape[dim]:
            raise Mismatch
        own[there] = layout[dim]
    covered = whole | along.keys() | {inner} == set(range(operand.ndim))
    single = all(op.params["slice_sizes"][dim] == 1 for dim in (*along, inner))
    spare = any(n > 1 and not dim for n, dim in zip(indices.shape[:-1], own, strict=False))
    if not covered or not single or spare:
        raise Mismatch
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = (layout[i] if i in whole else () for i in range(operand.ndim) if i not in dropped)
    others = iter(own)
    result = [
        next(windows if dim in numbers.offset_dims else others) for dim in range(op.outputs[0].ndim)
    ]
    return columns[inner], tuple(own), tuple(result)


def _counts_along(value: Value, producers: Mapping[Value, Op]) -> int | None:
    """The dim whose positions a value holds, as the `arange` of `x[arange(n), y]` does."""
    if value.constant:
        counts = np.indices(value.shape, sparse=True)
        found = (i for i, each in enumerate(counts) if (np.asarray(value.data) == each).all())
        return next(found, None)
    if (op := producers.get(value)) is None:
        return None
    if op.name == "iota":
        return int(op.params["dimension"])
    source = op.inputs[0] if op.inputs else value
    if op.name == "select_n":  # JAX wraps negative indices around.
        test, source = producers.get(op.inputs[0]), op.inputs[1]
        if not (test and test.name == "lt" and test.inputs[0] is source and _is(test.inputs[1], 0)):
            return None
    elif op.name in ("add", "mul"):  # A start of 0, or a step of 1.
        others = [x for x in op.inputs if not _is(x, op.name == "mul")]
        if len(others) != 1:
            return None
        (source,) = others
    elif op.name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    if (dim := _counts_along(source, producers)) is None:
        return None
    there = op.params["broadcast_dimensions"][dim] if op.name == "broadcast_in_dim" else dim
    return int(there) if value.shape[there] == source.shape[dim] else None


def _is(value: Value, number: int) -> bool:
    return value.constant and not value.shape and bool(value.data == number)
