"""Schedules drawn as text: `F3` is micro-batch 3's forward pass, and `F3b` that of chunk two."""

import string
from collections.abc import Collection, Iterable, Mapping, Sequence

from meshwright.schedules.action import Action


def draw(
    rows: Sequence[Sequence[Action]], spans: Mapping[Action, Sequence[float]], chunks: int
) -> str:
    """A line for each stage, from each action's start and end. Dots are idle units of time."""
    labels = [_labels(row, chunks) for row in rows]
    width = 1 + max(len(label) for row in labels for label in row)
    columns = round(max(end for _, end in spans.values()))
    lines = [[".".ljust(width)] * columns for _ in rows]
    for line, row, named in zip(lines, rows, labels, strict=True):
        for action, label in zip(row, named, strict=True):
            first, end = map(round, spans[action])
            cell = label.ljust((end - first) * width - 1, "-" if end - first > 1 else " ") + " "
            line[first:end] = [cell] + [""] * (end - first - 1)
    return _lines(map("".join, lines))


def grid(rows: Sequence[Sequence[Action]], chunks: int, marked: Collection[Action] = ()) -> str:
    """Each stage's actions in order, with brackets around the `marked` ones and what is near."""

    def line(row: Sequence[Action]) -> str:
        cells = _labels(row, chunks)
        places = [place for place, action in enumerate(row) if action in marked]
        for place in places:
            cells[place] = f"[{cells[place]}]"
        if not marked:
            return " ".join(cells)
        start = max(0, places[0] - 8) if places else 0
        return (
            "... " * (start > 0)
            + " ".join(cells[start : start + 16])
            + (" ..." * (start + 16 < len(cells)))
        )

    return _lines(map(line, rows))


def _labels(row: Sequence[Action], chunks: int) -> list[str]:
    suffixes = {
        piece: (string.ascii_lowercase[chunk] if chunk < 26 else f".{chunk}") * (chunks > 1)
        for chunk, piece in enumerate(sorted({action.piece for action in row}))
    }
    return [f"{a.kind[0].upper()}{a.microbatch}{suffixes[a.piece]}" for a in row]


def _lines(rows: Iterable[str]) -> str:
    rows = list(rows)
    digits = len(str(len(rows) - 1))
    return "\n".join(f"stage {n:>{digits}} | {row}".rstrip() for n, row in enumerate(rows))
