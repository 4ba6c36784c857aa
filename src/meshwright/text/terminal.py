"""Tables and paragraphs for a terminal."""

import dataclasses
import textwrap
from collections.abc import Sequence


class SharedText(str):
    """Text that all of a job's processes have. If they print it, only the first is heard."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under their headings, for a terminal or a page. See `table` for the counts."""

    title: str
    rows: Sequence[Sequence[str]]
    right: int = 0
    remarks: int = 0

    def lines(self) -> list[str]:
        return table(self.rows, self.right, self.remarks)

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {line}" for line in self.lines())])


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], right: int = 0, remarks: int = 0) -> list[str]:
    """Rows as aligned lines. Before the last `remarks` columns, `right` are aligned right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if 0 < len(row) - remarks - i <= right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def wrapped(text: str) -> str:
    """A paragraph as lines for a terminal."""
    return textwrap.fill(
        printable(" ".join(text.split())),
        100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
