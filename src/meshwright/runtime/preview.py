"""A plan's step as programs, built from shapes alone."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.planner.plan import Plan
from meshwright.planner.review import plan_storage
from meshwright.planner.storage import DATA
from meshwright.runtime.collectives import collectives, compiled
from meshwright.runtime.guard import Controls
from meshwright.runtime.rehearsal import ONCE, rehearse
from meshwright.runtime.single import Given, Step
from meshwright.runtime.start import stage_meshes
from meshwright.task import Task, traced


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The collectives of one kind in a part of the step, and their results' bytes on a device."""

    part: str
    kind: str
    axis: str
    calls: int
    nbytes: int


def compile_step(task: Task, plan: Plan) -> list[Traffic]:
    """Compile every program of a step for the task's example, allocating no weights."""
    if plan.stages * plan.chunks == 1:
        parts = {"all": collectives(compiled(lower_step(task, plan)).as_text() or "", plan.tensor)}
    else:
        found = traced(task)
        parts = rehearse(found, plan, plan_storage(found, plan), stage_meshes(plan)[0])
    totals: dict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    for part in sorted(parts, key=lambda part: part == ONCE):
        for each, calls in parts[part].items():
            total = totals[part, each.kind, each.axis]
            total[:] = total[0] + calls, total[1] + calls * each.nbytes
    return [Traffic(*key, *total) for key, total in totals.items()]


def lower_step(task: Task, plan: Plan) -> jax.stages.Lowered:
    """Lower the step of a plan with one stage for the task's example, allocating nothing."""
    found, (mesh,) = traced(task), stage_meshes(plan)
    storage = plan_storage(found, plan)
    study = found.study(found.example, True)
    step = Step(found, plan, storage, mesh, study, plan.microbatches, train=True)

    def laid_out(array: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    shapes = found.blueprint.shapes
    variables = {path: laid_out(shapes[path], spec) for path, spec in storage.variables.items()}
    return step.function.lower(
        [variables.pop(path) for path in step.written],
        [laid_out(*pair) for pair in zip(found.slots, storage.slots, strict=True)],
        Given(
            variables,
            [laid_out(leaf, leaf.layout(mesh, DATA).spec) for leaf in found.example.leaves],
            [laid_out(value, P()) for value in step.constants.values()],
            Controls(0).packed(),
            laid_out(np.ones((), bool), P()),
        ),
    )
