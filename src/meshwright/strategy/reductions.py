"""`reduce` and `gather` over the replicas' parts, computed on the global array."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from meshwright.errors import Error, whole_number
from meshwright.frontends.base import is_array
from meshwright.sharding.placement import replicated
from meshwright.sharding.written import lay_out
from meshwright.strategy.values import DistributedValue, holds_scalars, rows_of

_OPERATIONS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "mean": jnp.mean}


def operation(op: object) -> str:
    """The name of a reduction, in lower case."""
    if not isinstance(op, str):
        raise TypeError(f"op must be the string 'sum' or 'mean', not {op!r}.")
    if op.lower() not in _OPERATIONS:
        raise Error(f"Unknown reduction {op!r}. Use 'sum' or 'mean'.")
    return op.lower()


def check_axis(axis: int, array: jax.Array | np.ndarray) -> int:
    """`axis` counted from the front, once it is known to be one of the array's."""
    if not -array.ndim <= whole_number("axis", axis, least=None) < array.ndim:
        fix = f"Use an axis below {array.ndim}." if array.ndim else "A scalar has none."
        raise Error(f"There is no axis {axis} in a value of shape {array.shape}. {fix}")
    return int(axis) % int(array.ndim)


def reduce(op: str, value: DistributedValue, axis: int | None, mesh: Mesh) -> jax.Array:
    """Reduce over the replicas, and also along `axis` of their parts."""
    array = value.array
    axis = None if axis is None else check_axis(axis, array)
    if axis == 0 or holds_scalars(value):
        return _reduced(array, op, (0,), None, mesh)
    if (rows := rows_of(value)) is None:
        return _reduced(array, op, (axis,), None, mesh) if axis else _whole(array, mesh)
    _check_equal(rows, "reduced")
    return _reduced(array, op, (0, axis + 1) if axis else (0,), len(rows), mesh)


def reduce_plain(op: str, value: ArrayLike, axis: int | None, replicas: int) -> ArrayLike:
    """Reduce a value that is not on the mesh."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not is_array(array):
        raise TypeError(f"reduce takes numbers, arrays and distributed values, not {value!r}.")
    if axis is not None:
        return _OPERATIONS[op](array, check_axis(axis, array))
    if op == "sum" and replicas > 1 and array.any():
        raise Error(
            f"A value that is not distributed has no sum over {replicas} replicas: it could count "
            "once or once for each.\nUse 'mean', or make it with distribute_values_from_function."
        )
    return value


def gather(value: DistributedValue, axis: int, mesh: Mesh) -> jax.Array:
    """Join the replicas' parts along `axis`."""
    array = value.array
    axis = check_axis(axis, array) if array.ndim or axis else 0
    whole = _whole(array, mesh)
    if axis == 0 or (rows := rows_of(value)) is None:
        return whole
    _check_equal(rows, "joined")
    return jnp.concatenate(jnp.split(whole, len(rows)), axis)


def _whole(array: jax.Array, mesh: Mesh) -> jax.Array:
    whole: jax.Array = lay_out(array, replicated(mesh), "the value")
    return whole


def _check_equal(rows: tuple[int, ...], verb: str) -> None:
    if len(set(rows)) > 1:
        raise Error(
            f"The replicas hold {', '.join(map(str, rows))} rows, so their parts can be {verb} "
            "only along rows. Pass axis=0."
        )


def _reduce_parts(
    array: jax.Array, op: str, axes: tuple[int, ...], parts: int | None, mesh: Mesh
) -> jax.Array:
    if parts is not None:
        array = array.reshape(parts, len(array) // parts, *array.shape[1:])
    return _whole(_OPERATIONS[op](array, axes), mesh)


_reduced: Callable[..., jax.Array] = jax.jit(_reduce_parts, static_argnums=(1, 2, 3, 4))
