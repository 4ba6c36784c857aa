"""`DistributedValue`: a global array that also shows its per-replica parts."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from meshwright.errors import Error
from meshwright.frontends.base import is_array
from meshwright.sharding.arrays import as_value, check_alike, unpack
from meshwright.sharding.placement import is_key, local_copy, place, replicated, to_host
from meshwright.sharding.written import lay_out

AXIS = "batch"


def _of_array(fn: Callable[..., Any]) -> Any:
    """A method that applies `fn` to the global array."""
    return lambda *operands: fn(*map(as_value, operands))


def _both_ways(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _of_array(fn), _of_array(lambda own, other: fn(other, own))


@jax.tree_util.register_pytree_node_class
class DistributedValue:
    """A global `array`, whose rows are the replicas' `values` joined in order.

    Strategies make these. One is a pytree, and stands for its array in NumPy, `jax.numpy` and
    arithmetic.
    """

    def __init__(
        self, array: jax.Array, *, _rows: tuple[int, ...] | None = None, _scalars: bool = False
    ) -> None:
        if not isinstance(array, jax.Array):
            raise TypeError(
                f"A DistributedValue holds one global JAX array, not {type(array).__name__}. "
                "Join parts with strategy.distribute_values_from_function."
            )
        self._array = array
        # Each replica's row count. With `None`, the array's own layout says how it is divided.
        self._rows = _rows
        self._scalars = _scalars

    @property
    def array(self) -> jax.Array:
        """The global array. Scalars are one row each."""
        return self._array

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """The parts of this process's replicas. Of a replicated array, each holds the whole."""
        rows = rows_of(self)
        if isinstance(self._array, jax.core.Tracer):
            raise Error("A traced value has no parts to show. Read `values` outside jit.")
        if rows is None:
            return tuple(unpack(self._array))
        mesh = cast(Mesh, cast(NamedSharding, self._array.sharding).mesh)
        parts = unpack(lay_out(self._array, layout_for(rows, mesh), "the value"))
        if len(set(rows)) > 1:
            ends = itertools.pairwise([0, *itertools.accumulate(rows)])
            own = [
                e for e, d in zip(ends, mesh.devices.flat, strict=True) if d in mesh.local_devices
            ]
            parts = [part[start:end] for part, (start, end) in zip(parts, own, strict=True)]
        return tuple(part[0] if self._scalars else part for part in parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the global array."""
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self.array.dtype

    def __jax_array__(self) -> jax.Array:
        return self.array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_host(self.array), dtype, copy=copy)

    def __format__(self, spec: str) -> str:
        return format(self.array, spec) if spec else repr(self)

    __float__, __int__, __bool__ = _of_array(float), _of_array(int), _of_array(bool)
    __neg__, __abs__ = _of_array(operator.neg), _of_array(abs)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)

    def __repr__(self) -> str:
        rows = "" if self._rows is None else f", rows={self._rows}"
        return f"DistributedValue({self._array!r}{rows})"

    def tree_flatten(self) -> tuple[tuple[jax.Array], tuple[tuple[int, ...] | None, bool]]:
        return (self._array,), (self._rows, self._scalars)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "DistributedValue":
        value = object.__new__(cls)  # JAX also makes pytrees whose leaves are no arrays.
        (value._array,), (value._rows, value._scalars) = leaves, static
        return value

    def _moved(self, array: jax.Array, layout: NamedSharding) -> jax.Array:
        return array  # In another layout it has no replicas' parts.


def is_distributed(node: Any) -> bool:
    return isinstance(node, DistributedValue)


def holds_scalars(value: DistributedValue) -> bool:
    return value._scalars


def known_rows(value: DistributedValue) -> tuple[int, ...] | None:
    """Each replica's row count, if it was recorded."""
    return value._rows


def rows_of(value: DistributedValue) -> tuple[int, ...] | None:
    """Each replica's row count, or `None` if every replica holds the whole array."""
    array = value.array
    if value._rows is not None or not array.ndim:
        return value._rows
    if isinstance(array, jax.core.Tracer):
        raise Error(
            "Under jit it is not known whether this array is split over the replicas or the same "
            "on each.\nReduce or gather it along axis 0, use its `array`, or move jit inside run."
        )
    part = array.sharding.shard_shape(array.shape)[0]
    return None if part == len(array) else (part,) * (len(array) // part)


def layout_for(rows: Sequence[int], mesh: Mesh) -> NamedSharding:
    """JAX splits an array only into equal parts, so one with unequal parts is kept whole."""
    return NamedSharding(mesh, P(AXIS)) if len(set(rows)) == 1 else replicated(mesh)


def split_rows(array: jax.Array | np.ndarray, mesh: Mesh) -> DistributedValue:
    """Deal out an array's rows as evenly as can be. Earlier replicas get the spare ones."""
    each, spare = divmod(len(array), mesh.size)
    rows = tuple(each + (i < spare) for i in range(mesh.size))
    return DistributedValue(place(array, layout_for(rows, mesh)), _rows=rows)


def join(parts: Sequence[ArrayLike], mesh: Mesh) -> DistributedValue:
    """One value from each replica's part."""
    arrays: list[jax.Array | np.ndarray] = [
        part if isinstance(part, jax.Array) else np.asarray(part) for part in parts
    ]
    if not all(map(is_array, arrays)):
        raise TypeError(f"Each replica's value must be a number or an array, not {parts!r}.")
    if all(isinstance(part, int | float) for part in parts):
        arrays = list(np.asarray(parts))
    if len({(array.ndim, array.shape[1:]) for array in arrays}) > 1:
        raise Error(
            f"The replicas' values have the shapes {', '.join(str(a.shape) for a in arrays)}. "
            "They are joined along rows, so make all axes but the first agree."
        )
    check_alike([jax.ShapeDtypeStruct((), _dtype(array)) for array in arrays], "replicas' values")
    scalars = not arrays[0].ndim
    if is_key(arrays[0]):
        keys = map(local_copy, cast(list[jax.Array], arrays))
        whole: jax.Array | np.ndarray = jax.numpy.concatenate(
            [key[None] if scalars else key for key in keys]
        )
    else:
        whole = np.concatenate([np.atleast_1d(array) for array in arrays])
    rows = tuple(1 if scalars else len(array) for array in arrays)
    return DistributedValue(place(whole, layout_for(rows, mesh)), _rows=rows, _scalars=scalars)


def _dtype(array: jax.Array | np.ndarray) -> DTypeLike:
    return array.dtype if is_key(array) else jax.dtypes.canonicalize_dtype(array.dtype)
