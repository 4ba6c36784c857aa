"""Lowering and compiling a plan's step from shapes alone, to report its collectives."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.parallel.state import DATA
from meshwright.planner.review import plan_sharding
from meshwright.plans.plan import Plan
from meshwright.runtime.check.collectives import collectives, compiled
from meshwright.runtime.check.rehearsal import ONCE, rehearse
from meshwright.runtime.guard import Controls
from meshwright.runtime.spmd.engine import Given, Step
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
        parts = rehearse(found, plan, plan_sharding(found, plan), stage_meshes(plan)[0])
    totals: dict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    for part in sorted(parts, key=lambda part: part == ONCE):
        for each, calls in parts[part].items():
            total = totals[part, each.kind, each.axis]
            total[:] = total[0] + calls, total[1] + calls * each.nbytes
    return [Traffic(*key, *total) for key, total in totals.items()]


def lower_step(task: Task, plan: Plan) -> jax.stages.Lowered:
    """Lower the step of a plan with one stage for the task's example, allocating nothing."""
    found, (mesh,) = traced(task), stage_meshes(plan)
    sharding = plan_sharding(found, plan)
    analysis = found.analysis(found.example, True)
    step = Step(found, plan, sharding, mesh, analysis, plan.microbatches, train=True)

    def laid_out(array: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    shapes = found.abstract_model.shapes
    variables = {path: laid_out(shapes[path], spec) for path, spec in sharding.variables.items()}
    return step.function.lower(
        [variables.pop(path) for path in step.written],
        [laid_out(*pair) for pair in zip(found.slots, sharding.slots, strict=True)],
        Given(
            variables,
            [laid_out(leaf, leaf.layout(mesh, DATA).spec) for leaf in found.example.leaves],
            [laid_out(value, P()) for value in step.constants.values()],
            Controls(0).packed(),
            laid_out(np.ones((), bool), P()),
        ),
    )
