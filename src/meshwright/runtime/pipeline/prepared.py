"""A pipeline step's static part: its programs and their dispatch order, for one batch shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.frontends.base import wide
from meshwright.lowering.differentiated import differentiated
from meshwright.lowering.step import Step
from meshwright.parallel.data.partial_sums import deal
from meshwright.parallel.pipeline.pieces import Part
from meshwright.runtime import guard
from meshwright.runtime.engine import Engine
from meshwright.runtime.pipeline.across import Argument, Wanted, closing, opening
from meshwright.runtime.pipeline.piece_programs import PiecePrograms
from meshwright.schedules import Action
from meshwright.schedules.simulator import dispatch_order


class Prepared:
    """A pipeline's programs, and the order of their actions, for one shape of batch."""

    def __init__(self, engine: Engine, step: Step) -> None:
        self.engine, self.step, stages = engine, step, engine.stages
        groups, count = step.microbatches.groups, step.microbatches.count
        pieces = range(len(step.staging.placement))
        forward = (Action("forward", i, piece) for i in range(count) for piece in pieces)
        self.forward_order = sorted(forward, key=lambda action: action.microbatch + action.piece)
        self.order = dispatch_order(step.schedule) if step.train else self.forward_order
        self.split = step.schedule.split if step.train else frozenset()
        functions = [differentiated(step, group, stages.meshes) for group in groups]
        by_group = [[PiecePrograms(f, i, stages) for i, f in enumerate(each)] for each in functions]
        self.programs = [each for programs in by_group for each in programs]
        self.of_microbatch = [
            x for g, x in zip(groups, by_group, strict=True) for _ in range(g.count)
        ]
        self.rows = dict(zip(groups, deal(np.arange(step.loss.batch.rows), 0, groups), strict=True))
        """For each group, the numbers of its micro-batches' rows."""
        self.constants = {
            each: [
                stages.place(value.data, stages.layout(each.stage))
                for value in each.function.constants.values()
            ]
            for each in self.programs
        }
        partials, two_pass = self._partials(), step.train and step.microbatches.two_pass
        self.wanted_later = [x for x in sorted(self._wanted()) if two_pass and x.kind != "count"]
        self.wanted = sorted(self._wanted() - {*self.wanted_later})
        self.opening = opening(engine, step, self.wanted)
        self.second_opening = (
            opening(engine, step, self.wanted_later, partials) if two_pass else None
        )
        self.streams = guard.streams(step.loss)
        self.closing = functools.cache(functools.partial(closing, engine, step, partials))
        """For each kind of closing, its programs. Those of a probe are seldom needed."""
        self.closing("step" if step.train else "evaluation")  # Whatever it refuses, it refuses now.
        self.copy, self.total = functools.cache(self._copy), functools.cache(self._total)

    def _copy(self, stage: int, wanted: Sequence[tuple[Part, Any]]) -> Callable[..., Any]:
        """The program that casts parts to these types, and gathers them."""
        stages, specs = self.engine.stages, self.step.sharding.taken

        def copy(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            pairs = zip(arrays, wanted, strict=True)
            return [x if x.dtype == dtype else x.astype(dtype) for x, (_, dtype) in pairs]

        layouts = [stages.layout(stage, specs[part.path]) for part, _ in wanted]
        return stages.jit(copy, stage, "cast and gather", out_shardings=layouts)

    def _total(self, part: Part) -> Callable[..., jax.Array]:
        """The program that adds up the gradients from a part's readers, which may be none."""
        stages, variables = self.engine.stages, self.engine.variables
        shape, dtype = variables.parts[part].shape, wide(variables.parts[part].dtype)

        def total(gradients: Sequence[jax.Array]) -> jax.Array:
            return sum(gradients, jnp.zeros(shape, dtype))

        layout = stages.layout(variables.homes[part], self.step.sharding.gradients[part.path])
        return stages.jit(total, variables.homes[part], "add gradients", out_shardings=layout)

    def _wanted(self) -> set[Wanted]:
        first, found = 1 + len(self.step.loss.leaves), set()
        differentiated = set(self.step.microbatches.split.differentiated if self.step.train else ())
        for each in self.programs:
            found |= {
                Wanted("count", i - first, each.stage) for i in each.piece.given if i >= first
            }
            group, own = self.step.microbatches.groups.index(each.group), {*each.piece.results}
            found |= {Wanted("cotangent", i, each.stage, group) for i in differentiated & own}
        return found

    def _partials(self) -> Argument:
        """For each group, the stacked shares of each partial sum."""
        stacks = {
            (each.group.first, which): (stack, each.stage)
            for each in self.programs
            for which, stack in zip(each.piece.results, jax.eval_shape(each.zeros)[1], strict=True)
        }
        ordered = [stacks[key] for key in sorted(stacks)]
        return Argument.whole([stack for stack, _ in ordered], [stage for _, stage in ordered])
