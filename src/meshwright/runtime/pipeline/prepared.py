"""A pipeline step's static part: its programs and their dispatch order, for one batch shape."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from meshwright.frontends.base import is_inexact
from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Value
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.microbatches import divide
from meshwright.parallel.data.partial_sums import Group
from meshwright.parallel.data.split import Split
from meshwright.parallel.pipeline.pieces import Piece
from meshwright.parallel.pipeline.staging import schedule_of
from meshwright.runtime import guard
from meshwright.runtime.pipeline.across import Argument, Pipeline, closing, opening
from meshwright.runtime.pipeline.piece_programs import PiecePrograms
from meshwright.schedules import Action
from meshwright.schedules.simulator import dispatch_order
from meshwright.sharding.placement import place


class Prepared:
    """A pipeline's programs, and the order of their actions, for one shape of batch."""

    def __init__(
        self, pipeline: Pipeline, analysis: BatchAnalysis, microbatches: int, train: bool
    ) -> None:
        self.pipeline, self.train = pipeline, train
        plan, stages = pipeline.plan, pipeline.stages
        self.microbatching = microbatching = divide(
            analysis, plan, microbatches, pipeline.sharding.variables
        )
        self.group_of = [group for group in microbatching.groups for _ in range(group.count)]
        count, pieces = len(self.group_of), range(plan.stages * plan.chunks)
        if train:
            schedule = schedule_of(plan, count)
            self.order, self.split = dispatch_order(schedule), schedule.split
        else:
            forward = (Action("forward", i, piece) for i in range(count) for piece in pieces)
            self.order = tuple(sorted(forward, key=lambda action: action.microbatch + action.piece))
            self.split = frozenset()

        self.programs: dict[Group, list[PiecePrograms]] = {}
        for group, body in microbatching.bodies.items():
            cut = pipeline.partition.pieces(analysis.whole, body, plan.remat if train else "none")
            active = _active(cut, microbatching.split, pipeline.task.trained) if train else set()
            if self.split:
                cut = [_with_stacks_written_out(piece) for piece in cut]
            self.programs[group] = [
                PiecePrograms(
                    piece,
                    microbatching,
                    group,
                    pipeline.sharding,
                    mesh,
                    pipeline.task.task.seed,
                    active,
                )
                for piece, mesh in zip(cut, [*stages.meshes] * plan.chunks, strict=True)
            ]
        self.constants = {
            each: [
                place(v.data, stages.layout(index % plan.stages)) for v in each.constants.values()
            ]
            for index, each in self.every_program()
        }
        self.wanted = sorted(self._wanted())
        self.opening = opening(pipeline, microbatching.split, self.wanted)
        self.streams = guard.streams(analysis.whole)
        self.closing = functools.cache(
            functools.partial(closing, pipeline, microbatching, self._partials())
        )
        """For each kind of closing, its programs. Those of a probe are seldom needed."""
        self.closing("step" if train else "evaluation")  # Whatever it refuses, it refuses now.

    def programs_of(self, microbatch: int) -> list[PiecePrograms]:
        return self.programs[self.group_of[microbatch]]

    def every_program(self) -> list[tuple[int, PiecePrograms]]:
        return [pair for programs in self.programs.values() for pair in enumerate(programs)]

    def _wanted(self) -> set[tuple[str, int, int]]:
        split, found = self.microbatching.split, set()
        first = 1 + len(split.whole.leaves)
        for index, each in self.every_program():
            stage = index % self.pipeline.plan.stages
            found |= {("count", i - first, stage) for i in each.piece.given if i >= first}
            differentiated = set(each.piece.results) & set(
                split.differentiated if self.train else ()
            )
            found |= {("cotangent", i, stage) for i in differentiated}
        return found

    def _partials(self) -> Argument:
        """For each group, the stacked shares of each partial sum."""
        stacks = {
            (each.group.first, which): (stack, index % self.pipeline.plan.stages)
            for index, each in self.every_program()
            for which, stack in zip(each.piece.results, jax.eval_shape(each.empty)[1], strict=True)
        }
        ordered = [stacks[key] for key in sorted(stacks)]
        return Argument.whole([stack for stack, _ in ordered], [stage for _, stage in ordered])


def _active(pieces: Sequence[Piece], split: Split, trained: Sequence[str]) -> set[Value]:
    """The floating-point values that depend on a trained weight, and on which the loss depends."""
    ops, paths = tuple(op for piece in pieces for op in piece.graph.ops), set(trained)
    weights: list[Value] = []
    needed: set[Value] = set()
    for piece in pieces:
        held = zip(piece.parts, piece.graph.inputs, strict=False)
        weights += [value for part, value in held if part.path in paths]
        shares = zip(piece.results, piece.graph.outputs[len(piece.sent) :], strict=False)
        needed.update(value for index, value in shares if index in split.differentiated)
    for op in reversed(ops):
        if op.name != "stop_gradient" and not needed.isdisjoint(op.outputs):
            needed.update(filter(is_inexact, op.inputs))
    return needed & Graph((), ops, ()).reached(weights)


def _with_stacks_written_out(piece: Piece) -> Piece:
    """A loop over layers cannot leave its weights' gradients for later, so it is written out."""
    weights = piece.graph.reached(piece.graph.inputs[: len(piece.parts)])
    weights -= piece.graph.reached(piece.graph.inputs[len(piece.parts) :])

    def is_stack(op: Any) -> bool:
        stacked = bodies.stacked(op)
        return not weights.isdisjoint(stacked)

    ops = tuple(
        op.replace(params={**op.params, "written_out": True}) if is_stack(op) else op
        for op in piece.graph.ops
    )
    return dataclasses.replace(piece, graph=dataclasses.replace(piece.graph, ops=ops))
