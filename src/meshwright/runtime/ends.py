"""The two ends of a step: the loss's head before the micro-batches, its tail and the update after.

They are written as for one device. One stage runs them inside its program, and a pipeline
partitions them over its stages.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from meshwright.ir.interpreter import Interpreter
from meshwright.lowering.step import Step
from meshwright.parallel.data.partial_sums import combine
from meshwright.parallel.data.reduction import squares
from meshwright.parallel.data.split import Split
from meshwright.runtime import guard
from meshwright.runtime.engine import step_key
from meshwright.runtime.update import true_gradients, update

Closing = Literal["evaluation", "step", "probe"]
Stacks = Sequence[Sequence[jax.Array]]
"""For each group, its micro-batches' shares of each partial sum."""


class Pending(NamedTuple):
    """What a training step has in hand after its last micro-batch."""

    gradients: Sequence[jax.Array]
    """Summed over the micro-batches and the replicas."""
    slots: Sequence[jax.Array]
    state: Sequence[jax.Array]
    last_kept: jax.Array
    """Whether the step before changed the state."""


class Closed(NamedTuple):
    results: Sequence[jax.Array]
    """What a `Program` returns."""
    new: guard.Arrays | None = None
    kept: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Ends:
    """The ends of one call, inside a trace."""

    step: Step
    run: Interpreter
    variables: Sequence[jax.Array]
    """In the order of the loss's paths."""
    controls: jax.Array
    leaves: Sequence[jax.Array]

    @functools.cached_property
    def key(self) -> jax.Array:
        return step_key(self.step.task.task.seed, self.controls[0])

    @functools.cached_property
    def counts(self) -> list[jax.Array]:
        """The whole batch's sums that need no trained weight."""
        return self.run(self._split.head, self._inputs)

    def cotangents(self, stacks: Stacks | None = None) -> dict[int, list[jax.Array]]:
        """By index, the cotangent of each differentiated partial sum, times any loss scale.

        It is laid out as the sum's shares are, for each group. A loss that is not linear in its
        sums needs the `stacks` of a first pass.
        """
        split, rows = self._split, self.step.microbatches
        zeros = [jnp.zeros(x.value.shape, x.value.dtype) for x in split.partial_sums]
        given = [*self._inputs, *self.counts, *(zeros if stacks is None else self._sums(stacks))]
        first = len(given) - len(zeros)
        found = self._gradients(given, [first + i for i in split.differentiated])

        def dealt(i: int, cotangent: jax.Array) -> list[jax.Array]:
            if stacks is None:
                leading = ((group.count, rows.copies) for group in rows.groups)
                return [jnp.broadcast_to(cotangent, (*x, *cotangent.shape)) for x in leading]
            combined = functools.partial(combine, split.partial_sums[i], parts=rows.groups)
            return list(jax.vjp(combined, [each[i] for each in stacks])[1](cotangent)[0])

        return {i: dealt(i, found[first + i]) for i in split.differentiated}

    def _sums(self, stacks: Stacks) -> list[jax.Array]:
        by_sum = zip(self._split.partial_sums, *stacks, strict=True)
        return [combine(partial, each, self.step.microbatches.groups) for partial, *each in by_sum]

    def close(
        self,
        kind: Closing,
        stacks: Stacks,
        pending: Pending | None = None,
        squared_norm: Callable[[Sequence[jax.Array]], jax.Array] = squares,
    ) -> Closed:
        step, task, split = self.step, self.step.task, self._split
        given = [*self._inputs, *self.counts, *self._sums(stacks)]
        results = self.run(split.tail, given)
        if pending is None:
            return Closed(results)

        index, read = {path: i for i, path in enumerate(step.loss.paths)}, split.loss_tail.read()
        wrt = [index[path] for path in task.trained]
        direct = self._gradients(given, [i for i in wrt if split.tail.inputs[i] in read])
        pairs = zip(wrt, pending.gradients, strict=True)
        scaled = [g + direct[i] if i in direct else g for i, g in pairs]
        gradients = guard.unscaled(task, scaled, self._scale)
        loss, norm = results[0], jnp.sqrt(squared_norm(true_gradients(task, gradients)))
        state = [given[index[path]] for path in step.loss.changed]
        old = guard.Arrays([given[i] for i in wrt], pending.slots, state)
        if kind == "probe":
            return Closed([guard.probe(task, old, gradients, loss, norm)])
        new = guard.Arrays(*update(task, old.weights, old.slots, gradients, loss), pending.state)
        new, kept = guard.guarded(old, new, loss, norm, self.controls, pending.last_kept)
        return Closed([*results, norm, *guard.reported(task, new.slots)], new, kept)

    def _gradients(self, given: Sequence[jax.Array], wrt: Sequence[int]) -> dict[int, jax.Array]:
        """Of the scaled loss, for the tail's inputs at `wrt`."""
        scale = self._scale

        def loss(varied: dict[int, jax.Array]) -> jax.Array:
            (value,) = self.run(self._split.loss_tail, [varied.get(*x) for x in enumerate(given)])
            return jnp.asarray(value if scale is None else value * scale)

        return jax.grad(loss)({i: given[i] for i in wrt}) if wrt else {}

    @property
    def _split(self) -> Split:
        return self.step.microbatches.split

    @functools.cached_property
    def _inputs(self) -> list[jax.Array]:
        return [*self.variables, jax.random.fold_in(self.key, 0), *self.leaves]

    @functools.cached_property
    def _scale(self) -> jax.Array | None:
        return guard.loss_scale(self.step.loss, self.controls)


def result_count(step: Step, kind: Closing) -> int:
    """How many results `Ends.close` gives."""
    own = len(step.microbatches.split.tail.outputs)
    return {"evaluation": own, "step": own + 1 + len(guard.rate_slots(step.task)), "probe": 1}[kind]


def closing_kind(step: Step, mode: guard.Mode) -> Closing:
    return "evaluation" if not step.train else "probe" if mode == guard.Mode.PROBE else "step"
