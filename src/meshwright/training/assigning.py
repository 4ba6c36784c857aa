"""Replacing a trainer's variables, which `Trainer.assign` does and nothing else may."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshwright.distributed.agreement import require_same
from meshwright.errors import Error, nearest
from meshwright.frontends.base import is_array
from meshwright.sharding.digests import digest
from meshwright.sharding.placement import is_key, place
from meshwright.training.job import Job


@jax.tree_util.register_pytree_with_keys_class
class ReadOnly(Mapping[str, jax.Array]):
    """Arrays by path. Mapping over it as a pytree gives a dictionary."""

    def __init__(self, arrays: Mapping[str, jax.Array]) -> None:
        self._arrays = arrays

    def __getitem__(self, path: str) -> jax.Array:
        return self._arrays[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __contains__(self, path: object) -> bool:
        return path in self._arrays

    def __repr__(self) -> str:
        return repr(self._arrays)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A trainer's variables and optimizer state are read-only. To replace a variable, call "
            "trainer.assign({path: array})."
        )

    __setitem__ = __delitem__ = update = _refuse

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], tuple[str, ...]]:
        paths = tuple(sorted(self))
        return [(jax.tree_util.DictKey(path), self[path]) for path in paths], paths

    @classmethod
    def tree_unflatten(
        cls, paths: tuple[str, ...], leaves: Iterable[jax.Array]
    ) -> dict[str, jax.Array]:
        return dict(zip(paths, leaves, strict=True))


def assign(job: Job, arrays: Mapping[str, ArrayLike]) -> None:
    """Check all the arrays, and only then replace any."""
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"assign takes a dictionary of arrays by path, not {type(arrays).__name__}."
        )
    shapes = job.task.abstract_model.shapes
    checked = {path: _checked(path, arrays[path], shapes) for path in sorted(arrays, key=str)}
    digests = {path: f"{digest(array):016x}" for path, array in checked.items()}
    require_same(
        {f"the value for '{path}'": f"the digest {each}" for path, each in digests.items()},
        "Every process must assign the same whole arrays.",
    )
    for portion, old in job.engine.portions().items():
        if portion.kind == "variables" and (new := checked.get(portion.path)) is not None:
            if new.shape != old.shape:  # A stage holds only some layers of a stack.
                layers = slice(portion.start, portion.start + old.shape[portion.dim])
                new = new[(slice(None),) * portion.dim + (layers,)]
            job.engine.replace(portion, place(new, old.sharding))
    job.with_start(digests)


def _checked(
    path: str, value: ArrayLike, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> jax.Array | np.ndarray:
    if path not in shapes:
        raise Error(
            f"The model has no variable '{path}'. The nearest are {nearest(str(path), shapes)}."
        )
    array, like = value if isinstance(value, jax.Array) else np.asarray(value), shapes[path]
    if not is_array(array) or not _converts(array, like):
        raise TypeError(
            f"'{path}' holds {like.dtype}, and cannot take {array.dtype}. Convert the array first."
        )
    if array.shape != like.shape:
        raise Error(
            f"'{path}' has the shape {like.shape}, and the array for it {array.shape}. "
            "Give a whole array of the variable's shape."
        )
    return array if array.dtype == like.dtype else array.astype(like.dtype)


def _converts(array: jax.Array | np.ndarray, like: jax.ShapeDtypeStruct) -> bool:
    """Whether converting can do no more than round."""
    if is_key(array) or is_key(like):
        return bool(array.dtype == like.dtype)
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    given, kept = (
        next(i for i, kind in enumerate(kinds) if jnp.issubdtype(x.dtype, kind))
        for x in (array, like)
    )
    return given <= kept
