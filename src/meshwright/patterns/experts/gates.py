"""Where a router's gates are live: anywhere else, both they and their derivatives are zero."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from meshwright.ir.graph import Op, Value
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.patterns.experts.surroundings import Surroundings, Written, ranked_size

# Zeros of their inputs give zeros, and nothing cancels among inputs that are not negative.
_ADDS = ("add", "add_any", "max", "concatenate", "stack")
_MOVES = ("convert_element_type", "reduce_sum", "reduce_max", "slice", "gather", "dynamic_slice")


def is_zero(around: Surroundings, value: Value) -> bool:
    op = around.producers.get(value)
    if op is not None and op.name in ("broadcast_in_dim", "convert_element_type"):
        return is_zero(around, op.inputs[0])
    return value.constant and not np.asarray(value.data).any()


class Liveness:
    """Writes, for a value, one of its shape and type that is positive wherever it is live."""

    def __init__(self, around: Surroundings, written: Written) -> None:
        self._around, self._written = around, written
        self.of = functools.cache(self._of)

    def _of(self, value: Value) -> Value | None:
        """`None` if no choice of a router makes it zero anywhere."""
        around, op = self._around, self._around.producers.get(value)
        if is_zero(around, value):
            return value
        if op is None or value not in around.routers:
            return None
        if value not in around.varied or op.name == "exp":
            picks = op.name == "stop_gradient" or op.name in ("top_k", "sort")
            return None if picks else self._call(lambda x: (x != 0).astype(x.dtype), value)
        if op.name == "div":
            live = self.of(op.inputs[0])
            return live and self._call(lambda x: jnp.broadcast_to(x, value.shape), live)
        data = self._data(op)
        found = {i: self.of(op.inputs[i]) for i in data}
        if not (all if op.name in _ADDS else any)(found.values()) or len(op.outputs) > 1:
            return None
        if op.name.startswith("scatter") and not found[0]:
            return None
        inputs = [
            found[i] or self._call(jnp.ones_like, x) if i in found else x
            for i, x in enumerate(op.inputs)
        ]
        return self._written.add(op.replace(inputs=tuple(inputs), outputs=(Value.like(value),)))[0]

    def _data(self, op: Op) -> Sequence[int]:
        """The inputs whose zeros it passes on."""
        if op.name in (*_ADDS, "mul", "dot_general"):
            return range(len(op.inputs))
        if op.name == "select_n":
            return range(1, len(op.inputs))
        if op.name in ("scatter", "scatter-add", "scatter-max"):
            return 0, 2
        return [0] if op.name in _MOVES or record_of(op).kind is Kind.VIEW else []

    def _call(self, fn: object, value: Value) -> Value:
        return self._written.call(lambda x: [fn(x)], value)[0]  # type: ignore[operator]


def choices(around: Surroundings, gate: Value, experts: int) -> int:
    """How many experts the router gives a token, as far as its operations show."""

    def picks(op: Op) -> int:
        if op.name == "sort":  # Then comes `[:k]`, `[-k:]` or `[-k]`.
            after = (x for value in op.outputs for x in around.readers[value] if x)
            cuts = [x.params for x in after if x.name == "slice"]
            ends = ((x["limit_indices"][-1], experts - x["start_indices"][-1]) for x in cuts)
            return max(map(min, ends), default=2)
        return int(op.params.get("k", 1))

    among = (op for op in around.routers.get(gate, ()) if ranked_size(op) == experts)
    return min(sum(map(picks, among)) or 2, experts)
