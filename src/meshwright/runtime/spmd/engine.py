"""The SPMD training step: one jitted program with donated state, and the engine that holds it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.ir.interpreter import large_constants
from meshwright.ir.layers import rematerialize
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.microbatches import divide
from meshwright.lowering.residuals import with_lean_loops
from meshwright.parallel.data.reduction import gather_weights, squared_norm
from meshwright.parallel.state import DATA, StateSharding
from meshwright.plans.plan import Plan
from meshwright.runtime import guard
from meshwright.runtime.engine import Placed, Portion, Program, step_key
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.spmd.accumulate import Accumulator
from meshwright.runtime.update import initial_slots, true_gradients, update
from meshwright.sharding.batches import BatchShape, place_leaf
from meshwright.sharding.layouts import uses
from meshwright.sharding.placement import local_copy, place, replicated
from meshwright.task import TracedTask


class Given(NamedTuple):
    """What a step reads and does not replace."""

    variables: dict[str, Any]
    batch: list[Any]
    constants: list[Any]
    controls: Any
    last_kept: Any
    """Whether the step before changed the state."""


class Step:
    """The pure function of a step or an evaluation, and its layouts. It allocates nothing."""

    def __init__(
        self,
        task: TracedTask,
        plan: Plan,
        sharding: StateSharding,
        mesh: Mesh,
        analysis: BatchAnalysis,
        microbatches: int,
        train: bool,
    ) -> None:
        self._task, self._sharding, self._mesh, self._loss = task, sharding, mesh, analysis.whole
        microbatching = divide(analysis, plan, microbatches, sharding.variables)
        if train:
            bodies = {
                group: with_lean_loops(rematerialize(analysis.whole.backbone(body), plan.remat))
                for group, body in microbatching.bodies.items()
            }
            microbatching = dataclasses.replace(microbatching, bodies=bodies)
        graphs = [
            microbatching.split.head,
            microbatching.split.tail,
            *microbatching.bodies.values(),
        ]
        self.constants = large_constants(graphs)
        trained = task.trained if train else ()
        self._accumulate = Accumulator(microbatching, trained, sharding, mesh, list(self.constants))
        self.written = (*task.trained, *analysis.whole.changed) if train else ()
        """The paths of the variables that a call is given to replace."""
        self.returned = self.written if train else guard.streams(analysis.whole)
        """The paths of the variables whose new values it returns."""

        whole = replicated(mesh)
        variables = [NamedSharding(mesh, sharding.variables[path]) for path in self.returned]
        slots = [NamedSharding(mesh, spec) for spec in sharding.slots] if train else []
        self.function = jax.jit(
            self._train if train else self._evaluate,
            out_shardings=(variables, slots, whole, whole),
            donate_argnums=(0, 1),
        )
        """`(written, slots, Given)` to `(returned, slots, results, whether it was kept)`."""
        self.probe = jax.jit(self._probe, out_shardings=whole)

    def _train(self, written: list[jax.Array], slots: list[jax.Array], given: Given) -> Any:
        task, sharding = self._task, self._sharding
        results, gradients, state = self._run(written, given)
        old = guard.Arrays(written[: len(gradients)], slots, written[len(gradients) :])
        loss, norm = results[0], self._norm(gradients)
        new = guard.Arrays(*update(task, old.weights, slots, gradients, loss), state)
        new, kept = guard.guarded(old, new, loss, norm, given.controls, given.last_kept)
        sharded = [
            P() if uses(sharding.variables[path], DATA) else sharding.gradients[path]
            for path in task.trained
        ]
        weights = gather_weights(new.weights, sharded, self._mesh)
        results = [*results, norm, *guard.reported(task, new.slots)]
        return [*weights, *new.state], new.slots, results, kept

    def _probe(self, written: list[jax.Array], slots: list[jax.Array], given: Given) -> jax.Array:
        results, gradients, _ = self._run(written, given)
        old = guard.Arrays(written[: len(gradients)], slots, [])
        return guard.probe(self._task, old, gradients, results[0], self._norm(gradients))

    def _evaluate(self, written: list[jax.Array], slots: list[jax.Array], given: Given) -> Any:
        results, _, state = self._run(written, given)
        changed = dict(zip(self._loss.changed, state, strict=True))
        return [changed[path] for path in self.returned], [], results, False

    def _run(
        self, written: list[jax.Array], given: Given
    ) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
        scale = guard.loss_scale(self._loss, given.controls)
        results, gradients, state = self._accumulate(
            given.variables | dict(zip(self.written, written, strict=True)),
            step_key(self._task.task.seed, given.controls[0]),
            given.batch,
            given.constants,
            scale,
        )
        return results, guard.unscaled(self._task, gradients, scale), state

    def _norm(self, gradients: Sequence[jax.Array]) -> jax.Array:
        specs = [self._sharding.gradients[path] for path in self._task.trained]
        return jnp.sqrt(squared_norm(true_gradients(self._task, gradients), specs, self._mesh))


class SingleStage:
    """The `Engine` of a plan with one stage."""

    def __init__(self, task: TracedTask, plan: Plan, sharding: StateSharding, mesh: Mesh) -> None:
        self._task, self._mesh = task, mesh
        self._slot_numbers = {slot.path: i for i, slot in enumerate(task.slots)}
        self._step = functools.partial(Step, task, plan, sharding, mesh)
        layouts = {path: NamedSharding(mesh, spec) for path, spec in sharding.variables.items()}
        self._variables = task.abstract_model.create(layouts)
        self._slots: list[jax.Array] = jax.jit(
            functools.partial(initial_slots, task),
            out_shardings=[NamedSharding(mesh, spec) for spec in sharding.slots],
        )([self._variables[path] for path in task.trained])
        self._last_kept = place(np.ones((), bool), replicated(mesh))
        self._running: Any = self._slots

    @property
    def variables(self) -> Mapping[str, jax.Array]:
        return dict(self._variables)

    @property
    def slots(self) -> Mapping[str, jax.Array]:
        return {slot.path: x for slot, x in zip(self._task.slots, self._slots, strict=True)}

    def copy(self, kind: str, path: str) -> jax.Array:
        return local_copy(self._variables[path] if kind == "variables" else self.slots[path])

    def portions(self) -> dict[Portion, jax.Array]:
        kinds = {"variables": self._variables, "slots": self.slots}
        return {Portion(kind, path): x for kind in kinds for path, x in kinds[kind].items()}

    def replace(self, portion: Portion, array: jax.Array) -> None:
        if portion.kind == "variables":
            self._variables[portion.path] = array
        else:
            self._slots[self._slot_numbers[portion.path]] = array

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        pairs = zip(shape.leaves, leaves, strict=True)
        return Placed(shape, [place_leaf(leaf, array, self._mesh, DATA) for leaf, array in pairs])

    def program(self, analysis: BatchAnalysis, microbatches: int, *, train: bool) -> Program:
        step = self._step(analysis, microbatches, train)
        constants = [place(v.data, replicated(self._mesh)) for v in step.constants.values()]
        unwritten = sorted(self._variables.keys() - step.written)

        def run(batch: Placed, controls: Controls) -> Sequence[jax.Array]:
            self._wait()
            variables = self._variables
            read = {path: variables[path] for path in unwritten}
            arguments = (
                [variables[path] for path in step.written],
                self._slots if train else [],
                Given(read, batch.arrays, constants, controls.packed(), self._last_kept),
            )
            if controls.mode == Mode.PROBE:
                return [step.probe(*arguments)]
            returned, slots, results, kept = step.function(*arguments)
            if train or controls.mode == Mode.ALWAYS:
                variables.update(zip(step.returned, returned, strict=True))
            if train:
                self._slots, self._last_kept = slots, kept
            self._running = results[0]
            return list(results)

        return run

    def _wait(self) -> None:
        """On CPU, programs with collectives deadlock if many are queued, so queue none."""
        if self._mesh.size > 1 and self._mesh.devices.flat[0].platform == "cpu":
            jax.block_until_ready(self._running)
