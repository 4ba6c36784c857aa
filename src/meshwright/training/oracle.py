"""The plain one-device computation that `verify` trusts.

It calls the user's loss under `jax.value_and_grad`, and uses nothing from the graph, the planner or
the runtime.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.frontends.base import Frame
from meshwright.sharding.batches import BatchShape
from meshwright.task import Task


@dataclasses.dataclass(frozen=True)
class Oracle:
    task: Task
    frame: Frame
    arrays: Mapping[str, Any]
    parameters: frozenset[str]
    trained: Sequence[str]
    training: bool

    def __call__(
        self, shape: BatchShape, leaves: Sequence[Any], microbatches: int
    ) -> tuple[float, dict[str, Any]]:
        """The first step's loss and gradients, as the row-weighted mean over micro-batches."""
        weights = {path: self.arrays[path] for path in self.trained}
        rest = {path: array for path, array in self.arrays.items() if path not in weights}
        step = jax.jit(jax.value_and_grad(self._loss, has_aux=True))
        loss, gradients = 0.0, dict.fromkeys(weights, 0.0)
        for i in range(min(microbatches, shape.rows)):
            part = [
                array
                if leaf.row_axis is None
                else array[(slice(None),) * leaf.row_axis + (slice(i, None, microbatches),)]
                for leaf, array in zip(shape.leaves, leaves, strict=True)
            ]
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.task.seed), 0), i)
            (value, rest), found = step(weights, rest, shape.unflatten(part), key)
            share = len(range(i, shape.rows, microbatches)) / shape.rows
            loss += share * float(value)
            gradients = {path: gradients[path] + share * found[path] for path in weights}
        return loss, gradients

    def _loss(self, weights: dict[str, Any], rest: dict[str, Any], batch: Any, key: Any) -> Any:
        arrays = {
            path: self._cast(array) if path in self.parameters else array
            for path, array in (weights | rest).items()
        }
        parameters = inspect.signature(self.task.loss).parameters
        extras = {
            n: v for n, v in {"key": key, "training": self.training}.items() if n in parameters
        }
        data = jax.tree.map(self._cast, batch)
        result, after = self.frame.call(
            arrays, lambda m: self.task.loss(m, data, **extras), self.training, self.trained
        )
        state = {p: a if p in self.parameters else after.get(p, a) for p, a in rest.items()}
        return result[0] if isinstance(result, tuple | list) else result, state

    def _cast(self, array: Any) -> Any:
        dtype = self.task.compute_dtype
        if dtype is None or not jnp.issubdtype(array.dtype, jnp.floating) or array.weak_type:
            return array
        return array.astype(dtype)
