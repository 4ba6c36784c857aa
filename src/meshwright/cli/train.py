"""`meshwright train`."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import meshwright as mw
from meshwright.cli import options, output, targets
from meshwright.cli.export import Exports, Overwrite
from meshwright.cli.flags import Given
from meshwright.cli.pins import Pins, with_pins
from meshwright.cli.recipe import Recipe, Target, with_learning, with_shape
from meshwright.distributed import launcher, membership
from meshwright.errors import Error, listing
from meshwright.storage.places import locate

Record = dict[str, Any]


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=help)


@with_pins
@with_learning
@with_shape
def train(
    context: typer.Context,
    name: options.TargetName,
    *,
    data: options.DataFiles = None,
    processes: Annotated[int, _count("Processes to start on this machine.")] = 1,
    cpu_devices: options.CpuDevices = None,
    plan_file: Annotated[
        Path | None, typer.Option("--plan", metavar="FILE", help="A plan from `plan --save`.")
    ] = None,
    checkpoints: Annotated[Path | None, options.folder("Save here, and resume from here.")] = None,
    resume_anyway: Annotated[
        bool,
        typer.Option("--resume-anyway", help="Resume even a run with other weights or data."),
    ] = False,
    save_every: Annotated[int | None, _count("Steps between saves. Default: ten minutes.")] = None,
    restarts: Annotated[int, _count("Times to resume after a process dies.", least=0)] = 0,
    eval_every: Annotated[int | None, _count("Steps between evaluations of held-out data.")] = None,
    export: Annotated[
        Path | None, options.folder("Write a Hugging Face folder at the end.")
    ] = None,
    export_adapter: Annotated[
        Path | None, options.folder("Write the adapters at the end, as PEFT loads them.")
    ] = None,
    overwrite: Overwrite = False,
    metrics_file: Annotated[
        Path | None,
        typer.Option("--metrics", metavar="FILE", help="Add a line of JSON for each step."),
    ] = None,
    tensorboard: Annotated[
        Path | None, options.folder("Write the metrics for TensorBoard.")
    ] = None,
    profile: Annotated[
        Path | None,
        options.folder("Write a trace of three steps, for Perfetto."),
    ] = None,
    as_json: options.AsJson = False,
    shape: Given,
    learning: Given,
    pins: Pins,
) -> None:
    """Show the plan, and train by it."""
    recipe = Recipe(files=options.data_files(context, data), **shape, **learning)
    for flag, used, other, given in (
        ("--save-every", save_every, "--checkpoints FOLDER", checkpoints),
        ("--resume-anyway", resume_anyway, "--checkpoints FOLDER", checkpoints),
        ("--restarts", restarts, "--checkpoints FOLDER", checkpoints),
        ("--overwrite", overwrite, "--export FOLDER", export or export_adapter),
        ("--eval-every", eval_every, "--held-out SHARE", recipe.held_out or name.endswith(".py")),
    ):
        if used and not given:
            raise Error(f"{flag} needs {other}. Add it.")
    if plan_file and pins:
        raise Error(f"--plan sets the whole plan. Leave out the pins ({listing(list(pins))}).")
    if (processes > 1 or restarts) and membership.current() is None:
        raise typer.Exit(launcher.launch(["-m", "meshwright", *context.obj], processes, restarts))

    with output.opened(as_json) as out, targets.opened(name, recipe, cpu_devices) as target:
        if target.data is None:
            raise Error(f"'{name}' defines no `data`. Add an iterable of batches by that name.")
        found = target.data()
        beside = [
            locate(path) for path in (checkpoints, metrics_file, tensorboard, profile) if path
        ]
        if eval_every and found.held_out is None:
            raise Error(f"--eval-every needs batches to evaluate. Define `eval_data` in '{name}'.")
        exports = Exports(
            export and locate(export), export_adapter and locate(export_adapter), overwrite, beside
        )
        exports.check(name, target.task)
        plan = _saved_plan(plan_file, name, target) if plan_file else target.plan(pins)
        out.say(plan)
        if found.summary:
            out.say(f"\n{found.summary}")
        trainer = mw.Trainer(target.task, plan)
        fit = functools.partial(
            trainer.fit,
            found.batches,
            found.steps,
            checkpoints,
            save_every=save_every,
            eval_batches=found.held_out,
            eval_every=eval_every,
            log=functools.partial(_report, target, out),
            metrics=metrics_file,
            tensorboard=tensorboard,
            profile=profile,
        )
        history = _resuming(fit, trainer, checkpoints, resume_anyway)
        ends = {record["step"]: record["loss"] for record in history[:1] + history[-1:]}
        losses = ", ".join(f"{loss:.4g} at step {step}" for step, loss in ends.items())
        out.say(f"Loss {losses}" if losses else f"Step {trainer.steps} is done already.")
        for line in exports.write(trainer, target.describe_export):
            out.say(line)
        if target.sample is not None and not as_json:
            model = trainer.model()  # Every process takes part in gathering it.
            if output.speaks():
                out.say(f"\nGenerated text:\n{target.sample(model)}")


def _resuming(
    fit: Callable[[], list[Record]], trainer: "mw.Trainer", folder: Path | None, anyway: bool
) -> list[Record]:
    from meshwright.training.identity import AnotherRunError

    try:
        return fit()
    except AnotherRunError as error:
        if not anyway or folder is None:
            raise Error(
                f"{error.cause}\nGive this run a folder of its own. To go on from that checkpoint "
                "all the same, add --resume-anyway."
            ) from None
    trainer.restore(folder)
    return fit()


def _report(target: Target, out: output.Output, record: Record) -> None:
    for size in ("rows", "tokens"):
        record.pop(size, None)
    if (loss := record.get("eval_loss")) is not None:
        line = f"Held-out loss {loss:.4f} at step {record['step']}"
        if target.predicts_tokens:
            too_large = loss > math.log(sys.float_info.max)
            record["perplexity"] = math.inf if too_large else math.exp(loss)
            line += f", perplexity {record['perplexity']:.2f}"
        out.say(line)
    out.record(**record)


def _saved_plan(path: Path, name: str, target: Target) -> "mw.Plan":
    import jax

    from meshwright.task import traced

    plan = mw.Plan.load(path)
    if plan.report.fingerprint not in (None, traced(target.task).fingerprint):
        raise Error(
            f"The plan in '{path}' was made for another model than '{name}': the paths, shapes or "
            "types of the variables differ. Give the target and the flags that it was made with."
        )
    if plan.devices != jax.device_count():
        raise Error(
            f"The plan in '{path}' is for {plan.devices} devices, and this job has "
            f"{jax.device_count()}. Plan again for these, or run on {plan.devices}."
        )
    return plan
