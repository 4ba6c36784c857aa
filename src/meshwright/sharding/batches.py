"""A batch's structure and row dims: checking them, and sharding the rows over the data axis."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from meshwright.errors import Error
from meshwright.sharding.axes import CONTEXT, ROWS
from meshwright.sharding.layouts import spec_of, trimmed
from meshwright.sharding.lazy import LazyRows
from meshwright.sharding.patterns import select
from meshwright.sharding.placement import is_key
from meshwright.spec import Spec


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a batch. `row_axis` is `None` if it reaches every micro-batch whole."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    row_axis: int | None
    weak: bool = False

    def with_rows(self, rows: int) -> "Leaf":
        shape = tuple(rows if i == self.row_axis else n for i, n in enumerate(self.shape))
        return dataclasses.replace(self, shape=shape)

    def layout(self, mesh: Mesh, sequence_dim: int | None = None) -> NamedSharding:
        """Its rows and its sequence are each split if their devices divide them."""
        roles = {sequence_dim: CONTEXT, self.row_axis: ROWS}
        split = [
            roles[dim].on(mesh).names if dim in roles and size % roles[dim].size(mesh) == 0 else ()
            for dim, size in enumerate(self.shape)
        ]
        return NamedSharding(mesh, trimmed(spec_of(split)))


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """A batch without its data. Batches of equal shape run the same compiled program."""

    structure: Any
    leaves: tuple[Leaf, ...]
    rows: int

    def with_rows(self, rows: int) -> "BatchShape":
        return BatchShape(self.structure, tuple(leaf.with_rows(rows) for leaf in self.leaves), rows)

    @property
    def token_ids(self) -> Leaf | None:
        """The first table of integers that has rows."""
        tables = (x for x in self.leaves if x.row_axis is not None and len(x.shape) == 2)
        return next((x for x in tables if jnp.issubdtype(x.dtype, np.integer)), None)

    def differences(self, other: "BatchShape") -> str:
        """In words, how this differs from `other` in more than its rows. Empty if it does not."""
        mine = {leaf.path: leaf for leaf in self.leaves}
        found = []
        for leaf in other.with_rows(self.rows).leaves:
            if (own := mine.get(leaf.path)) is None:
                found.append(f"lacks '{leaf.path}'")
            elif (own.shape, own.dtype) != (leaf.shape, leaf.dtype):
                kinds = (f"{x.dtype}{list(x.shape)}" for x in (own, leaf))
                name = f"has '{leaf.path}' as" if leaf.path else "is"
                found.append(f"{name} {', not '.join(kinds)}")
        return "; it ".join(found)

    def unflatten(self, arrays: Sequence[object]) -> Any:
        return self.structure.unflatten(arrays)


def is_iterable(batches: object) -> bool:
    """Whether a `for` loop could get batches from it. A dictionary is one batch."""
    loops = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    return loops and not isinstance(batches, Mapping | str)


def read_batch(
    batch: Any, row_axis: int, shared: Sequence[str], like: BatchShape | None = None
) -> tuple[BatchShape, list[Any]]:
    """Check a batch, and return its shape and leaves.

    `like` is the task's example, which says what is shared. Only the example may hold `Spec`s.
    """
    flat, structure = jax.tree.flatten_with_path(batch)
    paths = [jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in flat]
    if like is None:
        whole = select(shared, paths, "shared")
    else:
        whole = {leaf.path for leaf in like.leaves if leaf.row_axis is None and leaf.shape}
    arrays = [_as_array(p, leaf, like is None) for p, (_, leaf) in zip(paths, flat, strict=True)]
    leaves = tuple(
        _leaf(path, array, None if path in whole else row_axis)
        for path, array in zip(paths, arrays, strict=True)
    )
    return BatchShape(structure, leaves, _count_rows(leaves, row_axis)), arrays


def _name(path: str) -> str:
    return f"The batch's '{path}'" if path else "The batch"


def _as_array(path: str, leaf: Any, example: bool) -> Any:
    if isinstance(leaf, Spec | jax.ShapeDtypeStruct):
        if not example:
            raise TypeError(f"{_name(path)} is a shape without data. Pass an array.")
        if not all(isinstance(size, int) for size in leaf.shape):
            raise Error(
                f"{_name(path)} has the shape {leaf.shape}. A task needs numbers there; "
                "only mw.analyze takes symbols."
            )
        return leaf
    if isinstance(leaf, jax.Array | LazyRows) or type(leaf) in (int, float):
        return leaf
    if isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__"):
        array = np.asarray(leaf)
        if array.dtype.kind not in "OSUMm":
            return array
    if dataclasses.is_dataclass(leaf):
        raise TypeError(
            f"{_name(path)} holds a {type(leaf).__name__}, which JAX cannot look into. Use a "
            "dictionary, or decorate the class with jax.tree_util.register_dataclass."
        )
    raise TypeError(
        f"{_name(path)} holds {getattr(leaf, 'dtype', type(leaf).__name__)}, not numbers. "
        "Convert it to a numeric array, or leave it out of the batch."
    )


def _leaf(path: str, array: Any, row_axis: int | None) -> Leaf:
    if type(array) in (int, float):
        return Leaf(path, (), jax.dtypes.canonicalize_dtype(type(array)), None, weak=True)
    shape = tuple(array.shape)
    dtype = array.dtype if is_key(array) else jax.dtypes.canonicalize_dtype(array.dtype)
    if row_axis is None or not shape:
        return Leaf(path, shape, dtype, None)
    if not -len(shape) <= row_axis < len(shape):
        raise Error(
            f"{_name(path)} has the shape {shape}, so no rows on axis {row_axis}. "
            f"Change row_axis, or add '{path}' to shared if it has no rows."
        )
    return Leaf(path, shape, dtype, row_axis % len(shape))


def _count_rows(leaves: Sequence[Leaf], row_axis: int) -> int:
    counts = {leaf.path: leaf.shape[leaf.row_axis] for leaf in leaves if leaf.row_axis is not None}
    if not counts:
        raise Error(
            "The batch is empty: it holds no array with rows. Pass at least one NumPy or JAX "
            "array that is not shared (a Python list counts as separate scalars)."
        )
    (first, rows), *others = counts.items()
    for path, count in others:
        if count != rows:
            raise Error(
                f"The batch's arrays disagree on axis {row_axis}: '{first}' has {rows} rows and "
                f"'{path}' has {count}.\nGive them the same number of rows, or list an array "
                "that has no rows in Task(shared=...)."
            )
    if rows == 0:
        raise Error(f"The batch is empty: '{first}' has 0 rows. Give it at least one row.")
    return rows
