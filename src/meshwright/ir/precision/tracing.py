"""Tracing a loss for mixed precision: parameters in the compute type, and data as it is."""

import collections
import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.frontends.attention import plain_attention
from meshwright.ir.graph import Graph, Value
from meshwright.ir.precision.policy import DType, Types, is_float, is_number, is_wider
from meshwright.ir.precision.retyping import Writer
from meshwright.ir.trace import Flat, trace


@plain_attention()
def trace_mixed(
    fn: Flat,
    inputs: Sequence[Any],
    dtype: DType | None,
    paths: Sequence[str],
    parameters: Collection[str],
    trained: Collection[str],
    *,
    state: int = 0,
) -> Graph:
    """The differentiable graph of `fn`, computed in `dtype` unless that is `None`.

    It takes the variables at `paths`, and then data. Its last `state` outputs keep their types.
    """
    if dtype is None:
        return trace(fn, inputs, differentiable=True)
    given = [Value.like(x) for x in inputs]
    wide = jnp.promote_types(dtype, np.float32)

    def attempt(weights: DType, data: DType | None) -> Graph:
        """Trace with the rounded parameters and the data in these types. `None` is a weak type."""

        def cast(i: int, array: jax.Array) -> jax.Array:
            if not is_float(array) or given[i].weak:
                return array
            if i < len(paths):
                return array.astype(dtype).astype(weights) if paths[i] in parameters else array
            stays = is_wider(array, dtype) and (data is None or data != dtype)
            return array if stays else array.astype(dtype if data is None else data)

        abstract = [
            Value(x.shape, x.dtype, weak=True)
            if i >= len(paths) and data is None and is_wider(x, dtype)
            else x
            for i, x in enumerate(given)
        ]
        # Without a default, a precision in the graph is one that the model asked for.
        with jax.default_matmul_precision(None) if dtype.itemsize < 4 else contextlib.nullcontext():
            return trace(
                lambda *args: fn(*(cast(i, x) for i, x in enumerate(args))),
                abstract,
                differentiable=True,
            )

    def first_that_works() -> Graph:
        try:
            # Weak data gives way to the weights, so the model sees its activations in `dtype`.
            return attempt(dtype, None)
        except (TypeError, ValueError):
            # The functions of `lax` promote nothing: a convolution or a branch needs one type.
            for both in (wide, dtype):
                with contextlib.suppress(Exception):
                    return attempt(both, both)
            raise

    graph = first_that_works()
    # A frozen vector is a table, such as of frequencies or of the classes' weights.
    variables, learned = zip(paths, graph.inputs, strict=False), set(trained)
    weights = [v for p, v in variables if p in parameters and (p in learned or v.ndim > 1)]
    types = Types(graph, dtype, weights)
    numbers: dict[Value, Value] = {}
    if types.widens_numbers():
        with contextlib.suppress(Exception):  # This loss takes only 16 bits.
            numbers = _unrounded_numbers(graph, attempt(wide, wide), dtype)
    outputs = [
        jnp.promote_types(value.dtype, types.of(value)) if is_float(value) else value.dtype
        for value in graph.outputs[: len(graph.outputs) - state]
    ]
    outputs += [value.dtype for value in graph.outputs[len(outputs) :]]
    for value, original in zip(graph.inputs, given, strict=True):
        value.weak = original.weak
    return Writer(types, numbers).graph(graph, [value.dtype for value in graph.inputs], outputs)


def _unrounded_numbers(graph: Graph, wide: Graph, dtype: DType) -> dict[Value, Value]:
    """For the numbers that JAX rounded as it traced `graph`, those of the same loss in float32.

    In `prediction - target + 1001` it writes 1000, as it takes the difference for bfloat16.
    """

    def numbers(graph: Graph) -> dict[tuple[str, bytes], list[Value]]:
        found = collections.defaultdict(list)
        for op in graph.walk():
            for value in filter(is_number, op.inputs):
                with np.errstate(over="ignore"):
                    found[op.name, np.asarray(value.data).astype(dtype).tobytes()].append(value)
        return found

    rounded, true = numbers(graph), numbers(wide)
    alike = (key for key in rounded if len(rounded[key]) == len(true[key]))
    return {a: b for key in alike for a, b in zip(rounded[key], true[key], strict=True)}
