"""The SPMD training step: one jitted program with donated state, and the engine that holds it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from meshwright.ir.interpreter import large_constants
from meshwright.lowering.ops import Lowering
from meshwright.lowering.step import Step
from meshwright.parallel.data.reduction import Replicas
from meshwright.runtime import guard
from meshwright.runtime.ends import Closing, Ends, Pending, closing_kind
from meshwright.runtime.engine import Engine, Placed, Program
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.spmd.accumulate import Accumulator, Shared
from meshwright.runtime.stages import Stages
from meshwright.runtime.update import initial_slots
from meshwright.sharding.axes import STATE
from meshwright.sharding.batches import BatchShape


class Given(NamedTuple):
    """What a step reads and does not replace."""

    variables: dict[str, jax.Array]
    batch: list[jax.Array]
    constants: list[jax.Array]
    controls: Any
    last_kept: jax.Array
    """Whether the step before changed the state."""


class Returned(NamedTuple):
    variables: list[jax.Array]
    """The new values of `StepProgram.returned`."""
    slots: list[jax.Array]
    results: list[jax.Array]
    kept: jax.Array | None


class StepProgram:
    """The function of a step or an evaluation: from `(written, slots, Given)` to `Returned`."""

    def __init__(self, step: Step, stages: Stages) -> None:
        self._step, self._stages, self._mesh = step, stages, stages.meshes[0]
        split = step.microbatches.split
        bodies = (piece.graph for (piece,) in step.pieces.values())
        self.constants = large_constants([split.head, split.tail, *bodies])
        self._accumulate = Accumulator(step, self._mesh)
        self.written = (*step.task.trained, *step.loss.changed) if step.train else ()
        """The paths of the variables that a call is given to replace."""
        self.returned = self.written if step.train else guard.streams(step.loss)
        self.jitted = functools.cache(self._jitted)

    def _jitted(self, kind: Closing) -> Callable[..., Returned]:
        stages, sharding = self._stages, self._step.sharding
        paths = () if kind == "probe" else self.returned
        variables = [stages.layout(0, sharding.variables[path]) for path in paths]
        slots = [stages.layout(0, spec) for spec in sharding.slots] if kind == "step" else []
        layouts = Returned._make([variables, slots, stages.layout(0), stages.layout(0)])

        def step(written: list[jax.Array], slots: list[jax.Array], given: Given) -> Returned:
            return self._trace(kind, written, slots, given)

        donated = (0, 1) if kind == "step" else ()
        return stages.jit(step, 0, kind, out_shardings=layouts, donate_argnums=donated)

    def _trace(
        self, kind: Closing, written: list[jax.Array], slots: list[jax.Array], given: Given
    ) -> Returned:
        step, sharding = self._step, self._step.sharding
        variables = given.variables | dict(zip(self.written, written, strict=True))
        constants = dict(zip(self.constants, given.constants, strict=True))
        run = Lowering(self._mesh, step.target).interpreter(constants)
        ends = Ends(step, run, [variables[p] for p in step.loss.paths], given.controls, given.batch)
        whole = {i: x for i, x in enumerate(given.batch) if i not in self._accumulate.row_dims}
        shared = Shared(ends.key, whole, ends.counts, constants)
        accumulate = functools.partial(self._accumulate, variables, shared, given.batch)
        first = accumulate(None)[1] if step.train and step.microbatches.two_pass else None
        (gradients, state), stacks = accumulate(ends.cotangents(first) if step.train else None)
        stacks = first or stacks
        if not step.train:
            changed = dict(zip(step.loss.changed, state, strict=True))
            results = list(ends.close(kind, stacks).results)
            return Returned([changed[path] for path in self.returned], [], results, None)

        specs, replicas = list(sharding.gradients.values()), Replicas(self._mesh, step.buckets)
        pending = Pending(gradients, slots, state, given.last_kept)
        closed = ends.close(kind, stacks, pending, lambda x: replicas.squares(x, specs))
        if closed.new is None:
            return Returned([], [], list(closed.results), None)
        # ZeRO-1 gathers what it has updated in shards.
        stay = (STATE.splits(sharding.variables[path]) for path in step.task.trained)
        gathered = [STATE.without(s) if x else s for s, x in zip(specs, stay, strict=True)]
        weights = replicas.gather(closed.new.weights, gathered)
        return Returned(
            [*weights, *closed.new.state], [*closed.new.slots], [*closed.results], closed.kept
        )


class SingleStage(Engine):
    """The `Engine` of a plan with one stage, where each array is a single part."""

    def __init__(self, step: Step, stages: Stages) -> None:
        super().__init__(step, stages)
        self._sequence_dims = step.sequence_dims

    def _first_slots(self, step: Step, weights: list[jax.Array]) -> Sequence[jax.Array]:
        layouts = [self.stages.layout(0, spec) for spec in step.sharding.slots]
        first = functools.partial(initial_slots, step.task)
        return list(self.stages.jit(first, 0, "optimizer state", out_shardings=layouts)(weights))

    def by_path(self, kind: str) -> Mapping[str, jax.Array]:
        return dict(super().by_path(kind))

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        stages, dims = self.stages, self._sequence_dims
        arrays = [
            stages.place(
                np.asarray(x) if leaf.weak else x,
                leaf.layout(stages.meshes[0], dims.get(leaf.path)),
            )
            for leaf, x in zip(shape.leaves, leaves, strict=True)
        ]
        return Placed(shape, arrays)

    def program(self, step: Step) -> Program:
        stages, variables, program = self.stages, self.variables, StepProgram(step, self.stages)
        constants = [stages.place(v.data, stages.layout(0)) for v in program.constants.values()]
        written, replaced = variables.of(program.written), variables.of(program.returned)
        unwritten = sorted(variables.held.keys() - program.written)
        slots = self.slots.of(self.slots) if step.train else []

        def run(batch: Placed, controls: Controls) -> Sequence[jax.Array]:
            kind, read = closing_kind(step, controls.mode), {p: variables[p] for p in unwritten}
            given = Given(read, batch.arrays, constants, controls.packed(), self.last_kept)
            stages.make_room(0)
            returned = program.jitted(kind)(variables.read(written), self.slots.read(slots), given)
            stages.queued(0, returned.results[0])
            if kind == "step" or controls.mode == Mode.ALWAYS:
                variables.write(replaced, returned.variables)
            if returned.kept is not None:
                self.slots.write(slots, returned.slots)
                self.last_kept = returned.kept
            return returned.results

        return run
