"""`meshwright verify`."""

from typing import Any

import typer

import meshwright as mw
from meshwright.cli import options, output, targets
from meshwright.cli.flags import Given
from meshwright.cli.pins import Pins, with_pins
from meshwright.cli.recipe import Recipe, Target, with_shape
from meshwright.errors import Error


@with_pins
@with_shape
def verify(
    context: typer.Context,
    name: options.TargetName,
    *,
    data: options.DataFiles = None,
    cpu_devices: options.CpuDevices = None,
    as_json: options.AsJson = False,
    shape: Given,
    pins: Pins,
) -> None:
    """Compare a plan with a plain one-device loop. Exit 1 if they differ."""
    recipe = Recipe(files=options.data_files(context, data), **shape)
    with output.opened(as_json) as out, targets.opened(name, recipe, cpu_devices) as target:
        batch = _first_batch(name, target)
        plan = target.plan(pins)
        out.say(plan)
        report = mw.verify(target.task, plan, batch)
        out.say(report)
        out.record(
            agrees=bool(report),
            reference=report.reference,
            loss=float(report.loss),
            gradients={path: float(worst) for path, worst in report.gradients.items()},
            tolerance=report.tolerance,
            notes=list(report.notes),
        )
    if not report:
        raise typer.Exit(1)


def _first_batch(name: str, target: Target) -> Any:
    import jax

    if target.data is not None:
        for batch in target.data().batches:
            return batch
    example = target.task.batch
    if any(isinstance(leaf, mw.Spec | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(example)):
        raise Error(
            f"'{name}' has no batch to verify on: its task's example holds shapes without values. "
            "Define `data` with at least one batch, or give the task an example of real arrays."
        )
    return example
