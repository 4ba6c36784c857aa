"""The ends of a step, partitioned over a pipeline's stages.

Each is traced as for one device, rewritten for stacks that are held in parts, and cut into phases.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import wide
from meshwright.ir.extract import prune
from meshwright.ir.graph import Value
from meshwright.ir.inlining import inlined
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.slicing import Spans, in_parts
from meshwright.ir.trace import trace
from meshwright.lowering.step import Step
from meshwright.parallel.pipeline.pieces import Part
from meshwright.runtime import guard
from meshwright.runtime.ends import Closing, Ends, Pending, result_count
from meshwright.runtime.engine import Engine
from meshwright.runtime.holdings import Holdings
from meshwright.runtime.pipeline.phased import Phased
from meshwright.runtime.pipeline.piece_programs import Arrays
from meshwright.runtime.stages import Stages

Destination = int | tuple[Holdings, str]
"""Where an output goes: whole to a stage, or to where a variable or optimizer state is stored."""


class Wanted(NamedTuple):
    """A result of the head that a stage needs: a count, or the cotangent of a partial sum."""

    kind: Literal["count", "cotangent"]
    number: int
    stage: int
    group: int = 0


@dataclasses.dataclass(frozen=True)
class Argument:
    """A list of arrays: their shapes, how each is cut, and the stage of every part."""

    shapes: Sequence[Any]
    spans: Sequence[Spans | None]
    homes: Sequence[int | None]
    donated: Sequence[tuple[int, Part] | None]
    """For each part that is given up, the identity of its holdings and the part."""

    @classmethod
    def stored(
        cls,
        holdings: Holdings,
        paths: Sequence[str],
        shapes: Mapping[str, Any],
        donated: Callable[[str], bool] = lambda path: False,
    ) -> "Argument":
        """Arrays that lie where these variables, or this optimizer state, do."""
        parts = holdings.of(paths)
        return cls(
            [shapes[path] for path in paths],
            [holdings.held[path].spans for path in paths],
            [holdings.homes[part] for part in parts],
            [(id(holdings), part) if donated(part.path) else None for part in parts],
        )

    @classmethod
    def whole(cls, shapes: Sequence[Any], homes: Sequence[int | None]) -> "Argument":
        return cls(shapes, [None] * len(shapes), homes, [None] * len(shapes))


def across(
    name: str,
    fn: Callable[..., Sequence[Any]],
    arguments: Sequence[Argument],
    targets: Sequence[Destination],
    stages: Stages,
) -> Phased:
    """`fn`, which takes a list for each argument, as a function of all their parts."""

    def flat(*arrays: Any) -> Sequence[Any]:
        rest = iter(arrays)
        return fn(*(list(itertools.islice(rest, len(each.shapes))) for each in arguments))

    # A branch would hold all the variables in one operation, as in `optax.MultiSteps`.
    graph = inlined(trace(flat, [x for each in arguments for x in each.shapes]), "cond")
    graph = prune(graph, effects=True)
    given_up = {x: i for i, x in enumerate(x for each in arguments for x in each.donated) if x}
    spans, donated = {}, {}
    places: list[tuple[int, P]] = []
    for i, target in enumerate(targets):
        if isinstance(target, int):
            places.append((target, P()))
        else:
            holdings, path = target
            spans[i] = holdings.held[path].spans
            for part in holdings.of([path]):
                if (id(holdings), part) in given_up:
                    donated[len(places)] = given_up[id(holdings), part]
                places.append(holdings.target(part))
    graph = in_parts(graph, dict(enumerate(s for each in arguments for s in each.spans)), spans)
    return Phased(
        name, graph, [h for each in arguments for h in each.homes], places, stages, donated
    )


def opening(
    engine: Engine, step: Step, wanted: Sequence[Wanted], partials: Argument | None = None
) -> Phased:
    """From `(*variables, controls, *leaves)`, and a first pass's `partials`, to `wanted`."""

    def head(variables: Arrays, batch: Arrays, stacks: Arrays | None = None) -> Arrays:
        ends = Ends(step, Interpreter(), variables, batch[0], batch[1:])
        pulls = any(each.kind == "cotangent" for each in wanted)
        found = (
            ends.cotangents(None if stacks is None else _by_group(step, stacks)) if pulls else {}
        )
        return [
            ends.counts[x.number] if x.kind == "count" else found[x.number][x.group] for x in wanted
        ]

    arguments = [*_loss_arguments(engine, step, replaced=()), *([partials] if partials else [])]
    return across("head", head, arguments, [each.stage for each in wanted], engine.stages)


def _by_group(step: Step, stacks: Arrays) -> list[Arrays]:
    count = len(step.microbatches.split.partial_sums)
    return [stacks[i * count : (i + 1) * count] for i in range(len(step.microbatches.groups))]


def closing(engine: Engine, step: Step, partials: Argument, kind: Closing) -> Phased:
    """From `(*variables, controls, *leaves, *partials)` to the results for each of the speakers.

    A step and a probe also take the arrays of `Pending`. After its results, a step returns the
    weights, the optimizer state, the model's state and whether it was kept.
    """
    task, speakers, changed = step.task, engine.stages.speakers, step.loss.changed

    def tail(variables: Arrays, batch: Arrays, stacks: Arrays, *rest: Arrays) -> Arrays:
        ends = Ends(step, Interpreter(), variables, batch[0], batch[1:])
        pending = Pending._make([*rest[:3], *rest[3]]) if rest else None
        results, new, kept = ends.close(kind, _by_group(step, stacks), pending)
        return [*results] * len(speakers) + jax.tree.leaves([new, kept])

    arguments = [*_loss_arguments(engine, step, task.trained if kind == "step" else ()), partials]
    targets: list[Destination] = [s for s in speakers for _ in range(result_count(step, kind))]
    shapes, slots = task.abstract_model.shapes, {slot.path: slot for slot in task.slots}
    if kind != "evaluation":
        sums = {path: Value(x.shape, wide(x.dtype)) for path, x in shapes.items()}
        arguments += [
            Argument.stored(engine.variables, task.trained, sums),
            Argument.stored(engine.slots, list(slots), slots, lambda path: kind == "step"),
            Argument.stored(engine.variables, changed, shapes),
            Argument.whole([Value((), np.dtype(bool))], [0]),
        ]
    if kind == "step":
        targets += [(engine.variables, path) for path in task.trained]
        targets += [(engine.slots, path) for path in slots]
        targets += [*((engine.variables, path) for path in changed), 0]
    return across("update", tail, arguments, targets, engine.stages)


def _loss_arguments(engine: Engine, step: Step, replaced: Sequence[str]) -> list[Argument]:
    homes, placement = engine.variables.homes, step.staging.placement
    # A tied weight has been sent to another stage, and what was sent cannot be donated.
    alone = set(replaced) - {
        part.path
        for pieces in step.pieces.values()
        for piece, stage in zip(pieces, placement, strict=True)
        for part in piece.parts
        if homes[part] != stage
    }
    shapes = step.task.abstract_model.shapes
    batch = [Value.like(guard.Controls(0).packed()), *step.loss.batch.leaves]
    return [
        Argument.stored(engine.variables, step.loss.paths, shapes, alone.__contains__),
        Argument.whole(batch, [None] * len(batch)),
    ]
