"""`meshwright plan`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import meshwright as mw
from meshwright.cli import isolation, options, output, quotes, quotes_page, targets
from meshwright.cli.clusters import clusters
from meshwright.cli.flags import Given
from meshwright.cli.pins import Pins, with_pins
from meshwright.cli.quotes import Quote, Run
from meshwright.cli.recipe import MAX, Recipe, Target, with_shape_or_max
from meshwright.errors import Error
from meshwright.storage import places
from meshwright.text import html
from meshwright.text.figures import human_bytes
from meshwright.text.terminal import Table, printable, wrapped


def _option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **more)


@with_pins
@with_shape_or_max
def plan(
    context: typer.Context,
    name: options.TargetName,
    *,
    cluster_name: Annotated[
        str | None,
        _option(
            "h100:512",
            "A device and a count, several counts (h100:16,64), slices (tpu-v5p:256x2), or a TOML "
            "file. Default: the devices at hand.",
            "--cluster",
        ),
    ] = None,
    memory: Annotated[str | None, _option("SIZE", "Memory of each device, such as 40GB.")] = None,
    reserve: Annotated[str | None, _option("SHARE", "Memory to leave free, such as 0.1.")] = None,
    tokens: Annotated[str | None, _option("COUNT", "Tokens to train on, such as 1T.")] = None,
    steps: Annotated[int | None, _option("N", "Or steps to train for.", min=1, max=10**12)] = None,
    price: Annotated[str | None, _option("DOLLARS", "The price of a device for an hour.")] = None,
    cpu_devices: options.CpuDevices = None,
    data: options.DataFiles = None,
    save: Annotated[Path | None, _option("FILE", "Write the plan for `train --plan`.")] = None,
    page: Annotated[Path | None, _option("FILE", "Write a report as one page.", "--html")] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Compile the step; show its memory, collectives and kernels."),
    ] = False,
    as_json: options.AsJson = False,
    shape: Given,
    pins: Pins,
) -> None:
    """Find the best plan for a cluster, and what the run costs. No accelerator is needed."""
    run, largest = Run.of_flags(tokens, steps, price), shape.get("rows") == MAX
    if largest:
        if "microbatch_size" in pins:
            raise Error(
                "With --microbatch-size any batch fits. For --batch max, pin --microbatches."
            )
        shape, pins = shape | {"rows": None}, {"microbatches": 1} | pins
    recipe = Recipe(files=options.data_files(context, data), **shape)
    if check and not isolation.in_child():
        raise typer.Exit(isolation.run_in_child(context.obj, as_json))

    from meshwright.hardware.compile_targets import compiles_for_gpus

    sizes = [] if cluster_name is None else clusters(cluster_name, memory, reserve)
    if sizes[1:] and (save is not None or check):
        raise Error(f"--{'check' if check else 'save'} is for one plan. Give --cluster one size.")
    if sizes:
        if cpu_devices is not None:
            raise Error("--cluster and --cpu-devices both say what to plan for. Leave one out.")
        # A model that saw a GPU here could ask for kernels that the CPU's compiler lacks.
        cpu_devices = 1 if check and not compiles_for_gpus(sizes[0]) else None
    with (
        output.opened(as_json) as out,
        targets.opened(name, recipe, cpu_devices, weights=False) as target,
    ):
        sizes = sizes or [mw.Cluster.local(memory=memory, reserve=reserve)]
        found = _quotes(name, target, sizes, pins, run, largest)
        if sizes[1:]:
            _compare(out, name, found, page)
        else:
            _explain(out, name, found[0], run != Run() or largest, save, page, check)


def _quotes(
    name: str, target: Target, sizes: Sequence["mw.Cluster"], pins: Pins, run: Run, largest: bool
) -> list[Quote]:
    """One size that has no plan is no error, unless they all have none."""
    from meshwright.cli.largest_batch import with_largest_batch
    from meshwright.task import traced

    if run.tokens and traced(target.task).example.token_ids is None:
        raise Error(f"The batch of '{name}' has no token ids. Give the run's length with --steps.")
    found: list[Quote] = []
    for cluster in sizes:
        task, best, refusal = target.task, None, None
        try:
            task = with_largest_batch(task, cluster, target.pins | pins) if largest else task
            best = dataclasses.replace(target, task=task).plan(pins, cluster)
        except Error as error:
            if cluster is sizes[-1] and not any(quote.plan for quote in found):
                raise
            refusal = str(error)
        if best is not None and largest:
            note = (
                f"This is the largest batch that fits with microbatches={best.microbatches}. It "
                "takes a frugal plan, so a somewhat smaller batch may train faster."
            )
            best = best.with_report(notes=(note, *best.notes))
        found.append(Quote(run, cluster, task, best, refusal))
    return found


def _compare(out: output.Output, name: str, found: Sequence[Quote], page: Path | None) -> None:
    from meshwright.plans.page import body

    subject = _subject(name, found)
    notes = [f"For {x.size}: {x.refusal}" for x in found if x.refusal]
    planned = [(x.size, x.plan.notes) for x in found if x.plan]
    for note in dict.fromkeys(note for _, own in planned for note in own):
        sizes = [size for size, own in planned if note in own]
        notes.append(note if len(sizes) == len(planned) else f"For {', '.join(sizes)}: {note}")
    if out.records is None:
        listed = ["\nNotes", *(wrapped(f"- {note}") for note in notes)] * bool(notes)
        out.say("\n".join([f"{subject}\n", str(quotes.quotes_table(found)), *listed]))
    if page is not None:
        plans = [
            html.details(f"The plan for {x.size}", body(x.plan.report, x.cluster.memory), True)
            for x in found
            if x.plan
        ]
        elements = [*quotes_page.body(found), *plans, *html.notes(notes)]
        places.write_text(page, html.page(subject, elements))
    out.record(**quotes.to_json(found, plans=True))


def _explain(
    out: output.Output,
    name: str,
    quote: Quote,
    priced: bool,
    save: Path | None,
    page: Path | None,
    check: bool,
) -> None:
    from meshwright.plans.file import to_json
    from meshwright.plans.page import body

    def write(more: Sequence[Table] = ()) -> None:
        if page is not None:
            elements = [*quotes_page.body([quote]) * priced, *body(found.report, cluster.memory)]
            places.write_text(page, html.page(subject, [*elements, *map(html.titled, more)]))

    assert quote.plan is not None
    found, cluster, subject = quote.plan, quote.cluster, _subject(name, [quote])
    record = to_json(found.report) | (quotes.to_json([quote], plans=False) if priced else {})
    if out.records is None:
        out.say(f"{subject}\n{found}" + f"\n\n{quotes.quotes_table([quote])}" * priced)
    if save is not None:
        found.save(save)
    write()
    if check:
        from meshwright.runtime.check import result

        out.say("\nCompiling the step, which takes minutes for a deep model.\n")
        try:
            with isolation.compiling(record):
                checked = mw.check(quote.task, found, cluster)
        except Error:
            out.record(**record)
            raise
        out.say(checked if out.records is None else result.verdict(checked))
        record |= result.to_json(checked)
        write([*result.tables(checked), result.findings_table(checked)])
    out.record(**record)


def _subject(name: str, found: Sequence[Quote]) -> str:
    from meshwright.cli.symbolic_task import sequence_length

    first, length = found[0], sequence_length(found[0].task)
    alike = all(quote.rows == first.rows for quote in found)
    rows = f"batches of {first.rows:,} rows" if alike else "rows"
    batch = f", with {rows}" + f" of {length or 0:,} tokens" * bool(length)
    count = "" if found[1:] else f"{first.cluster.devices:,} x "
    devices = f"{count}{first.cluster.name} ({human_bytes(first.cluster.memory)})"
    return printable(f"{name} on {devices}{batch * bool(alike or length)}")
