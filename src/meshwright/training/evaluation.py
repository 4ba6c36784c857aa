"""Evaluating a data set, with the result that its batches would have as one."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.distributed import watchdog
from meshwright.errors import Error
from meshwright.ir.interpreter import Interpreter
from meshwright.parallel.data.pooling import Pooling, pooling
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.placement import to_host
from meshwright.training.feed import BatchArray, Incoming, is_global
from meshwright.training.job import Job
from meshwright.training.lockstep import Lockstep
from meshwright.training.result import Result

Read = tuple[BatchShape, list[BatchArray]]

# Cached because the job knows a compiled program by its `BatchAnalysis`.
_pooling = functools.lru_cache(maxsize=16)(pooling)


def is_data_set(job: Job, data: Any) -> bool:
    """Whether `data` is an iterable of batches, and not one batch."""
    example = job.task.example.structure
    if not jax.tree_util.is_tree_node(type(data)):
        return (
            isinstance(data, Iterable) and not isinstance(data, str) and not hasattr(data, "shape")
        )
    if not isinstance(data, list | tuple) or jax.tree.structure(data) == example:
        return False
    return all(jax.tree.structure(item) == example for item in data[:1])


def evaluate_all(job: Job, batches: Iterable[Any]) -> Result:
    """Evaluate every batch. Only their sums, and the arrays in `aux` with rows, are kept."""
    with job.evaluating():
        return _evaluate_all(job, _agreed(job, batches))


def _agreed(job: Job, batches: Iterable[Any]) -> Iterator[Read]:
    """The batches, checked. What fails on one process is raised on all."""
    source = (job.task.read(batch) for batch in batches)

    def fetch() -> tuple[Incoming, Read] | None:
        with watchdog.watching("the data to evaluate"):
            read = next(source, None)
        if read is None:
            return None
        job.check(read[0], training=False)
        return Incoming.unplaced(job.engine, *read), read

    lockstep = Lockstep(fetch)
    yield from (read for _, read in lockstep)
    if (failure := lockstep.outcome()) is not None:
        raise failure


def _evaluate_all(job: Job, rest: Iterator[Read]) -> Result:
    if (first := next(rest, None)) is None:
        raise Error("The data set is empty. Give at least one batch to evaluate.")
    read = itertools.chain([first], rest)
    if _pooling_for(job, first[0]) is not None:
        return _pooled(job, read)
    everything = list(read)
    if len({shape.with_rows(1) for shape, _ in everything}) == 1:
        return _joined(job, everything)
    raise Error(
        "These batches differ in more than their rows, and the loss is no function of plain sums "
        "over rows, so they have no joint value.\nPad them to one shape, or evaluate each alone."
    )


def _pooling_for(job: Job, shape: BatchShape) -> Pooling | None:
    return _pooling(job.task.analysis(shape.with_rows(max(shape.rows, 2)), False))


def _pooled(job: Job, batches: Iterable[Read]) -> Result:
    shares, sizes, rows, first = [], [], 0, None
    for number, (shape, leaves) in enumerate(batches):
        how = _pooling_for(job, shape)
        first = first or how
        if how is None or first is None or how.signature != first.signature:
            raise Error(
                f"The loss is another program for the batch after {rows} rows than for the first, "
                "so they have no joint value. Evaluate the two kinds of batch separately."
            )
        # A trace of one row shows nothing about rows, so it runs twice and counts half.
        times = 2 if shape.rows == 1 else 1
        placed = job.engine.place(
            *(_join([(shape, leaves)] * 2) if times == 2 else (shape, leaves))
        )
        _, *values = job.derived(how.analysis, placed, number)
        shares.append([_share(*pair, times) for pair in zip(values, how.kinds, strict=True)])
        sizes.append([np.asarray(v.data, np.float64) ** power / times for v, power in how.sizes])
        rows += shape.rows
        aux_tree = job.task.loss_graph(placed.shape, False).aux_tree
    assert first is not None
    pooled = [_pool(kind, each) for kind, *each in zip(first.kinds, *shares, strict=True)]
    pooled += [sum(each) ** power for (_, power), *each in zip(first.sizes, *sizes, strict=True)]
    typed = [jnp.asarray(x, v.dtype) for x, v in zip(pooled, first.tail.inputs, strict=True)]
    loss, *aux = map(jnp.asarray, Interpreter()(first.tail, typed))
    return Result(loss, aux_tree(aux), None, rows)


def _share(value: jax.Array, kind: str | int, times: int) -> np.ndarray:
    array = np.asarray(value)
    if kind == "sum":
        return np.asarray(array.astype(np.result_type(array.dtype, np.float64)) / times)
    return array if isinstance(kind, str) else np.split(array, times, kind)[0]


def _pool(kind: str | int, shares: Sequence[np.ndarray]) -> np.ndarray:
    if kind == "same":
        # Batches of other shapes run other programs, which may round a weight penalty differently.
        if not all(np.allclose(x, shares[0], 1e-5, 0, equal_nan=True) for x in shares[1:]):
            raise Error(
                "The loss or aux uses a value without rows, such as a scalar in the batch, that "
                "differs between batches, so they have no joint value. Evaluate each alone."
            )
        return shares[0]
    odd = [share.shape for share in shares if _apart(share, kind) != _apart(shares[0], kind)]
    if odd:
        raise Error(
            f"An array in the loss has the shape {shares[0].shape} for one batch and {odd[0]} for "
            "another, so they cannot be joined. Pad the batches, or leave it out of aux."
        )
    return getattr(np, kind)(shares, 0) if isinstance(kind, str) else np.concatenate(shares, kind)


def _apart(share: np.ndarray, kind: str | int) -> list[int]:
    return [size for dim, size in enumerate(share.shape) if dim != kind]


def _joined(job: Job, batches: Sequence[Read]) -> Result:
    """Run the batches as one, in as many micro-batches as they would have had between them."""
    shape, leaves = _join(batches)
    if len(batches) > 1 and (reason := job.task.analysis(shape, False).reason):
        warnings.warn(
            f"The rows interact: {reason}. The data set's loss is the row-weighted mean of its "
            "batches' losses.",
            stacklevel=5,
        )
        return _averaged(job, batches)
    return job.evaluate(job.engine.place(shape, leaves), job.plan.microbatches * len(batches))


def _averaged(job: Job, batches: Sequence[Read]) -> Result:
    results = [job.evaluate(job.engine.place(*each), number=i) for i, each in enumerate(batches)]
    weights = [result.rows for result in results]
    analysis = job.task.analysis(batches[0][0].with_rows(max(weights[0], 2)), False)
    pairs = zip(analysis.whole.aux, (analysis.other or analysis.whole).aux, strict=True)
    dims = [[i for i, n in enumerate(a.shape) if n != b.shape[i]] for a, b in pairs]
    numbers = ([x for x in jax.tree.leaves(r.aux) if isinstance(x, jax.Array)] for r in results)
    aux = [
        jnp.concatenate(each, found[0]) if found else jnp.asarray(np.average(each, 0, weights))
        for found, *each in zip(dims, *numbers, strict=True)
    ]
    loss = np.average([float(result.loss) for result in results], weights=weights)
    return Result(jnp.asarray(loss), analysis.whole.aux_tree(aux), None, sum(weights))


def _join(batches: Sequence[Read]) -> Read:
    shape, columns = batches[0][0], zip(*(leaves for _, leaves in batches), strict=True)
    joined = []
    for leaf, column in zip(shape.leaves, columns, strict=True):
        each = [to_host(array) if is_global(array) else array for array in column]
        if leaf.row_axis is None and not all(np.array_equal(each[0], x) for x in each[1:]):
            raise Error(
                f"The shared '{leaf.path}' differs between batches, so they have no joint value. "
                "Evaluate each alone."
            )
        joined.append(each[0] if leaf.row_axis is None else np.concatenate(each, leaf.row_axis))
    return shape.with_rows(sum(part.rows for part, _ in batches)), joined
