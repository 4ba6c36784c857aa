"""`meshwright analyze`."""

import re
from typing import Annotated, Any

import typer

import meshwright as mw
from meshwright.cli import options, output, targets
from meshwright.cli.recipe import Recipe
from meshwright.errors import Error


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
    from meshwright.cost.printing import layers_table

    sizes = _sizes(at or [])
    with output.opened(as_json) as out, targets.opened(name, Recipe(), weights=False) as target:
        cost = task_cost(target.task, sizes)
        layers = cost.layers.at_depth(depth)
        if not as_json:
            lines = layers_table(layers, cost).lines()
            out.say("\n".join([*lines, *(f"Note: {note}" for note in cost.notes)]))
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
