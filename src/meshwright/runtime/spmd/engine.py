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
from meshwright.runtime.engine import Placed, Portion, Program
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.spmd.accumulate import Accumulator, Shared
from meshwright.runtime.stages import Stages
from meshwright.runtime.update import initial_slots
from meshwright.sharding.axes import STATE
from meshwright.sharding.batches import BatchShape
from meshwright.sharding.placement import local_copy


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
        cotangents = ends.cotangents() if step.train else {}
        shared = Shared(ends.key, whole, ends.counts, cotangents, constants)
        (gradients, state), stacks = self._accumulate(variables, shared, given.batch)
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


class SingleStage:
    """The `Engine` of a plan with one stage."""

    def __init__(self, step: Step, stages: Stages) -> None:
        self._task = task = step.task
        self._stages = stages
        self._slot_numbers = {slot.path: i for i, slot in enumerate(task.slots)}
        specs = step.sharding.variables
        arrays = stages.create(
            task.abstract_model.graph, [stages.layout(0, specs[p]) for p in specs]
        )
        self._variables = dict(zip(specs, arrays, strict=True))
        self._slots: list[jax.Array] = stages.jit(
            functools.partial(initial_slots, task),
            0,
            "optimizer state",
            out_shardings=[stages.layout(0, spec) for spec in step.sharding.slots],
        )([self._variables[path] for path in task.trained])
        self._last_kept = stages.place(np.ones((), bool), stages.layout(0))

    @property
    def variables(self) -> Mapping[str, jax.Array]:
        return dict(self._variables)

    @property
    def slots(self) -> Mapping[str, jax.Array]:
        return {slot.path: x for slot, x in zip(self._task.slots, self._slots, strict=True)}

    def copy(self, kind: str, path: str) -> jax.Array:
        if kind == "variables":
            return local_copy(self._variables[path])
        return local_copy(self._slots[self._slot_numbers[path]])

    def portions(self) -> dict[Portion, jax.Array]:
        kinds = {"variables": self._variables, "slots": self.slots}
        return {Portion(kind, path): x for kind in kinds for path, x in kinds[kind].items()}

    def replace(self, portion: Portion, array: jax.Array) -> None:
        if portion.kind == "variables":
            self._variables[portion.path] = array
        else:
            self._slots[self._slot_numbers[portion.path]] = array

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        stages = self._stages
        arrays = [
            stages.place(np.asarray(x) if leaf.weak else x, leaf.layout(stages.meshes[0]))
            for leaf, x in zip(shape.leaves, leaves, strict=True)
        ]
        return Placed(shape, arrays)

    def program(self, step: Step) -> Program:
        stages, program = self._stages, StepProgram(step, self._stages)
        constants = [stages.place(v.data, stages.layout(0)) for v in program.constants.values()]
        unwritten = sorted(self._variables.keys() - program.written)

        def run(batch: Placed, controls: Controls) -> Sequence[jax.Array]:
            variables, kind = self._variables, closing_kind(step, controls.mode)
            read = {path: variables[path] for path in unwritten}
            stages.make_room(0)
            returned = program.jitted(kind)(
                [variables[path] for path in program.written],
                self._slots if step.train else [],
                Given(read, batch.arrays, constants, controls.packed(), self._last_kept),
            )
            stages.queued(0, returned.results[0])
            if kind == "step" or controls.mode == Mode.ALWAYS:
                variables.update(zip(program.returned, returned.variables, strict=True))
            if returned.kept is not None:
                self._slots, self._last_kept = returned.slots, returned.kept
            return returned.results

        return run
