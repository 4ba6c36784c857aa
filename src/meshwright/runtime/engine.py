"""`Engine`: the state on the devices, and the interface between the trainer and the runtimes."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.ir.slicing import in_parts
from meshwright.lowering.step import Step
from meshwright.parallel.pipeline.pieces import Part
from meshwright.parallel.pipeline.staging import Held
from meshwright.parallel.state import StateSharding
from meshwright.runtime.guard import Controls
from meshwright.runtime.holdings import Holdings, Portion
from meshwright.runtime.stages import Stages
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.layouts import axes_of, check_fit, spec_of


@dataclasses.dataclass(frozen=True)
class Placed:
    """A checked batch that is already on the devices that need it."""

    shape: BatchShape
    arrays: Any


class Program(Protocol):
    """A step, or an evaluation, for one shape of batch."""

    def __call__(self, batch: Placed, controls: Controls, /) -> Sequence[jax.Array]:
        """Run it, and return the loss and the `aux` arrays.

        A step adds the gradient's norm and what `guard.reported` gives. Every process can read
        them. If this raises, the state is as it was.
        """


class Engine(abc.ABC):
    """Holds a model's variables and its optimizer state on the devices, and runs programs."""

    def __init__(self, step: Step, stages: Stages) -> None:
        task, placed, sharding = step.task, step.staging, step.sharding
        for path, held in placed.variables.items():
            _check_parts(path, held, sharding)
        self.stages = stages
        self.variables = variables = Holdings(placed.variables, sharding.variables, stages)
        pairs = zip(placed.slots.items(), sharding.slots, strict=True)
        specs = {path: _for_parts(spec, held) for (path, held), spec in pairs}
        self.slots = Holdings(placed.slots, specs, stages)
        self._kinds = {"variables": variables, "slots": self.slots}
        self.last_kept = stages.place(np.ones((), bool), stages.layout(0))
        """On the first stage, whether the last step changed the state."""

        spans = dict(enumerate(held.spans for held in placed.variables.values()))
        graph, parts = in_parts(task.abstract_model.graph, {}, spans), variables.of(variables)
        layouts = [stages.layout(*variables.target(part)) for part in parts]
        variables.write(parts, stages.create(graph, layouts))
        weights = variables.read(variables.of(task.trained))
        self.slots.write(self.slots.of(self.slots), self._first_slots(step, weights))

    def by_path(self, kind: str) -> Mapping[str, jax.Array]:
        """The "variables" or the "slots" where they lie. The next step reuses their memory."""
        return self._kinds[kind]

    def copy(self, kind: str, path: str) -> jax.Array:
        """The whole of one of the "variables" or "slots", on this process. All must call it."""
        return self._kinds[kind].copy(path)

    def portions(self) -> dict[Portion, jax.Array]:
        """All the state, each array once and as it is kept, in the same order on every process."""
        return {
            Portion(kind, path, held.spans.dim if held.spans else 0, part.start): each.parts[part]
            for kind, each in self._kinds.items()
            for path, held in each.held.items()
            for part in held.parts
        }

    def replace(self, portion: Portion, array: jax.Array) -> None:
        """Keep `array`, which has the old one's shape, type and layout, in its place."""
        self._kinds[portion.kind].write([Part(portion.path, portion.start)], [array])

    @abc.abstractmethod
    def _first_slots(self, step: Step, weights: list[jax.Array]) -> Sequence[jax.Array]:
        """The parts of the optimizer's first state, from those of the trained weights."""

    @abc.abstractmethod
    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        """Start moving a batch to the devices.

        Any thread may call this, except for keys and arrays on several devices: moving those
        launches a program.
        """

    @abc.abstractmethod
    def program(self, step: Step) -> Program:
        """Prepare to run a step of the engine's own plan. It compiles on its first call."""


def step_key(seed: int, step: Any) -> jax.Array:
    """The key from which a step's micro-batches derive theirs."""
    return jax.random.fold_in(jax.random.key(seed), step)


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
