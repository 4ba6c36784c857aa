"""The work that spans all stages: the loss's head before a schedule, its tail and the update after.

Each is written as for one device. It is then traced, rewritten for stacks that are held in parts,
and partitioned over the stages.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.ir.extract import prune
from meshwright.ir.graph import Value
from meshwright.ir.inlining import inlined
from meshwright.ir.interpreter import Interpreter
from meshwright.ir.slicing import Spans, in_parts
from meshwright.ir.trace import trace
from meshwright.lowering.microbatches import MicrobatchProgram
from meshwright.parallel.data import partial_sums
from meshwright.parallel.data.reduction import squares
from meshwright.parallel.data.split import Split
from meshwright.parallel.pipeline.pieces import Part, Partition
from meshwright.parallel.state import StateSharding
from meshwright.plans.plan import Plan
from meshwright.runtime import guard
from meshwright.runtime.engine import step_key
from meshwright.runtime.pipeline.holdings import Holdings
from meshwright.runtime.pipeline.phased import Phased
from meshwright.runtime.pipeline.stages import Stages
from meshwright.runtime.update import true_gradients, update
from meshwright.sharding.placement import place
from meshwright.task import TracedTask

Target = int | tuple[Holdings, str]
"""Where an output goes: whole to a stage, or to where a variable or optimizer state is stored."""
Closing = Literal["evaluation", "step", "probe"]


@dataclasses.dataclass
class Pipeline:
    """What all of a pipeline's programs share."""

    task: TracedTask
    plan: Plan
    sharding: StateSharding
    partition: Partition
    stages: Stages
    variables: Holdings
    slots: Holdings
    last_kept: Any = None
    """On the first stage, whether the last step changed the state."""

    def __post_init__(self) -> None:
        self.last_kept = place(np.ones((), bool), self.stages.layout(0))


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
    fn: Callable[..., Sequence[Any]],
    arguments: Sequence[Argument],
    targets: Sequence[Target],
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
    return Phased(graph, [h for each in arguments for h in each.homes], places, stages, donated)


def opening(pipeline: Pipeline, split: Split, wanted: Sequence[tuple[str, int, int]]) -> Phased:
    """From `(*variables, controls, *leaves)` to each wanted `(kind, index, stage)`.

    A kind is "count", or "cotangent" for that of a partial sum.
    """

    def head(variables: list[Any], batch: list[Any]) -> list[Any]:
        given = _given(pipeline, split, variables, batch)
        found = {"count": dict(enumerate(given[len(given) - len(split.counts) :]))}
        if any(kind == "cotangent" for kind, _, _ in wanted):
            scale = guard.loss_scale(split.whole, batch[0])
            cotangents = partial_sums.cotangents(split, Interpreter(), given, scale)
            found["cotangent"] = dict(zip(split.differentiated, cotangents, strict=True))
        return [found[kind][index] for kind, index, _ in wanted]

    arguments = _loss_arguments(pipeline, split, replaced=())
    return across(head, arguments, [stage for *_, stage in wanted], pipeline.stages)


def closing(
    pipeline: Pipeline, microbatching: MicrobatchProgram, partials: Argument, kind: Closing
) -> Phased:
    """From `(*variables, controls, *leaves, *partials)` to the results for each of the speakers.

    A step and a probe also take `(*gradients, *slots, *new state, last_kept)`. After its results,
    a step returns the weights, the optimizer state, the model's state and whether it was kept.
    """
    task, split, speakers = pipeline.task, microbatching.split, pipeline.stages.speakers
    index = {path: i for i, path in enumerate(split.whole.paths)}
    wrt = [index[path] for path in task.trained] if kind != "evaluation" else []
    changed = split.whole.changed

    def tail(
        variables: list[Any], batch: list[Any], stacks: list[Any], *rest: list[Any]
    ) -> list[Any]:
        count = len(split.partial_sums)
        combined = [
            partial_sums.combine(partial, stacks[i::count], microbatching.groups)
            for i, partial in enumerate(split.partial_sums)
        ]
        given = _given(pipeline, split, variables, batch)
        scale = guard.loss_scale(split.whole, batch[0])
        results, direct = partial_sums.finish(split, Interpreter(), given, combined, wrt, scale)
        if kind == "evaluation":
            return results * len(speakers)
        sums, slots, state, (last_kept,) = rest
        sums = [g + direct[i] if i in direct else g for i, g in zip(wrt, sums, strict=True)]
        gradients = guard.unscaled(task, sums, scale)
        loss, norm = results[0], jnp.sqrt(squares(true_gradients(task, gradients)))
        before = [variables[index[path]] for path in changed]
        old = guard.Arrays([variables[i] for i in wrt], slots, before)
        if kind == "probe":
            return [guard.probe(task, old, gradients, loss, norm)] * len(speakers)
        new = guard.Arrays(*update(task, old.weights, slots, gradients, loss), state)
        new, kept = guard.guarded(old, new, loss, norm, batch[0], last_kept)
        results = [*results, norm, *guard.reported(task, new.slots)]
        return [*results * len(speakers), *new.weights, *new.slots, *new.state, kept]

    replaced = task.trained if kind == "step" else ()
    arguments = [*_loss_arguments(pipeline, split, replaced), partials]
    targets: list[Target] = [s for s in speakers for _ in range(result_count(task, split, kind))]
    shapes, slots = task.abstract_model.shapes, {slot.path: slot for slot in task.slots}
    if kind != "evaluation":
        sums = {path: Value(x.shape, partial_sums.wide(x.dtype)) for path, x in shapes.items()}
        arguments += [
            Argument.stored(pipeline.variables, task.trained, sums),
            Argument.stored(pipeline.slots, list(slots), slots, lambda path: kind == "step"),
            Argument.stored(pipeline.variables, changed, shapes),
            Argument.whole([Value((), np.dtype(bool))], [0]),
        ]
    if kind == "step":
        targets += [(pipeline.variables, path) for path in task.trained]
        targets += [(pipeline.slots, path) for path in slots]
        targets += [*((pipeline.variables, path) for path in changed), 0]
    return across(tail, arguments, targets, pipeline.stages)


def result_count(task: TracedTask, split: Split, kind: Closing) -> int:
    """How many results `closing` gives each of the speakers."""
    own = len(split.tail.outputs)
    return {"evaluation": own, "step": own + 1 + len(guard.rate_slots(task)), "probe": 1}[kind]


def _loss_arguments(pipeline: Pipeline, split: Split, replaced: Sequence[str]) -> list[Argument]:
    holders, variables = pipeline.partition.holders, pipeline.variables
    # A tied weight has been sent to another stage, and what was sent cannot be donated.
    alone = {
        path for path in replaced if all(len(holders[part]) == 1 for part in variables.of([path]))
    }
    shapes = pipeline.task.abstract_model.shapes
    batch = [Value.like(guard.Controls(0).packed()), *split.whole.batch.leaves]
    return [
        Argument.stored(variables, split.whole.paths, shapes, alone.__contains__),
        Argument.whole(batch, [None] * len(batch)),
    ]


def _given(pipeline: Pipeline, split: Split, variables: list[Any], batch: list[Any]) -> list[Any]:
    key = jax.random.fold_in(step_key(pipeline.task.task.seed, batch[0][0]), 0)
    inputs = [*variables, key, *batch[1:]]
    return inputs + Interpreter()(split.head, inputs)
