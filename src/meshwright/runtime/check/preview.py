"""Compiling a plan's step from shapes alone, to report its collectives."""

import collections
import dataclasses
from typing import Any

import jax

from meshwright.hardware.targets import Target
from meshwright.plans.plan import Plan
from meshwright.runtime.check.collectives import collectives, compiled
from meshwright.runtime.dry_run import dry_run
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
    devices = jax.devices()[: plan.devices]
    found = dry_run(traced(task), plan, devices, Target.of(devices), lambda x: compiled(x.lower()))
    each = [(send.program, "send", "stages", n, send.nbytes) for send, n in found.sends.items()]
    for program in found.programs:
        for one, n in collectives(program.compiled.as_text() or "", plan.tensor).items():
            each.append((program.name, one.kind, one.axis, n * program.calls, one.nbytes))
    totals: dict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    for part, kind, axis, calls, nbytes in each:
        total = totals[part, kind, axis]
        total[:] = total[0] + calls, total[1] + calls * nbytes
    return [Traffic(*key, *total) for key, total in totals.items()]


def lower_step(task: Task, plan: Plan) -> Any:
    """Lower the step of a plan with one stage for the task's example, allocating nothing."""
    devices = jax.devices()[: plan.devices]
    return dry_run(traced(task), plan, devices, Target.of(devices)).programs[0].traced.lower()
