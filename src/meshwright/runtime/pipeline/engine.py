"""The pipeline's `Engine`: each stage stores its variables and optimizer state on its own mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.ir.slicing import in_parts
from meshwright.lowering.step import Step
from meshwright.parallel.pipeline.staging import Held
from meshwright.parallel.state import StateSharding
from meshwright.runtime.engine import Placed, Portion, Program
from meshwright.runtime.pipeline.across import Argument, Pipeline, across
from meshwright.runtime.pipeline.executor import execute
from meshwright.runtime.pipeline.holdings import Holdings
from meshwright.runtime.pipeline.prepared import Prepared
from meshwright.runtime.stages import Stages
from meshwright.runtime.update import initial_slots
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.layouts import axes_of, check_fit, spec_of
from meshwright.sharding.lazy import LazyRows
from meshwright.sharding.placement import is_key, to_host


class Pipelined:
    """The `Engine` of a plan with several pieces."""

    def __init__(self, step: Step, stages: Stages) -> None:
        task, placed, sharding = step.task, step.staging, step.sharding
        for path, held in placed.variables.items():
            _check_parts(path, held, sharding)
        self.variables = Holdings(placed.variables, sharding.variables, stages)
        pairs = zip(placed.slots.items(), sharding.slots, strict=True)
        specs = {path: _for_parts(spec, held) for (path, held), spec in pairs}
        self.slots = Holdings(placed.slots, specs, stages)
        last_kept = stages.place(np.ones((), bool), stages.layout(0))
        self._pipeline = Pipeline(stages, self.variables, self.slots, last_kept)

        spans = dict(enumerate(held.spans for held in placed.variables.values()))
        graph = in_parts(task.abstract_model.graph, {}, spans)
        parts = self.variables.of(list(self.variables))
        layouts = [stages.layout(*self.variables.target(part)) for part in parts]
        self.variables.write(parts, stages.create(graph, layouts))

        first_slots = across(
            "optimizer state",
            lambda weights: initial_slots(task, weights),
            [Argument.stored(self.variables, task.trained, task.abstract_model.shapes)],
            [(self.slots, path) for path in self.slots],
            stages,
        )
        weights = [self.variables.parts[part] for part in self.variables.of(task.trained)]
        self.slots.write(self.slots.of(list(self.slots)), first_slots(weights))

    def copy(self, kind: str, path: str) -> jax.Array:
        return (self.variables if kind == "variables" else self.slots).copy(path)

    def portions(self) -> dict[Portion, jax.Array]:
        return self.variables.portions("variables") | self.slots.portions("slots")

    def replace(self, portion: Portion, array: jax.Array) -> None:
        (self.variables if portion.kind == "variables" else self.slots).replace(portion, array)

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        """Only a program knows which stages read which array, so this takes a copy on the host."""
        return Placed(
            shape, [_on_host(x, leaf.dtype) for x, leaf in zip(leaves, shape.leaves, strict=True)]
        )

    def program(self, step: Step) -> Program:
        return functools.partial(execute, Prepared(self._pipeline, step))


def _check_parts(path: str, held: Held, sharding: StateSharding) -> None:
    """A layout that fits a whole stack may not fit the parts that the stages hold."""
    if held.spans is not None:
        for (start, stop), shape in zip(held.spans.pairs, held.shapes, strict=True):
            check_fit(sharding.variables[path], shape, sharding.axes, f"{path}[{start}:{stop}]")


def _for_parts(spec: P, held: Held) -> P:
    """The layout of optimizer state, less any split of the dim that the stages share out."""
    if held.spans is None:
        return spec
    split = axes_of(spec, len(held.shapes[0]))
    split[held.spans.dim] = ()
    return spec_of(split)


def _on_host(array: Any, dtype: Any) -> Any:
    if isinstance(array, LazyRows):
        return array
    if isinstance(array, jax.Array):
        return array if is_key(array) else to_host(array)
    return np.array(array, dtype)
