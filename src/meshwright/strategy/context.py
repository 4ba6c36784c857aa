"""The replica context: a replica's number and its collectives, inside `run`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.errors import Error
from meshwright.sharding.arrays import as_value
from meshwright.strategy.reductions import check_axis, operation
from meshwright.strategy.values import AXIS

GLOBAL_PROGRAM = (
    "needs replicas, but run calls the function once, as a global program over the whole batch."
    "\nUse plain sums and means there, or pass per_replica=True."
)


@dataclasses.dataclass(frozen=True)
class ValueContext:
    """What `distribute_values_from_function` passes to its function."""

    replica_id_in_sync_group: int
    num_replicas_in_sync: int


@dataclasses.dataclass(frozen=True)
class ReplicaContext:
    """The replica that a function in `run` is on. Collectives take any pytree."""

    num_replicas_in_sync: int
    per_replica: bool

    @property
    def replica_id_in_sync_group(self) -> jax.Array | int:
        """The replica's index, as a traced integer. In a global program it is 0."""
        return jax.lax.axis_index(AXIS) if self.per_replica else 0

    def all_reduce(self, op: str, value: Any) -> Any:
        """The sum or the mean of `value` over the replicas, on each of them."""
        self._check("all_reduce")
        collective: Any = {"sum": jax.lax.psum, "mean": jax.lax.pmean}[operation(op)]
        return _each(lambda array: collective(array, AXIS), value)

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """The replicas' values joined along `axis`, on each of them. Scalars are one row each."""
        self._check("all_gather")

        def gather(array: jax.Array) -> jax.Array:
            array = array if array.ndim else array[None]
            dim = check_axis(axis, array)
            joined: jax.Array = jax.lax.all_gather(array, AXIS, axis=dim, tiled=True)
            return joined

        return _each(gather, value)

    def _check(self, name: str) -> None:
        if not self.per_replica:
            raise Error(f"{name} {GLOBAL_PROGRAM}")


_current: contextvars.ContextVar[ReplicaContext] = contextvars.ContextVar("replica_context")


def get_replica_context() -> ReplicaContext:
    """The context of the `MirroredStrategy.run` that is calling this function."""
    if (context := _current.get(None)) is None:
        raise Error("There is no replica context here. Call this inside a function given to run.")
    return context


@contextlib.contextmanager
def entered(context: ReplicaContext) -> Iterator[None]:
    if _current.get(None) is not None:
        raise Error("run was called inside run. Call the inner function directly.")
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def _each(fn: Callable[[jax.Array], jax.Array], value: Any) -> Any:
    # A variable stands for its value. Inside a larger tree, such as gradients, it stays one.
    return jax.tree.map(lambda leaf: fn(jnp.asarray(leaf)), as_value(value))
