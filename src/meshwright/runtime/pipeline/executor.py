"""The schedule executor: one host thread dispatches every stage's actions asynchronously.

GPipe, 1F1B, Zero Bubble and a user's own schedule all run through this one loop.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.ir.graph import Value
from meshwright.parallel.data.partial_sums import wide
from meshwright.parallel.data.reduction import rows_spec
from meshwright.parallel.pipeline.pieces import Part
from meshwright.parallel.state import DATA, without_data
from meshwright.runtime.engine import Placed
from meshwright.runtime.guard import Controls, Mode
from meshwright.runtime.pipeline.across import Closing, result_count
from meshwright.runtime.pipeline.piece_programs import PiecePrograms
from meshwright.runtime.pipeline.prepared import Prepared
from meshwright.schedules import Action
from meshwright.sharding.layouts import uses
from meshwright.sharding.placement import place


def execute(prepared: Prepared, batch: Placed, controls: Controls) -> Sequence[jax.Array]:
    """Run a step or an evaluation, as a `Program` does."""
    run = _Run(prepared, batch, controls)
    for action in prepared.order:
        (run.forward if action.kind == "forward" else run.backward)(action)
    return run.finish()


class _Run:
    """One step's arrays. Each is dropped, and so freed, by the last action that reads it."""

    def __init__(self, prepared: Prepared, batch: Placed, controls: Controls) -> None:
        self._prepared, self._pipeline, self._controls = prepared, prepared.pipeline, controls
        self._stages, variables = self._pipeline.stages, self._pipeline.variables
        self._count = self._pipeline.plan.stages
        self._inputs = [*(variables.parts[p] for p in self._pipeline.partition.parts)]
        self._inputs += [controls.packed(), *batch.arrays]
        self._opened = dict(zip(prepared.wanted, prepared.opening(self._inputs), strict=True))

        self._fixed, self._whole, self._dealt, self._partials = {}, {}, {}, {}
        self._sums: dict[tuple[int, tuple[Part, ...]], list[Any]] = {}
        self._state: dict[tuple[int, Part], Any] = {}
        self._copies: dict[tuple[int, Part, Any], Any] = {}
        for index, each in prepared.every_program():
            stage = index % self._count
            self._fixed[each] = [*self._weights(each, stage), *prepared.constants[each]]
            written = each.piece.written
            self._state |= {
                (index, p): x for p, x in zip(written, variables.on(written, stage), strict=True)
            }
            self._whole[each], self._dealt[each] = self._given(each, batch.arrays, stage)
            key = index, tuple(each.trained)
            sums, self._partials[each] = each.empty()
            self._sums.setdefault(key, sums)
        self._inbox: dict[tuple[int, int], dict[Value, Any]] = collections.defaultdict(dict)
        self._back: dict[tuple[int, Value], list[Any]] = collections.defaultdict(list)
        self._residuals: dict[tuple[int, int], Any] = {}

    def forward(self, action: Action) -> None:
        number, index = action.microbatch, action.piece
        programs, stage = self._prepared.programs_of(number), index % self._count
        each, inbox = programs[index], self._inbox.pop((number, index), {})
        self._stages.make_room(stage)
        token, state, sent, residuals, self._partials[each] = each.forward(
            self._fixed[each],
            [self._state[index, part] for part in each.piece.written],
            np.array([self._controls.step, number], np.uint32),
            self._whole[each],
            self._dealt[each],
            [inbox[value] for value in each.piece.received],
            self._partials[each],
        )
        self._stages.queued(stage, token)
        self._state |= {(index, p): x for p, x in zip(each.piece.written, state, strict=True)}
        if self._prepared.train:
            self._residuals[number, index] = residuals
        arrays = dict(zip(each.piece.sent, sent, strict=True))
        for reader in range(index + 1, len(programs)) if arrays else ():
            if values := [value for value in programs[reader].piece.received if value in arrays]:
                moved = self._stages.move([arrays[v] for v in values], reader % self._count)
                self._inbox[number, reader].update(zip(values, moved, strict=True))

    def backward(self, action: Action) -> None:
        """A whole backward pass, or either half of one."""
        number, index = action.microbatch, action.piece
        programs, stage = self._prepared.programs_of(number), index % self._count
        each = programs[index]
        key = index, tuple(each.trained)
        sum_cotangents = {i: self._opened.get(("cotangent", i, stage)) for i in each.piece.results}
        shared = self._fixed[each], sum_cotangents
        residuals = self._residuals.pop((number, index))
        self._stages.make_room(stage)
        if action.kind == "weights":
            token, returned, _, self._sums[key] = each.weights_only(
                *shared, *residuals, self._sums[key]
            )
        else:
            back = [self._back.pop((number, value), []) for value in each.piece.sent]
            if (number, index) in self._prepared.split:
                token, returned, handed, _ = each.inputs_only(*shared, residuals, back, [], [])
                self._residuals[number, index] = residuals, back, handed
            else:
                token, returned, _, self._sums[key] = each.backward(
                    *shared, residuals, back, [], self._sums[key]
                )
        self._stages.queued(stage, token)
        arrays = dict(zip(each.returned, returned, strict=False))
        for source in reversed(range(index)) if arrays else ():
            if values := [value for value in programs[source].piece.sent if value in arrays]:
                moved = self._stages.move([arrays[v] for v in values], source % self._count)
                for value, array in zip(values, moved, strict=True):
                    self._back[number, value].append(array)

    def finish(self) -> list[jax.Array]:
        """The loss's tail and, in training, the update."""
        prepared, pipeline, variables = self._prepared, self._pipeline, self._pipeline.variables
        stacks = {
            (each.group.first, index): stack
            for each, partials in self._partials.items()
            for index, stack in zip(each.piece.results, partials, strict=True)
        }
        args = [*self._inputs, *(stacks[key] for key in sorted(stacks))]
        split, mode = prepared.microbatching.split, self._controls.mode
        kind: Closing = "probe" if mode == Mode.PROBE else "step"
        kind = kind if prepared.train else "evaluation"
        weights = variables.of(pipeline.task.trained)
        slots, state = pipeline.slots.of(list(pipeline.slots)), variables.of(split.whole.changed)
        self._fixed.clear()
        self._copies.clear()
        if prepared.train:
            args += [*self._reduced(weights), *(pipeline.slots.parts[part] for part in slots)]
            args += [*self._new_state(state), pipeline.last_kept]
        outputs = iter(prepared.closing(kind)(args))
        size = result_count(pipeline.task, split, kind)
        results = list(itertools.islice(outputs, size * len(self._stages.speakers)))
        if kind == "step":
            for holdings, parts in (
                (variables, weights),
                (pipeline.slots, slots),
                (variables, state),
            ):
                holdings.write(parts, list(itertools.islice(outputs, len(parts))))
            (pipeline.last_kept,) = outputs
        elif mode == Mode.ALWAYS:
            streams = variables.of(prepared.streams)
            variables.write(streams, self._new_state(streams))
        return [self._stages.readable(results[i::size]) for i in range(size)]

    def _new_state(self, parts: Sequence[Part]) -> list[Any]:
        """Each part where it is kept, as the first piece that writes it left it."""
        variables = self._pipeline.variables
        new = {part: array for (_, part), array in reversed(self._state.items())}
        return [
            self._stages.move([new.get(part, variables.parts[part])], variables.homes[part])[0]
            for part in parts
        ]

    def _reduced(self, parts: Sequence[Part]) -> list[Any]:
        """Each part's gradient where the part is kept, added over replicas and over its readers."""
        variables, sharding = self._pipeline.variables, self._pipeline.sharding
        found: dict[Part, list[Any]] = collections.defaultdict(list)
        for index, each in self._prepared.every_program():
            if sums := self._sums.pop((index, tuple(each.trained)), None):
                self._stages.make_room(index % self._count)
                for part, gradient in zip(each.trained, each.reduce(sums), strict=True):
                    found[part] += self._stages.move([gradient], variables.homes[part])
        for part in parts:
            if not found[part]:
                array = variables.parts[part]
                layout = self._stages.layout(variables.homes[part], sharding.gradients[part.path])
                found[part].append(_zeros(array.shape, wide(array.dtype), layout)())
        return [functools.reduce(jnp.add, found[part]) for part in parts]

    def _weights(self, each: PiecePrograms, stage: int) -> list[Any]:
        """Parts as a piece reads them. They are cast and gathered here, once for the step."""
        variables, plan = self._pipeline.variables, self._pipeline.plan
        keys, wanted = [], {}
        arrays = variables.on(each.fixed, stage)
        for part, array in zip(each.fixed, arrays, strict=True):
            spec = variables.specs[part.path]
            gathers = plan.data > 1 and not plan.regather and uses(spec, DATA)
            keys.append((stage, part, each.casts.get(part, array).dtype))
            if (gathers or part in each.casts) and keys[-1] not in self._copies:
                layout = self._stages.layout(stage, without_data(spec) if gathers else spec)
                wanted[keys[-1]] = array, layout
        if wanted:
            stored, layouts = zip(*wanted.values(), strict=True)
            copy = _copy(tuple(dtype for *_, dtype in wanted), layouts)
            self._copies.update(zip(wanted, copy(stored), strict=True))
        return [self._copies.get(key, array) for key, array in zip(keys, arrays, strict=True)]

    def _given(
        self, each: PiecePrograms, leaves: Sequence[Any], stage: int
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        """What a piece reads whole, and its group's micro-batches of what has rows."""
        whole, dealt, group = {}, {}, each.group
        rows = np.minimum(np.arange(group.padded), group.rows - 1) * len(self._prepared.group_of)
        picks = np.arange(group.first, group.first + group.count)[:, None] + rows
        for i in each.piece.given:
            if (dim := each.dealt_dims.get(i)) is not None:
                stack = leaves[i - 1][(slice(None),) * dim + (picks,)]
                stack = stack.transpose(dim, *range(dim), *range(dim + 1, stack.ndim))
                splits = group.padded % self._pipeline.plan.data == 0
                dealt[i] = place(
                    stack, self._stages.layout(stage, rows_spec(dim + 1 if splits else None))
                )
            elif i > len(leaves):
                whole[i] = self._opened["count", i - 1 - len(leaves), stage]
            elif i:
                whole[i] = place(leaves[i - 1], self._stages.layout(stage))
        return whole, dealt


@functools.lru_cache(maxsize=256)
def _copy(dtypes: tuple[Any, ...], layouts: tuple[Any, ...]) -> Any:
    def copy(arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            x if x.dtype == t else x.astype(t) for x, t in zip(arrays, dtypes, strict=True)
        )

    return jax.jit(copy, out_shardings=layouts)


@functools.lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: Any, layout: Any) -> Any:
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=layout)
