"""Rewriting a graph with the casts that the mixed-precision policy chose."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshwright.frontends.base import is_inexact
from meshwright.ir.bodies import carried, results, tests
from meshwright.ir.graph import Graph, Op, Scope, Value
from meshwright.ir.ops.table import record_of
from meshwright.ir.precision.policy import (
    CAST,
    HIGHEST,
    DType,
    Types,
    is_float,
    is_matmul,
    is_wider,
)
from meshwright.ir.trace import splice


class Writer:
    """Writes one graph with the chosen types, and a cast wherever they differ."""

    def __init__(self, types: Types, numbers: Mapping[Value, Value]) -> None:
        self._types, self._numbers = types, numbers
        self._ops: list[Op] = []
        self._new: dict[Value, Value] = {}
        self._casts: dict[tuple[Value, Any, tuple[Scope, ...]], Value] = {}

    def graph(self, graph: Graph, inputs: Sequence[Any], outputs: Sequence[Any]) -> Graph:
        """`graph`, taking and returning these types."""
        given = self._retyped(graph.inputs, inputs)
        for op in graph.ops:
            if op.bodies:
                self._nested(op)
            elif op.name == CAST and is_float(op.outputs[0]):
                self._written_cast(op)
            else:
                self._primitive(op)
        read = tuple(self._read(*pair, None) for pair in zip(graph.outputs, outputs, strict=True))
        return Graph(given, tuple(self._ops), read)

    def _written_cast(self, op: Op) -> None:
        (source,), (out,) = op.inputs, op.outputs
        source, dtype = self._new.get(source, source), self._types.of(out)
        if source.dtype == dtype and (dtype != out.dtype or source is not op.inputs[0]):
            self._new[out] = source
        else:
            self._add(op, [source.dtype], [dtype], params={**op.params, "new_dtype": dtype})

    def _primitive(self, op: Op) -> None:
        types, values = self._types, (*op.inputs, *op.outputs)
        traced = {value.dtype for value in values if is_float(value)}
        uniform = len(traced) == 1 or (len(traced) > 1 and is_matmul(op))
        changes: dict[str, Any] = {}
        if op in types.matmuls:
            inputs = [types.narrow if is_wider(v, types.narrow) else v.dtype for v in op.inputs]
            outputs = [op.outputs[0].dtype]
            if inputs != [value.dtype for value in op.inputs]:
                outputs = [types.narrow]
                changes["params"] = {**op.params, "preferred_element_type": types.narrow}
        elif op.name == CAST:
            inputs, outputs = [self._current(op.inputs[0])], [op.outputs[0].dtype]
        elif record_of(op).retypable and uniform and not any(map(_is_complex, values)):
            dtype = self._working_type(op)
            inputs, outputs = (
                [dtype if is_float(value) else value.dtype for value in side]
                for side in (op.inputs, op.outputs)
            )
        else:
            inputs, outputs = ([value.dtype for value in side] for side in (op.inputs, op.outputs))
        if is_matmul(op) and op not in types.matmuls and is_inexact(op.outputs[0]):
            # Accelerators would otherwise round its float32 operands.
            precise = {"preferred_element_type": outputs[0], "precision": HIGHEST}
            changes["params"] = {**op.params, **precise}
        self._add(op, inputs, outputs, **changes)
        for value in op.outputs:
            if self._current(value) != types.narrow == types.of(value):
                self._new[value] = self._read(value, types.narrow, op)

    def _working_type(self, op: Op) -> Any:
        """The type in which to run an operation. Its result may then be rounded."""
        floats = [value for value in op.inputs if is_float(value)]
        # A comparison has no result to follow. A sum with data may cancel, so it is rounded after.
        sums = op.name in ("add", "sub") or is_matmul(op)
        cancels = sums and not self._types.exact.isdisjoint(floats)
        found = [self._types.of(value) for value in op.outputs if is_float(value)]
        if cancels or not found:
            found += map(self._current, floats)
        return max(found, key=lambda dtype: dtype.itemsize)

    def _nested(self, op: Op) -> None:
        def write(body: Graph, inputs: Sequence[Any], outputs: Sequence[Any]) -> Graph:
            return Writer(self._types, self._numbers).graph(body, inputs, outputs)

        of = self._types.of
        inputs, outputs = list(map(self._current, op.inputs)), list(map(of, op.outputs))
        for i, position in enumerate(carried(op)):
            inputs[position] = outputs[i] = of(op.bodies[-1].inputs[position])
        if op.name == "custom":
            primal, forward, backward = op.bodies
            residuals = list(map(of, forward.outputs[len(outputs) :]))
            cotangents = [t for t, v in zip(outputs, op.outputs, strict=True) if is_inexact(v)]
            bodies = [
                write(primal, inputs, outputs),
                write(forward, inputs, [*outputs, *residuals]),
                write(backward, [*residuals, *cotangents], [inputs[i] for i in op.params["wrt"]]),
            ]
        else:
            taken = inputs[len(inputs) - len(op.bodies[0].inputs) :]
            bodies = [write(test, taken, [test.outputs[0].dtype]) for test in tests(op)]
            bodies += [write(body, taken, outputs) for body in results(op)]
        self._add(op, inputs, outputs, bodies=tuple(bodies))

    def _add(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Any], **changes: Any) -> None:
        read = tuple(self._read(*pair, op) for pair in zip(op.inputs, inputs, strict=True))
        made = self._retyped(op.outputs, outputs)
        self._ops.append(op.replace(inputs=read, outputs=made, **changes))

    def _retyped(self, values: Sequence[Value], dtypes: Sequence[Any]) -> tuple[Value, ...]:
        for value, dtype in zip(values, dtypes, strict=True):
            self._new[value] = value if value.dtype == dtype else Value(value.shape, dtype)
        return tuple(self._new[value] for value in values)

    def _current(self, value: Value) -> Any:
        return self._new.get(value, value).dtype

    def _read(self, value: Value, dtype: Any, reader: Op | None) -> Value:
        value = self._new.get(value, value)
        if value.dtype == dtype:
            return value
        if (number := self._numbers.get(value)) and number.dtype == dtype:
            return number
        key = (value, dtype, reader.scopes if reader else ())
        if key not in self._casts:
            self._casts[key] = result = Value(value.shape, dtype)
            cast = _cast_to(dtype).replace(inputs=(value,), outputs=(result,))
            if reader is not None:
                cast = cast.replace(scopes=reader.scopes, source=reader.source, calls=reader.calls)
            self._ops.append(cast)
        return self._casts[key]


@functools.cache
def _cast_to(dtype: DType) -> Op:
    (op,) = splice(lambda x: [x.astype(dtype)], [Value((), np.dtype("int32"))]).ops
    return op.replace(source=None, calls=())


def _is_complex(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.complexfloating))
