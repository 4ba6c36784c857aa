"""Rewriting an operation's shape parameters for another number of rows or layers.

A rule takes the operation and its copy on the new values, and gives the parameters that change.
"""

from collections.abc import Callable
from typing import Any

from meshwright.ir.graph import Op

Params = dict[str, Any]


def output_shape(key: str) -> Callable[[Op, Op], Params]:
    return lambda old, new: {key: new.outputs[0].shape}


def for_each_key(old: Op, new: Op) -> Params:
    return {"shape": new.outputs[0].shape[new.inputs[0].ndim :]}


def in_proportion(old: Op, new: Op) -> Params:
    sizes = list(zip(old.inputs[0].shape, new.inputs[0].shape, strict=True))
    return {
        key: tuple(
            at if before == after else at * after // before
            for at, (before, after) in zip(old.params[key], sizes, strict=True)
        )
        for key in ("start_indices", "limit_indices")
    }


def windows(old: Op, new: Op) -> Params:
    triples = zip(old.params["slice_sizes"], old.inputs[0].shape, new.inputs[0].shape, strict=True)
    return {"slice_sizes": tuple(after if n == before else n for n, before, after in triples)}


def parts(old: Op, new: Op) -> Params:
    return {"sizes": tuple(value.shape[old.params["axis"]] for value in new.outputs)}


def steps(old: Op, new: Op) -> Params:
    stacked = new.outputs[old.params["carry"] :]
    return {"length": int(stacked[0].shape[0])} if stacked else {}


def repeats(old: Op, new: Op) -> Params:
    triples = zip(old.params["reps"], new.inputs[0].shape, new.outputs[0].shape, strict=True)
    return {"reps": tuple(after // before if before else n for n, before, after in triples)}


def result_types(old: Op, new: Op) -> Params:
    pairs = zip(old.params["result_avals"], new.outputs, strict=True)
    return {"result_avals": tuple(aval.update(shape=value.shape) for aval, value in pairs)}
