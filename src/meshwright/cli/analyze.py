"""`meshwright analyze`."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

import meshwright as mw
from meshwright.cli import options, output, targets
from meshwright.cli.recipe import Recipe
from meshwright.errors import Error

_HEADINGS = ("layer", "parameters", "matmul FLOPs", "FLOPs", "backward FLOPs", "activation bytes")


def analyze(
    name: options.TargetName,
    *,
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="b=8,s=1024", help="Numbers for the rows and the sequence length."),
    ] = None,
    depth: Annotated[
        int, typer.Option(min=0, metavar="N", help="Show this many parts of each layer's path.")
    ] = 2,
    as_json: options.AsJson = False,
) -> None:
    """Show what a task's loss costs, layer by layer. Nothing is allocated."""
    from meshwright.cli.symbolic_task import task_cost

    sizes = _sizes(at or [])
    with output.opened(as_json) as out, targets.opened(name, Recipe(), weights=False) as target:
        cost = task_cost(target.task, sizes)
        paths = dict.fromkeys("/".join(path.split("/")[:depth]) for path in cost.layers)
        layers = {path: cost.layers[path] for path in paths if path}
        if not as_json:
            out.say("\n".join([*_table(layers, cost), *(f"Note: {note}" for note in cost.notes)]))
        out.record(
            **_record(cost),
            layers={path: _record(layer) for path, layer in layers.items()},
            notes=list(cost.notes),
        )


def _sizes(flags: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in filter(str.strip, ",".join(flags).split(",")):
        found = re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", item)
        if found is None:
            raise Error(f"--at cannot read '{item}'. Write whole numbers, like --at b=8,s=1024.")
        if sizes.setdefault(found[1], int(found[2])) != int(found[2]):
            raise Error(f"--at gives {found[1]} two values. Keep one.")
    return sizes


def _record(cost: "mw.Cost") -> dict[str, Any]:
    def plain(figure: Any) -> int | str:
        return figure if isinstance(figure, int) else str(figure)

    return {
        "parameters": plain(cost.parameters),
        "matmul_flops": plain(cost.matmul_flops),
        "flops": plain(cost.flops),
        "backward": {key: plain(figure) for key, figure in vars(cost.backward).items()},
        "activation_bytes": plain(cost.activation_bytes),
    }


def _cells(cost: "mw.Cost") -> tuple[str, ...]:
    figures = (cost.parameters, cost.matmul_flops, cost.flops, cost.backward.flops)
    return tuple(
        f"{x:,}" if isinstance(x, int) else str(x) for x in (*figures, cost.activation_bytes)
    )


def _rows(layers: Mapping[str, "mw.Cost"]) -> Iterator[tuple[str, ...]]:
    """A row for each layer, or for each run of numbered layers that cost the same."""
    shown = {"".join(c if c.isprintable() else "?" for c in p): x for p, x in layers.items()}
    runs = itertools.groupby(shown, lambda path: (path.rstrip("0123456789"), _cells(shown[path])))
    for (stem, cells), run in runs:
        first, *rest = run
        yield (f"{first}..{rest[-1].removeprefix(stem)}, each" if rest else first, *cells)


def _table(layers: Mapping[str, "mw.Cost"], total: "mw.Cost") -> list[str]:
    from meshwright.plans.printing import table

    return table([_HEADINGS, *_rows(layers), ("total", *_cells(total))], len(_HEADINGS) - 1)
