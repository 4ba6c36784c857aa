"""Plans under which kernels are tested, and what their steps hold."""

import math

import jax
from jax.extend import core
from oracle import assert_matches

from meshwright.hardware.targets import Target
from meshwright.runtime.dry_run import dry_run
from meshwright.task import traced

PLANS = [
    {"data": 2},
    {"data": 3, "microbatches": 2, "remat": "selective"},
    {"data": 2, "shard": "weights", "regather": True, "remat": "full"},
    {"tensor": 2},
    {"tensor": 4, "sequence_parallel": True, "remat": "selective"},
    {"data": 2, "tensor": 2, "microbatches": 2},
    {"data": 2, "tensor": 4, "shard": "weights", "regather": True, "remat": "full"},
    {"stages": 2, "microbatches": 2, "schedule": "1f1b"},
    {"data": 2, "tensor": 2, "stages": 2, "microbatches": 2, "schedule": "zero-bubble"},
]


def notes_after_matching(task, **pins):
    """Assert that a step is the plain loop's. Returns the plan's notes."""
    return " ".join(assert_matches(task, [task.batch], **pins).plan.notes)


def equations(task, plan):
    """Those of every program of a step, and of all that they call."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    devices = jax.devices()[: plan.devices]
    run = dry_run(traced(task), plan, devices, Target.of(devices))
    return [x for program in run.programs for x in walk(program.traced.jaxpr.jaxpr)]


def largest_array(task, plan):
    """The elements of the largest array that a step computes."""
    made = (value.aval for equation in equations(task, plan) for value in equation.outvars)
    return max(math.prod(getattr(each, "shape", ())) for each in made)
