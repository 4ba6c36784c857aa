"""The pipeline's `Engine`: each stage stores its variables and optimizer state on its own mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meshwright.lowering.step import Step
from meshwright.runtime.engine import Engine, Placed, Program
from meshwright.runtime.pipeline.across import Argument, across
from meshwright.runtime.pipeline.executor import execute
from meshwright.runtime.pipeline.prepared import Prepared
from meshwright.runtime.update import initial_slots
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.lazy import LazyRows
from meshwright.sharding.placement import is_key, to_host


class Pipelined(Engine):
    """The `Engine` of a plan with several pieces."""

    def _first_slots(self, step: Step, weights: list[jax.Array]) -> Sequence[jax.Array]:
        task = step.task
        return across(
            "optimizer state",
            functools.partial(initial_slots, task),
            [Argument.stored(self.variables, task.trained, task.abstract_model.shapes)],
            [(self.slots, path) for path in self.slots],
            self.stages,
        )(weights)

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        """Only a program knows which stages read which array, so this takes a copy on the host."""
        return Placed(
            shape, [_on_host(x, leaf.dtype) for x, leaf in zip(leaves, shape.leaves, strict=True)]
        )

    def program(self, step: Step) -> Program:
        return functools.partial(execute, Prepared(self, step))


def _on_host(array: Any, dtype: Any) -> Any:
    if isinstance(array, LazyRows):
        return array
    if isinstance(array, jax.Array):
        return array if is_key(array) else to_host(array)
    return np.array(array, dtype)
