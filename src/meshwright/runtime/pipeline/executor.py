"""The schedule executor: one host thread dispatches every stage's actions asynchronously.

GPipe, 1F1B, Zero Bubble and a user's own schedule all run through this one loop.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meshwright.ir.graph import Value
from meshwright.lowering.differentiated import Half
from meshwright.parallel.pipeline.pieces import Part
from meshwright.runtime.ends import closing_kind, result_count
from meshwright.runtime.engine import Placed
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.pipeline.across import Wanted
from meshwright.runtime.pipeline.piece_programs import (
    Arrays,
    BackwardInputs,
    ForwardInputs,
    PiecePrograms,
)
from meshwright.runtime.pipeline.prepared import Prepared
from meshwright.schedules import Action
from meshwright.sharding.axes import STATE


def execute(prepared: Prepared, batch: Placed, controls: Controls) -> Sequence[jax.Array]:
    """Run a step or an evaluation, as a `Program` does."""
    run = _Run(prepared, batch, controls)
    if prepared.second_opening:
        run.first_pass()
    for action in prepared.order:
        (run.forward if action.kind == "forward" else run.backward)(action)
    return run.finish()


class _Run:
    """One step's arrays. Each is dropped, and so freed, by the last action that reads it."""

    def __init__(self, prepared: Prepared, batch: Placed, controls: Controls) -> None:
        self._prepared, self._step, self._controls = prepared, prepared.step, controls
        self._stages, self._variables = prepared.engine.stages, prepared.engine.variables
        stored = self._variables.read(self._step.staging.partition.parts)
        self._inputs: list[Any] = [*stored, controls.packed(), *batch.arrays]
        self._opened = dict(zip(prepared.wanted, prepared.opening(self._inputs), strict=True))

        self._fixed, self._given, self._partials = {}, {}, {}
        self._sums: dict[tuple[int, tuple[Part, ...]], Arrays] = {}
        self._state: dict[tuple[int, Part], jax.Array] = {}
        copies: dict[tuple[int, Part, Any], jax.Array] = {}
        for each in prepared.programs:
            self._fixed[each] = [*self._weights(each, copies), *prepared.constants[each]]
            self._keep_state(each, self._variables.on(each.piece.written, each.stage))
            self._given[each] = self._from_batch(each, batch.arrays)
            sums, self._partials[each] = each.empty()
            self._sums.setdefault(_sums_key(each), sums)
        self._inbox: dict[tuple[int, int], dict[Value, jax.Array]] = collections.defaultdict(dict)
        self._back: dict[tuple[int, Value], Arrays] = collections.defaultdict(list)
        self._residuals: dict[tuple[int, int], Arrays] = {}
        self._put_off: dict[tuple[int, int], BackwardInputs] = {}

    def first_pass(self) -> None:
        """Collect the partial sums for their cotangents, and put the state back."""
        prepared, state = self._prepared, dict(self._state)
        assert prepared.second_opening is not None
        for action in prepared.forward_order:
            self.forward(action)
            del self._residuals[action.microbatch, action.piece]
        found = prepared.second_opening([*self._inputs, *self._stacks()])
        self._opened |= zip(prepared.wanted_later, found, strict=True)
        # What has been sent to another process cannot be donated.
        self._state, self._partials = state, {each: each.empty()[1] for each in prepared.programs}

    def forward(self, action: Action) -> None:
        number, index = key = action.microbatch, action.piece
        programs = self._prepared.of_microbatch[number]
        each, inbox = programs[index], self._inbox.pop(key, {})
        inputs = ForwardInputs(
            self._fixed[each],
            [self._state[index, part] for part in each.piece.written],
            np.array([self._controls.step, number], np.uint32),
            *self._given[each],
            [inbox[value] for value in each.piece.received],
        )
        self._stages.make_room(each.stage)
        token, outputs = each.forward(inputs, self._partials[each])
        self._stages.queued(each.stage, token)
        self._keep_state(each, outputs.state)
        self._partials[each] = outputs.partials
        if self._step.train:
            self._residuals[key] = outputs.residuals
        arrays = dict(zip(each.piece.sent, outputs.sent, strict=True))
        for reader in programs[index + 1 :] if arrays else ():
            if values := [value for value in reader.piece.received if value in arrays]:
                moved = self._stages.move([arrays[value] for value in values], reader.stage)
                self._inbox[number, reader.index].update(zip(values, moved, strict=True))

    def backward(self, action: Action) -> None:
        """A whole backward pass, or either half of one."""
        number, index = key = action.microbatch, action.piece
        programs = self._prepared.of_microbatch[number]
        each = programs[index]
        half: Half = "inputs" if key in self._prepared.split else "whole"
        if action.kind == "weights":
            half, inputs = "weights", self._put_off.pop(key)
        else:
            group = self._step.microbatches.groups.index(each.group)
            wanted = (Wanted("cotangent", i, each.stage, group) for i in each.piece.results)
            known = {x.number: self._opened[x] for x in wanted if x in self._opened}
            back = [self._back.pop((number, value), []) for value in each.piece.sent]
            at, residuals = np.int32(number) if known else None, self._residuals.pop(key)
            inputs = BackwardInputs(self._fixed[each], known, at, residuals, back, [])
        self._stages.make_room(each.stage)
        sums = [] if half == "inputs" else self._sums[_sums_key(each)]
        token, outputs = each.backward(half)(inputs, sums)
        self._stages.queued(each.stage, token)
        if half == "inputs":
            self._put_off[key] = inputs._replace(handed=outputs.handed)
        else:
            self._sums[_sums_key(each)] = outputs.sums
        arrays = dict(zip(each.function.returned, outputs.returned, strict=False))
        for source in reversed(programs[:index]) if arrays else ():
            if values := [value for value in source.piece.sent if value in arrays]:
                moved = self._stages.move([arrays[value] for value in values], source.stage)
                for value, array in zip(values, moved, strict=True):
                    self._back[number, value].append(array)

    def finish(self) -> Arrays:
        """The loss's tail and, in training, the update."""
        step, engine, variables = self._step, self._prepared.engine, self._variables
        args = [*self._inputs, *self._stacks()]
        kind = closing_kind(step, self._controls.mode)
        weights, state = variables.of(step.task.trained), variables.of(step.loss.changed)
        slots = engine.slots.of(engine.slots)
        self._fixed.clear()
        if step.train:
            args += [*self._reduced(weights), *engine.slots.read(slots)]
            args += [*self._new_state(state), engine.last_kept]
        outputs, size = iter(self._prepared.closing(kind)(args)), result_count(step, kind)
        results = list(itertools.islice(outputs, size * len(self._stages.speakers)))
        if kind == "step":
            for held, parts in ((variables, weights), (engine.slots, slots), (variables, state)):
                held.write(parts, list(itertools.islice(outputs, len(parts))))
            (engine.last_kept,) = outputs
        elif self._controls.mode == Mode.ALWAYS:
            streams = variables.of(self._prepared.streams)
            variables.write(streams, self._new_state(streams))
        return [self._stages.readable(results[i::size]) for i in range(size)]

    def _stacks(self) -> Arrays:
        stacks = {
            (each.group.first, index): stack
            for each, partials in self._partials.items()
            for index, stack in zip(each.piece.results, partials, strict=True)
        }
        return [stacks[key] for key in sorted(stacks)]

    def _keep_state(self, each: PiecePrograms, arrays: Arrays) -> None:
        self._state |= {(each.index, p): x for p, x in zip(each.piece.written, arrays, strict=True)}

    def _new_state(self, parts: Sequence[Part]) -> Arrays:
        """Each part where it is kept, as the first piece that writes it left it."""
        variables = self._variables
        new = {part: array for (_, part), array in reversed(self._state.items())}
        return [
            self._stages.move([new.get(part, variables.parts[part])], variables.homes[part])[0]
            for part in parts
        ]

    def _reduced(self, parts: Sequence[Part]) -> Arrays:
        """Each part's gradient where the part is kept, added over replicas and over its readers."""
        found: dict[Part, Arrays] = {part: [] for part in parts}
        for each in self._prepared.programs:
            if sums := self._sums.pop(_sums_key(each), None):
                self._stages.make_room(each.stage)
                for part, gradient in zip(each.function.trained, each.reduce(sums), strict=True):
                    found[part] += self._stages.move([gradient], self._variables.homes[part])
        return [x[0] if len(x) == 1 else self._prepared.total(p)(x) for p, x in found.items()]

    def _weights(
        self, each: PiecePrograms, copies: dict[tuple[int, Part, Any], jax.Array]
    ) -> Arrays:
        """Parts as a piece takes them. They are cast and gathered here, once for the step."""
        sharding, stage, taken = self._step.sharding, each.stage, each.function.fixed
        arrays = dict(zip(taken, self._variables.on(list(taken), stage), strict=True))
        keys = {part: (stage, part, value.dtype) for part, value in taken.items()}
        sharded = STATE.size(sharding.axes) > 1
        wanted = [
            part
            for part, value in taken.items()
            if keys[part] not in copies
            if value.dtype != arrays[part].dtype
            or (sharded and sharding.variables[part.path] != sharding.taken[part.path])
        ]
        if wanted:
            copy = self._prepared.copy(stage, tuple((part, taken[part].dtype) for part in wanted))
            made = copy([arrays[part] for part in wanted])
            copies.update(zip((keys[part] for part in wanted), made, strict=True))
        return [copies.get(keys[part], array) for part, array in arrays.items()]

    def _from_batch(
        self, each: PiecePrograms, leaves: Sequence[Any]
    ) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        """What a piece reads whole, and its group's micro-batches of what has rows."""
        whole, dealt, stages = {}, {}, self._stages
        splits = each.group.padded % self._step.plan.data == 0
        for i in each.piece.given:
            if (dim := each.dealt_dims.get(i)) is not None:
                stack = leaves[i - 1][(slice(None),) * dim + (self._prepared.rows[each.group],)]
                stack = stack.transpose(dim, *range(dim), *range(dim + 1, stack.ndim))
                spec = self._step.dealt_spec(each.piece, i - 1) if splits else None
                dealt[i] = stages.place(stack, stages.layout(each.stage, spec))
            elif i > len(leaves):
                whole[i] = self._opened[Wanted("count", i - 1 - len(leaves), each.stage)]
            elif i:
                whole[i] = stages.place(leaves[i - 1], stages.layout(each.stage))
        return whole, dealt


def _sums_key(each: PiecePrograms) -> tuple[int, tuple[Part, ...]]:
    """Micro-batches of either size add to the same sums."""
    return each.index, tuple(each.function.trained)
