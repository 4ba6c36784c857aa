"""A trace's constants: the weights that it loaded, and digests of all that it closed over."""

from collections.abc import Callable

import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir.extract import prune
from meshwright.ir.graph import Graph, Value
from meshwright.sharding.digests import added, digest
from meshwright.sharding.placement import is_key
from meshwright.variables.abstract_model import AbstractModel


def loaded_weights(model: AbstractModel) -> dict[str, str]:
    """For each variable that `init` makes from arrays that it did not compute, their digest.

    Seeds and scalars are left out: a run keeps its own seed, and the scalars inside an initializer
    change with JAX's version.
    """
    outputs = set(model.graph.outputs)

    def counts(value: Value) -> bool:
        seed = is_key(value) or value.dtype == np.uint32
        return bool(value.ndim) and not seed and (is_inexact(value) or value in outputs)

    pairs = zip(model.shapes, constant_digests(model.graph, counts), strict=True)
    return {path: found for path, found in pairs if found is not None}


def constant_digests(
    graph: Graph, counts: Callable[[Value], bool] = lambda value: True
) -> list[str | None]:
    """For each output, a digest of the constants that reach it and count, if there are any."""
    graph = prune(graph)
    found: dict[Value, int | None] = {}

    def of(value: Value) -> int | None:
        if value.constant and value not in found:
            found[value] = digest(value.data) if counts(value) else None
        return found.get(value)

    for op in graph.ops:
        read = [*op.inputs, *(value for body in op.bodies for value in body.constants())]
        if digests := {each for each in map(of, read) if each is not None}:
            found.update(dict.fromkeys(op.outputs, added(digests)))
    return [None if each is None else f"{each:016x}" for each in map(of, graph.outputs)]
