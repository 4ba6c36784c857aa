"""Rewriting an operation's shape parameters for another number of rows or layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from meshwright.ir.graph import Op, Value


def resized(op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
    """`op` on values that are longer or shorter than its own."""
    new = op.replace(inputs=tuple(inputs), outputs=tuple(outputs))
    sizes = {key: size(op, new) for key, size in _SIZES.get(op.name, {}).items()}
    return new.replace(params={**op.params, **sizes}) if sizes else new


def _output_shape(old: Op, new: Op) -> tuple[int, ...]:
    return new.outputs[0].shape


def _shape_for_each_key(old: Op, new: Op) -> tuple[int, ...]:
    return new.outputs[0].shape[new.inputs[0].ndim :]


def _in_proportion(*keys: str) -> dict[str, Callable[[Op, Op], Any]]:
    """Parameters that hold a place along each dim of the first input."""

    def places(key: str, old: Op, new: Op) -> tuple[int, ...]:
        triples = zip(old.params[key], old.inputs[0].shape, new.inputs[0].shape, strict=True)
        return tuple(
            at if before == after else at * after // before for at, before, after in triples
        )

    return {key: functools.partial(places, key) for key in keys}


def _windows(old: Op, new: Op) -> tuple[int, ...]:
    triples = zip(old.params["slice_sizes"], old.inputs[0].shape, new.inputs[0].shape, strict=True)
    return tuple(after if size == before else size for size, before, after in triples)


def _steps(old: Op, new: Op) -> int:
    stacked = new.outputs[old.params["carry"] :]
    return int(stacked[0].shape[0] if stacked else old.params["length"])


# The parameters that repeat a shape, and how to write them for the resized operation.
_SIZES: dict[str, dict[str, Callable[[Op, Op], Any]]] = {
    **{name: {"shape": _output_shape} for name in ("broadcast_in_dim", "iota", "empty")},
    **{name: {"shape": _shape_for_each_key} for name in ("random_bits", "random_split")},
    "dynamic_slice": {"slice_sizes": _output_shape},
    "gather": {"slice_sizes": _windows},
    "reshape": {"new_sizes": _output_shape},
    "scan": {"length": _steps},
    "slice": _in_proportion("start_indices", "limit_indices"),
    "split": {"sizes": lambda old, new: tuple(v.shape[old.params["axis"]] for v in new.outputs)},
}
