"""A cost as a table, with a row for each layer."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from meshwright.text.terminal import Table

if TYPE_CHECKING:
    from meshwright.cost.figures import Cost

_HEADINGS = ("layer", "parameters", "matmul FLOPs", "FLOPs", "backward FLOPs", "activation bytes")


def layers_table(layers: Mapping[str, "Cost"], total: "Cost") -> Table:
    """Each layer's figures, and then the total's."""
    return Table("Cost", [_HEADINGS, *_rows(layers), ("total", *_cells(total))], len(_HEADINGS) - 1)


def _cells(cost: "Cost") -> tuple[str, ...]:
    figures = (cost.parameters, cost.matmul_flops, cost.flops, cost.backward.flops)
    return tuple(
        f"{x:,}" if isinstance(x, int) else str(x) for x in (*figures, cost.activation_bytes)
    )


def _rows(layers: Mapping[str, "Cost"]) -> Iterator[tuple[str, ...]]:
    """A row for each layer, or for each run of numbered layers that cost the same."""
    shown = {"".join(c if c.isprintable() else "?" for c in p): x for p, x in layers.items()}
    runs = itertools.groupby(shown, lambda path: (path.rstrip("0123456789"), _cells(shown[path])))
    for (stem, cells), run in runs:
        first, *rest = run
        yield (f"{first}..{rest[-1].removeprefix(stem)}, each" if rest else first, *cells)
