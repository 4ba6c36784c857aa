"""Einsum-style dim labels for operations, from which rows and shardings are propagated.

A rule labels dims as `einsum` does. The operation treats the positions along a label that reaches
an output independently, and reduces over a label that reaches none. `None` marks a dim along
which it mixes positions, or which it only broadcasts from size 1.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from meshwright.ir.graph import Op, Value

Labels = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Dims:
    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    reduce: str | None = None
    """How labels that reach no output are combined: "sum", "max", "min", or some other way."""


def _except(op: Op, mixed: Collection[int]) -> Dims:
    """Inputs and outputs share their leading dims, but for the mixed ones."""

    def labels(value: Value) -> Labels:
        return tuple(None if i in mixed else i for i in range(value.ndim))

    return Dims(tuple(map(labels, op.inputs)), tuple(map(labels, op.outputs)))


def _where(flags: Iterable[Any]) -> set[int]:
    return {dim for dim, flag in enumerate(flags) if flag}


def _changed(first: Value, second: Value) -> set[int]:
    return _where(a != b for a, b in zip(first.shape, second.shape, strict=True))


def elementwise(op: Op) -> Dims:
    shape = op.outputs[0].shape
    inputs = (tuple(i if n == shape[i] else None for i, n in enumerate(v.shape)) for v in op.inputs)
    return Dims(tuple(inputs), (tuple(range(len(shape))),) * len(op.outputs))


def pairwise(op: Op) -> Dims:
    ends = [sum(value.ndim for value in op.inputs[: i + 1]) for i in range(len(op.inputs))]
    labels = tuple(tuple(range(e - v.ndim, e)) for v, e in zip(op.inputs, ends, strict=True))
    return Dims(labels, labels)


def leading(op: Op) -> Dims:
    """A dim may appear or vanish at the end, as when keys become their bits."""
    ranks = [value.ndim for value in (*op.inputs, *op.outputs)]
    return _except(op, range(min(ranks), max(ranks)))


def matrices(op: Op) -> Dims:
    ranks = [value.ndim for value in (*op.inputs, *op.outputs)]
    return _except(op, range(op.inputs[0].ndim - 2, max(ranks)))


def reduce(how: str | None, op: Op) -> Dims:
    reduced = op.params["axes"] if "axes" in op.params else op.params["dimensions"]
    kept = tuple(i for i in range(op.inputs[0].ndim) if i not in reduced)
    return Dims(unmixed(op).inputs, (kept,) * len(op.outputs), how)


def broadcast(op: Op) -> Dims:
    shape = op.outputs[0].shape
    pairs = zip(op.params["broadcast_dimensions"], op.inputs[0].shape, strict=True)
    return Dims((tuple(i if n == shape[i] else None for i, n in pairs),), unmixed(op).outputs)


def squeeze(op: Op) -> Dims:
    (labels,) = _except(op, op.params["dimensions"]).inputs
    return Dims((labels,), (tuple(label for label in labels if label is not None),))


def stack(op: Op) -> Dims:
    flat = tuple(range(min(op.inputs[0].ndim, op.outputs[0].ndim)))
    stacked = (*flat[: op.params["axis"]], None, *flat[op.params["axis"] :])
    before, after = (flat, stacked) if op.name == "stack" else (stacked, flat)
    return Dims((before,) * len(op.inputs), (after,) * len(op.outputs))


def reshape(op: Op) -> Dims:
    """Two dims share a label if they start at the same place, though their sizes may differ."""
    if op.params["dimensions"] is not None:
        return _except(op, range(max(op.inputs[0].ndim, op.outputs[0].ndim)))
    before, after = (
        [math.prod(value.shape[:i]) if n != 1 else None for i, n in enumerate(value.shape)]
        for value in (op.inputs[0], op.outputs[0])
    )
    inputs = tuple(i if s is not None and s in after else None for i, s in enumerate(before))
    outputs = tuple(before.index(s) if s is not None and s in before else None for s in after)
    return Dims((inputs,), (outputs,))


def dot(op: Op) -> Dims:
    (left_sum, right_sum), (left_batch, right_batch) = op.params["dimension_numbers"]
    left = tuple(range(op.inputs[0].ndim))
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    right = tuple(shared.get(i, len(left) + i) for i in range(op.inputs[1].ndim))
    free = [label for label in (*left, *right) if label not in shared.values()]
    return Dims((left, right), ((*left_batch, *free),), "sum")


def conv(op: Op) -> Dims:
    rows = 0 if op.params["batch_group_count"] == 1 else None
    dense = op.params["feature_group_count"] == 1
    summed, made = (1 if dense else None), (2 if dense and rows == 0 else None)

    def labels(spec: Sequence[int], first: int | None, second: int | None) -> Labels:
        return tuple({spec[0]: first, spec[1]: second}.get(i) for i in range(len(spec)))

    left, right, out = op.params["dimension_numbers"]
    inputs = (labels(left, rows, summed), labels(right, made, summed))
    return Dims(inputs, (labels(out, rows, made),), "sum")


def window(op: Op) -> Dims:
    keys = ("window_dimensions", "window_strides", "base_dilation")
    mixed = _where(any(pads) for pads in op.params["padding"])
    return _except(op, mixed.union(*(_where(n != 1 for n in op.params.get(k, ())) for k in keys)))


def _indexed(
    operand: Value,
    indices: Value,
    windows: Value,
    window_dims: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batched: dict[int, int],
) -> tuple[Labels, Labels, Labels]:
    """Labels for what a gather reads or a scatter writes, its indices, and the windows."""
    index_labels = tuple(range(indices.ndim - 1))
    kept = [i for i in range(operand.ndim) if i not in dropped and i not in batched]
    whole = {
        dim: indices.ndim + i
        for i, dim in zip(kept, window_dims, strict=True)
        if windows.shape[dim] == operand.shape[i] and i not in indexed
    }
    others = iter(index_labels)
    window_labels = tuple(
        whole.get(dim) if dim in window_dims else next(others) for dim in range(windows.ndim)
    )
    own = {i: whole.get(dim) for i, dim in zip(kept, window_dims, strict=True)} | batched
    return tuple(own.get(i) for i in range(operand.ndim)), (*index_labels, None), window_labels


def gather(op: Op) -> Dims:
    d = op.params["dimension_numbers"]
    batched = dict(zip(d.operand_batching_dims, d.start_indices_batching_dims, strict=True))
    numbers = (d.offset_dims, d.collapsed_slice_dims, d.start_index_map, batched)
    operand, indices, out = _indexed(op.inputs[0], op.inputs[1], op.outputs[0], *numbers)
    return Dims((operand, indices), (out,))


def scatter(op: Op) -> Dims:
    d = op.params["dimension_numbers"]
    batched = dict(zip(d.operand_batching_dims, d.scatter_indices_batching_dims, strict=True))
    numbers = (
        d.update_window_dims,
        d.inserted_window_dims,
        d.scatter_dims_to_operand_dims,
        batched,
    )
    labels = _indexed(op.inputs[0], op.inputs[1], op.inputs[2], *numbers)
    return Dims(labels, labels[:1], "sum" if op.name in ("scatter-add", "scatter-sub") else None)


def along(key: str) -> Callable[[Op], Dims]:
    """The rule of an operation that mixes only the dim, or the dims, in a parameter."""
    return lambda op: _except(op, np.atleast_1d(op.params[key]).tolist())


def unmixed(op: Op) -> Dims:
    return _except(op, ())


def sliced(op: Op) -> Dims:
    return _except(op, _changed(op.inputs[0], op.outputs[0]))


def updated(op: Op) -> Dims:
    return _except(op, _changed(op.inputs[0], op.inputs[1]))


def fft(op: Op) -> Dims:
    rank = op.inputs[0].ndim
    return _except(op, range(rank - len(op.params["fft_lengths"]), rank))


def pad(op: Op) -> Dims:
    return _except(op, _where(any(pads) for pads in op.params["padding_config"]))


def top_k(op: Op) -> Dims:
    return _except(op, [op.params.get("axis", -1) % op.inputs[0].ndim])


def transpose(op: Op) -> Dims:
    return Dims(unmixed(op).inputs, (tuple(op.params["permutation"]),))


def blocks(op: Op) -> Dims:
    return _except(op, [op.params["blocks"].dim] if op.params["blocks"] else [])


def routed(op: Op) -> Dims:
    """Tokens are independent. See `ir/experts.py`."""
    tokens = tuple(range(op.inputs[0].ndim - 1))
    leading = {"token": tokens, "pair": (None, *tokens)}
    roles = ("token", *op.params["roles"], "token")
    *inputs, output = (
        (*leading.get(role, ()), *[None] * value.ndim)[: value.ndim]
        for value, role in zip((*op.inputs, *op.outputs), roles, strict=True)
    )
    return Dims(tuple(inputs), (output,))


def vmapped(op: Op) -> Dims:
    """Equinox's `vmap` of a primitive, of which only the mapped dim is known."""

    def labels(value: Value, mapped: int | None) -> Labels:
        return tuple(0 if dim == mapped else None for dim in range(value.ndim))

    inputs = map(labels, op.inputs, op.params["__batch_axes"])
    return Dims(tuple(inputs), tuple(labels(value, 0) for value in op.outputs))
