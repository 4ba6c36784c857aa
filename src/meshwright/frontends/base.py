"""What every front end provides."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshwright.errors import Error

Arrays = Mapping[str, Any]
T = TypeVar("T")
Constraint = Callable[[jax.Array], jax.Array]
Review = Callable[[Collection[str], Collection[str]], None]
"""Given the paths that a training loss wrote and the frozen ones, warns or raises of misuse."""


class Frame(Protocol):
    """Everything about a model except its arrays."""

    def build(self, arrays: Arrays) -> Any:
        """A new model of the user's own type that holds these arrays."""

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        """Run `fn(model)` as a pure function: its result, and the arrays as it leaves them.

        `trained` holds the paths of the variables that the optimizer updates.
        """

    def tree(self, trained: Arrays) -> Any:
        """These leaves in the tree that the framework's own loop gives an optimizer."""


@dataclasses.dataclass(frozen=True)
class Parts:
    """A model taken apart. A variable that is used in several places has one path."""

    frame: Frame
    arrays: Arrays
    trainable: frozenset[str]
    layouts: Mapping[str, PartitionSpec] = dataclasses.field(default_factory=dict)
    """The layouts that are written on the model's layers."""
    annotations: Mapping[str, PartitionSpec] = dataclasses.field(default_factory=dict)
    """The framework's own sharding annotations, whose axes may be those of another mesh."""
    review: Review = lambda written, frozen: None
    overwritten: frozenset[str] = frozenset()
    """The parameters whose "gradient" is their next value, as float8's scales are."""
    constraints: Mapping[str, Constraint] = dataclasses.field(default_factory=dict)
    """By path, the projection that follows each update of a parameter."""


def is_array(leaf: Any) -> bool:
    """Whether a leaf is a numeric array, traced or not."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array)


def wide(dtype: Any) -> Any:
    """The type in which values of `dtype` are added up."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def is_inexact(array: Any) -> bool:
    """Whether an array, or its description, has a type that can have a gradient."""
    return bool(jnp.issubdtype(array.dtype, np.inexact))


def path_of(keys: Iterable[Any]) -> str:
    """Join a pytree's key path with slashes."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def check_unique(paths: Sequence[str]) -> None:
    """Raise if two variables would get the same path."""
    if len(set(paths)) < len(paths):
        repeated = next(path for path in paths if paths.count(path) > 1)
        raise Error(f"Two variables have the path '{repeated}'. Rename one of their keys.")
