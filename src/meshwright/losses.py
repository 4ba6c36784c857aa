"""Tracing a user's loss into a graph, and saying what is wrong with one that cannot be traced."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.errors import Error, listing
from meshwright.frontends.base import Arrays, is_array, is_inexact
from meshwright.frontends.layers import normalizers_of
from meshwright.ir.extract import extract
from meshwright.ir.graph import Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.marks import is_within
from meshwright.ir.precision.tracing import trace_mixed
from meshwright.ir.running_sums import without_running_sums
from meshwright.sharding.batches import BatchShape
from meshwright.variables.abstract_model import AbstractModel, first_line


def trace_loss(
    call: Callable[[Any, Any, Any, bool], Any],
    model: AbstractModel,
    trained: tuple[str, ...],
    frozen: Collection[str],
    batch: BatchShape,
    training: bool,
    dtype: Any,
) -> LossGraph:
    """The graph of `call(model, batch, key, training)`, computed in `dtype` unless that is None."""
    paths = tuple(model.shapes)
    state = [path for path in paths if path not in model.trainable]
    aux_trees: list[AuxTree] = []
    assigned: list[str] = []

    def pure(*args: Any) -> list[Any]:
        key, data = args[len(paths)], batch.unflatten(list(args[len(paths) + 1 :]))
        arrays = dict(zip(paths, args, strict=False))
        result, after = model.frame.call(
            arrays, lambda built: call(built, data, key, training), training, trained
        )
        if training:
            model.review(after, frozen)
            assigned[:] = _assigned(model, arrays, after)
        loss, aux = _loss_and_aux(result)
        aux_trees.append(AuxTree.of(aux))
        updated = [_same_type(p, after.get(p, arrays[p]), arrays[p]) for p in state]
        pairs = [array for path in assigned for array in (arrays[path], after[path])]
        return [*pairs, loss, *filter(_is_number, jax.tree.leaves(aux)), *updated]

    inputs = [*model.shapes.values(), jax.eval_shape(jax.random.key, 0), *batch.leaves]
    parameters = model.trainable - model.overwritten
    graph = trace_mixed(pure, inputs, dtype, paths, parameters, trained, state=len(state))
    # Only the graph shows whether a parameter came back from a transformation as it went in.
    pairs = zip(assigned, graph.outputs[::2], graph.outputs[1::2], strict=False)
    _warn_of_writes([path for path, old, new in pairs if new is not old])
    graph = dataclasses.replace(graph, outputs=graph.outputs[2 * len(assigned) :])
    graph = without_running_sums(graph)
    before = dict(zip(paths, graph.inputs, strict=False))
    results = len(graph.outputs) - len(state)
    changed: dict[str, Value] = {
        path: value
        for path, value in zip(state, graph.outputs[results:], strict=True)
        if value is not before[path]
    }
    outputs = [*graph.outputs[:results], *changed.values()]
    graph = extract(graph, graph.inputs, outputs, effects=True)
    return LossGraph(
        graph,
        paths,
        model.trainable,
        trained,
        tuple(changed),
        batch,
        aux_trees[-1],
        model.overwritten,
    )


def _assigned(model: AbstractModel, before: Arrays, after: Arrays) -> list[str]:
    """The parameters that a call replaced, but for those that a layer normalises in place."""
    paths = [p for p in before if p in model.trainable and after.get(p, before[p]) is not before[p]]
    layers = normalizers_of(model.frame.build(before)) if paths else []
    return [p for p in paths if not any(is_within(p, layer) for layer in layers)]


def _warn_of_writes(lost: list[str]) -> None:
    if lost:
        warnings.warn(
            f"The loss assigns to the parameter{'s' * (len(lost) > 1)} {listing(lost)}. That "
            "holds only within the call: the optimizer updates the value from before.\nTo "
            "constrain a parameter, project it in the optimizer, as optax.keep_params_nonnegative "
            "does. To keep what the loss writes, make the variable state, not a parameter.",
            stacklevel=1,
        )


@contextlib.contextmanager
def explaining(batch: BatchShape, example: BatchShape) -> Iterator[None]:
    """Say why the loss failed, if it is for needing values or for an unusual batch."""
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise Error(
            f"The loss cannot be traced, as under jax.jit: {error}\n"
            "Use jax.numpy and jax.lax on arrays, in place of Python's if, float() or NumPy."
        ) from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        if isinstance(error, Error) or not (unlike := batch.differences(example)):
            raise
        raise Error(
            f"The loss fails for this batch: {type(error).__name__}: {first_line(error)}\n"
            f"It {unlike}. Make it like the task's example."
        ) from error


@dataclasses.dataclass(frozen=True)
class AuxTree:
    """The structure of `aux`, and its leaves that are not numbers."""

    structure: Any
    static: dict[int, Any]

    @classmethod
    def of(cls, aux: Any) -> "AuxTree":
        leaves, structure = jax.tree.flatten(aux)
        return cls(structure, {i: leaf for i, leaf in enumerate(leaves) if not _is_number(leaf)})

    def __call__(self, arrays: Iterable[Any]) -> Any:
        rest, count = iter(arrays), self.structure.num_leaves
        leaves = [self.static[i] if i in self.static else next(rest) for i in range(count)]
        return self.structure.unflatten(leaves)


def _is_number(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float)


def _loss_and_aux(result: Any) -> tuple[Any, Any]:
    loss, aux = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not _is_number(loss):
        raise Error(
            f"The loss must be a scalar, and it is a {type(loss).__name__}. "
            "Return a scalar, or the pair (scalar, aux)."
        )
    loss = jnp.asarray(loss)
    if loss.shape:
        raise Error(
            f"The loss must be a scalar, and it has the shape {loss.shape}. "
            "Reduce it, for example with .mean(), and return anything else as (scalar, aux)."
        )
    if not is_inexact(loss):
        raise Error(f"The loss has the type {loss.dtype}, which has no gradient. Return a float.")
    return loss, aux


def _same_type(path: str, new: Any, old: Any) -> Any:
    if new is old:
        return old
    if jnp.shape(new) != old.shape:
        raise Error(
            f"The loss changes the shape of '{path}' from {old.shape} to {jnp.shape(new)}. "
            "State must keep its shape: return a value that has rows in aux instead."
        )
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)
