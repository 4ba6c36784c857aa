"""`meshwright plan`."""

import re
from pathlib import Path
from typing import Annotated

import typer

import meshwright as mw
from meshwright import disk
from meshwright.cli import isolation, options, output, targets
from meshwright.cli.flags import Given
from meshwright.cli.pins import Pins, with_pins
from meshwright.cli.recipe import Recipe, with_shape
from meshwright.errors import Error


@with_pins
@with_shape
def plan(
    context: typer.Context,
    name: options.TargetName,
    *,
    cluster_name: Annotated[
        str | None,
        typer.Option(
            "--cluster",
            metavar="h100:512",
            help="A device and a count, or a TOML file. Default: the devices at hand.",
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory of each device, such as 40GB.")
    ] = None,
    cpu_devices: options.CpuDevices = None,
    data: options.DataFiles = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan for `train --plan`.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report as one page.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Compile the step; show its memory, collectives and kernels."),
    ] = False,
    as_json: options.AsJson = False,
    shape: Given,
    pins: Pins,
) -> None:
    """Find the best plan for a cluster, and explain it. No accelerator is needed."""
    recipe = Recipe(files=options.data_files(context, data), **shape)
    if check and not isolation.in_child():
        raise typer.Exit(isolation.run_in_child(context.obj, as_json))

    from meshwright.cli.report import page
    from meshwright.hardware.compile_targets import compiles_for_gpus
    from meshwright.plans.file import to_json

    cluster = None if cluster_name is None else _cluster(cluster_name, memory)
    if cluster is not None:
        if cpu_devices is not None:
            raise Error("--cluster and --cpu-devices both say what to plan for. Leave one out.")
        # A model that saw a GPU here could ask for kernels that the CPU's compiler lacks.
        cpu_devices = 1 if check and not compiles_for_gpus(cluster) else None
    with (
        output.opened(as_json) as out,
        targets.opened(name, recipe, cpu_devices, weights=False) as target,
    ):
        cluster = cluster or mw.Cluster.local(memory=memory)
        found = target.plan(pins, cluster)
        subject, record = _subject(name, target.task, cluster), to_json(found.report)
        if not as_json:
            out.say(f"{subject}\n{found}")
        if save is not None:
            found.save(save)
        if html is not None:
            disk.write_text(html, page(subject, found, cluster.memory))
        if check:
            from meshwright.runtime.check import result

            out.say("\nCompiling the step, which takes minutes for a deep model.\n")
            try:
                with isolation.compiling(record):
                    checked = mw.check(target.task, found, cluster)
            except Error:
                out.record(**record)
                raise
            out.say(result.verdict(checked) if as_json else checked)
            record |= result.to_json(checked)
            if html is not None:
                tables = [*result.tables(checked), result.findings_table(checked)]
                disk.write_text(html, page(subject, found, cluster.memory, tables))
        out.record(**record)


def _cluster(text: str, memory: str | None) -> "mw.Cluster":
    named = re.fullmatch(r"\s*([^:/\\]+?)\s*:\s*([0-9]+)\s*", text)
    if named and not Path(text).is_file():
        return mw.Cluster(named[1], int(named[2]), memory=memory)
    if text.lower().endswith(".toml") or Path(text).expanduser().is_file():
        return mw.Cluster.load(Path(text).expanduser(), memory=memory)
    raise Error(
        f"--cluster cannot read '{text}'. Give a device and a count, such as h100:512, or a "
        "TOML file."
    )


def _subject(name: str, task: "mw.Task", cluster: "mw.Cluster") -> str:
    from meshwright.cli.symbolic_task import sequence_length
    from meshwright.plans.printing import human_bytes, printable
    from meshwright.task import traced

    length = sequence_length(task)
    batch = f"{traced(task).example.rows:,} rows" + (f" of {length:,} tokens" if length else "")
    devices = f"{cluster.devices:,} x {cluster.name} ({human_bytes(cluster.memory)})"
    return printable(f"{name} on {devices}, with batches of {batch}")
