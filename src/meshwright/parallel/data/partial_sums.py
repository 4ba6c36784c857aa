"""Gradient accumulation's arithmetic: dealing rows to micro-batches, combining partial sums."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.ir.interpreter import Interpreter
from meshwright.parallel.data.split import PartialSum, Split


@dataclasses.dataclass(frozen=True)
class Group:
    """`count` micro-batches of `rows` rows each, starting at number `first`."""

    first: int
    count: int
    rows: int
    padded: int
    """The rows with the padding that lets the replicas share them equally."""


def groups(rows: int, microbatches: int, multiple: int = 1) -> list[Group]:
    """The micro-batches that are not empty: the longer ones, then those a row shorter."""
    each, longer = divmod(rows, microbatches)
    both = [(0, longer, each + 1), (longer, microbatches - longer, each)]
    return [Group(first, count, n, n + -n % multiple) for first, count, n in both if count and n]


def deal(array: Any, dim: int, parts: Sequence[Group]) -> list[Any]:
    """For each group, its micro-batches stacked on a new first dim. Number i has rows i, i+m..."""
    count, longest = sum(group.count for group in parts), parts[0].rows
    array = lengthened(array, dim, count * longest)
    shape = (*array.shape[:dim], longest, count, *array.shape[dim + 1 :])
    dealt = jnp.moveaxis(array.reshape(shape), dim + 1, 0)
    stacks = (dealt[group.first : group.first + group.count] for group in parts)
    return [
        lengthened(jax.lax.slice_in_dim(stack, 0, group.rows, axis=dim + 1), dim + 1, group.padded)
        for stack, group in zip(stacks, parts, strict=True)
    ]


def wide(dtype: Any) -> Any:
    """The type in which values of `dtype` are added up."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def accumulated(so_far: jax.Array, gradient: jax.Array, overwritten: bool) -> jax.Array:
    """The gradient with one more micro-batch's.

    float8's next scales follow from the largest values seen, so the batch's are the largest.
    """
    return (jnp.maximum if overwritten else jnp.add)(so_far, gradient.astype(so_far.dtype))


def as_share(partial: PartialSum, value: Any, rows: int) -> Any:
    """A share of `rows` rows, with a new first dim: its rows, or else a single entry."""
    if partial.combine != "rows":
        return jnp.asarray(value)[None]
    dim, outer = partial.dim, value.shape[partial.dim] // (rows * partial.inner)
    shape = (*value.shape[:dim], outer, rows, partial.inner, *value.shape[dim + 1 :])
    return jnp.moveaxis(value.reshape(shape), dim + 1, 0)


def combine(partial: PartialSum, stacks: Sequence[Any], parts: Sequence[Group]) -> Any:
    """The whole batch's value, from each group's shares stacked as `[micro-batch, share, ...]`."""
    if partial.combine == "rows":
        longest = parts[0].rows
        pairs = zip(stacks, parts, strict=True)
        joined = jnp.concatenate([lengthened(x[:, : group.rows], 1, longest) for x, group in pairs])
        ordered = joined.swapaxes(0, 1).reshape(longest * len(joined), *joined.shape[2:])
        rows = ordered[: sum(group.count * group.rows for group in parts)]
        return jnp.moveaxis(rows, 0, partial.dim + 1).reshape(partial.value.shape)
    shares = jnp.concatenate(stacks)
    if partial.combine == "only":
        return shares[0, 0]
    if partial.combine in ("max", "min"):
        return getattr(shares, partial.combine)((0, 1))
    value = shares.sum((0, 1), dtype=wide(shares.dtype))
    rounded = partial.combine == "mean" and not jnp.issubdtype(partial.value.dtype, jnp.inexact)
    return (jnp.round(value) if rounded else value).astype(partial.value.dtype)


def cotangents(
    split: Split, run: Interpreter, given: Sequence[Any], scale: jax.Array | None
) -> list[Any]:
    """The cotangent of each differentiated partial sum, times the loss scale if there is one.

    `given` is the inputs and the counts.
    """

    def loss(varied: list[Any]) -> Any:
        known = dict(zip(split.differentiated, varied, strict=True))
        sums = [known.get(i, zeros[i]) for i in range(len(zeros))]
        return _scaled(run(split.loss_tail, [*given, *sums])[0], scale)

    zeros = [jnp.zeros(partial.value.shape, partial.value.dtype) for partial in split.partial_sums]
    return list(jax.grad(loss)([zeros[i] for i in split.differentiated]))


def finish(
    split: Split,
    run: Interpreter,
    given: Sequence[Any],
    sums: Sequence[Any],
    wrt: Sequence[int],
    scale: jax.Array | None,
) -> tuple[list[Any], dict[int, Any]]:
    """The loss and `aux`, and the gradient of the inputs at `wrt` that the tail itself reads."""
    read = split.loss_tail.read()
    direct = {i: given[i] for i in wrt if split.tail.inputs[i] in read}

    def loss(varied: dict[int, Any]) -> Any:
        inputs = [varied.get(i, x) for i, x in enumerate(given)]
        return _scaled(run(split.loss_tail, [*inputs, *sums])[0], scale)

    return run(split.tail, [*given, *sums]), jax.grad(loss)(direct) if direct else {}


def _scaled(loss: Any, scale: jax.Array | None) -> Any:
    return loss if scale is None else loss * scale


def lengthened(array: Any, dim: int, length: int) -> Any:
    """`array` with its last entry along a dim repeated as padding."""
    spare = length - array.shape[dim]
    if not spare:
        return array
    last = jax.lax.slice_in_dim(array, array.shape[dim] - 1, None, axis=dim)
    shape = (*array.shape[:dim], spare, *array.shape[dim + 1 :])
    return jnp.concatenate([array, jnp.broadcast_to(last, shape)], dim)
