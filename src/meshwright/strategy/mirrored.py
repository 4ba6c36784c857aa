"""`MirroredStrategy`: synchronous data parallelism, with the variables on every device."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from meshwright.distributed import processes
from meshwright.errors import Error
from meshwright.frontends.base import path_of
from meshwright.sharding import meshes
from meshwright.sharding.arrays import as_value, is_list_of_numbers
from meshwright.sharding.batches import is_iterable, read_batch
from meshwright.sharding.placement import place, replicated
from meshwright.strategy import reductions
from meshwright.strategy.context import ValueContext
from meshwright.strategy.running import Call, is_unit, run_globally, run_per_replica
from meshwright.strategy.values import AXIS, DistributedValue, is_distributed, join, split_rows


class MirroredStrategy:
    """Data parallelism for a loop of your own, on a mesh with the one axis `"batch"`.

    `devices` is a list or a count; the default is every device of every process.

    >>> strategy = MirroredStrategy(2)
    >>> (batch,) = strategy.distribute_dataset([np.array([1.0, 2.0, 3.0, 10.0])])
    >>> float(strategy.reduce("mean", strategy.run(lambda x: 2 * x, (batch,)), axis=0))
    8.0
    """

    def __init__(self, devices: Sequence[Any] | int | None = None) -> None:
        _initialize_once()
        processes.settle()
        self._mesh = meshes.mesh(devices, **{AXIS: -1})

    @property
    def mesh(self) -> Mesh:
        """The replicas' devices. Make a model on it with `mw.variables.create`."""
        return self._mesh

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, in all processes."""
        return int(self._mesh.size)

    def distribute_dataset(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Split each global batch by rows. Every process passes the same batches."""
        if not is_iterable(batches):
            raise TypeError(
                f"batches must be an iterable of batches, not {type(batches).__name__}. "
                "Put a single batch in a list."
            )
        return _Dataset(batches, self._mesh)

    def distribute_values_from_function(self, fn: Callable[[ValueContext], Any]) -> Any:
        """Call `fn(context)` for each replica, and join what it returns along rows.

        A tuple or a dictionary gives one of distributed values; a list of numbers is an array.
        """
        count = self.num_replicas_in_sync
        results = [fn(ValueContext(i, count)) for i in range(count)]
        structures = {jax.tree.structure(result, _is_part) for result in results}
        if len(structures) > 1:
            raise Error(
                f"The function returns {' and '.join(sorted(map(str, structures)))}. "
                "Return the same structure for every replica."
            )
        return jax.tree.map(lambda *parts: join(parts, self._mesh), *results, is_leaf=_is_part)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        per_replica: bool = False,
    ) -> Any:
        """Call `fn`, and return the arrays in its result as distributed values.

        By default `fn` runs once and sees global arrays, as on one device. With `per_replica` it
        sees one replica's part, and `get_replica_context()` has a real id and collectives.
        `fn` is called at every `run`: for speed, pass one under `jax.jit` or `nnx.jit`.
        """
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple such as (batch,), not {type(args).__name__}.")
        arguments = {"args": tuple(args), "kwargs": dict(kwargs or {})}
        flat, structure = jax.tree.flatten_with_path(arguments, is_unit)
        for keys, leaf in flat:
            array = leaf.array if is_distributed(leaf) else leaf
            if isinstance(array, jax.Array | np.ndarray) and not self._holds(array):
                raise Error(
                    f"The array at '{path_of(keys)}' is not on the strategy's mesh.\nMake inputs "
                    "with distribute_dataset or distribute_values_from_function, and weights with "
                    "mw.variables.create(init, strategy.mesh)."
                )
        call = Call(fn, structure, [leaf for _, leaf in flat])
        return (run_per_replica if per_replica else run_globally)(call, self._mesh)

    def reduce(self, op: str, value: Any, axis: int | None = None) -> Any:
        """The `"sum"` or `"mean"` over the replicas, and also along `axis` of their parts.

        A replicated array is reduced only along `axis`. The result is replicated.
        """
        op = reductions.operation(op)

        def each(leaf: Any) -> Any:
            if (distributed := self._as_distributed(leaf)) is None:
                return reductions.reduce_plain(op, leaf, axis, self.num_replicas_in_sync)
            return reductions.reduce(op, distributed, axis, self._mesh)

        return _map(each, value)

    def gather(self, value: Any, axis: int = 0) -> Any:
        """The replicas' parts joined along `axis`, replicated. Other values are already whole."""

        def each(leaf: Any) -> Any:
            distributed = self._as_distributed(leaf)
            return leaf if distributed is None else reductions.gather(distributed, axis, self._mesh)

        return _map(each, value)

    def __repr__(self) -> str:
        return f"MirroredStrategy({self.num_replicas_in_sync} replicas)"

    def _holds(self, array: object) -> bool:
        if isinstance(array, jax.core.Tracer):
            return True
        return isinstance(array, jax.Array) and array.sharding.device_set == {*self._mesh.devices}

    def _as_distributed(self, leaf: Any) -> DistributedValue | None:
        if not is_distributed(leaf):
            return DistributedValue(leaf) if self._holds(leaf) else None
        if not self._holds(leaf.array):
            raise Error("This value is on another mesh. Use the strategy that made it.")
        value: DistributedValue = leaf
        return value


@dataclasses.dataclass(frozen=True)
class _Dataset:
    """Can be iterated as often as its batches can."""

    batches: Any
    mesh: Mesh

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            try:
                shape, arrays = read_batch(_lists_as_arrays(batch), 0, ())
            except Error as error:  # Its advice is about the settings of a `Task`.
                cause = str(error).partition(". ")[0].partition(".\n")[0]
                raise Error(
                    f"{cause}.\nGive each array the same number of rows, and at least one."
                ) from None
            yield shape.unflatten([self._distribute(array) for array in arrays])

    def __len__(self) -> int:
        return len(self.batches)

    def _distribute(self, array: jax.Array | np.ndarray) -> DistributedValue:
        if np.ndim(array):
            return split_rows(array, self.mesh)
        whole = array if isinstance(array, jax.Array) else np.asarray(array)
        return DistributedValue(place(whole, replicated(self.mesh)))


@functools.cache
def _initialize_once() -> None:
    processes.initialize()


def _is_part(node: Any) -> bool:
    return is_list_of_numbers(node) or (isinstance(node, list) and not node)


def _lists_as_arrays(batch: Any) -> Any:
    return jax.tree.map(
        lambda x: np.asarray(x) if is_list_of_numbers(x) else x, batch, is_leaf=is_list_of_numbers
    )


def _map(fn: Callable[[Any], Any], value: Any) -> Any:
    value = value if is_distributed(value) else as_value(value)
    return jax.tree.map(fn, value, is_leaf=lambda x: is_distributed(x) or is_list_of_numbers(x))
