"""An array of tokens by slots, at a few of its slots or at whichever slot each token has."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshwright.ir.graph import Value
from meshwright.ir.ops.table import dims_of, resized
from meshwright.patterns.experts.surroundings import Surroundings, UnroutedError, Written


class Slots:
    """Writes an array again with few slots, back to the `iota` of its `one_hot`."""

    def __init__(
        self, around: Surroundings, written: Written, capacity: int, samples: np.ndarray | None
    ) -> None:
        self._around, self._written = around, written
        self._capacity, self._samples = capacity, samples
        self._found: dict[tuple[Value, int, int], Value] = {}

    def at(self, value: Value, dim: int, start: int) -> Value:
        """`start` is the position along `dim` of the first slot."""
        if (key := (value, dim, start)) not in self._found:
            self._found[key] = self._write(value, dim, start)
        return self._found[key]

    def _write(self, value: Value, dim: int, start: int) -> Value:
        op, count = (
            self._around.producers.get(value),
            1 if self._samples is None else len(self._samples),
        )
        out = Value((*value.shape[:dim], count, *value.shape[dim + 1 :]), value.dtype)
        rule = None if op is None or op.bodies or len(op.outputs) > 1 else dims_of(op)
        if op is None or rule is None:
            raise UnroutedError("its slots are not numbered by one_hot")
        if (
            op.name == "slice"
            and value.size // value.shape[dim] * op.inputs[0].shape[dim] == op.inputs[0].size
        ):
            return self.at(op.inputs[0], dim, start + op.params["start_indices"][dim])
        label = rule.outputs[0][dim]
        dims = [x.index(label) if label is not None and label in x else None for x in rule.inputs]
        pairs = list(zip(op.inputs, dims, strict=True))
        if label is None or any(i is not None and x.shape[i] != value.shape[dim] for x, i in pairs):
            raise UnroutedError(f"its slots are not numbered by one_hot, but by {op.name}")
        counts = [
            op.name == "eq" and i is not None and self._around.counted_dim(x) == i for x, i in pairs
        ]
        inputs = [
            x if i is None else self.at(x, i, start)
            for (x, i), skip in zip(pairs, counts, strict=True)
            if not skip
        ]
        if any(counts):
            return self._written.call(lambda x: [self._is_at(x, out, dim, start)], *inputs)[0]
        return self._written.add(resized(op, inputs, [out]))[0]

    def _is_at(self, position: jax.Array, out: Value, dim: int, start: int) -> jax.Array:
        if self._samples is None:
            slot = jnp.clip(position.astype(np.int32), start, start + self._capacity - 1)
        else:
            slot = lax.broadcast_in_dim(self._samples.astype(np.int32) + start, out.shape, [dim])
        return jnp.broadcast_to(position == slot.astype(position.dtype), out.shape)
