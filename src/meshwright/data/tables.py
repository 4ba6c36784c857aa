"""The text in a column of Parquet or CSV, which PyArrow reads a batch at a time."""

import contextlib
import csv
import dataclasses
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from meshwright.data.files import DataFile, plain_line_ends
from meshwright.data.records import NoField
from meshwright.errors import Error

if TYPE_CHECKING:
    import pyarrow

LONGEST_ROW = 2**24
"""Of CSV, in bytes."""

_BLOCK, _ROWS = 2**20, 128
_DELIMITERS, _TITLE_LINES, _HEAD = ",;\t|", 20, 2**16
# `DataFile` lets no text hold these characters, so they are free to be marks.
_NO_DELIMITER, _END, _FILL = "\x01", "\x02", "\x03"
_BLANK = re.compile(r"\n[ \t]+(?=\n)")
_FILLING = re.compile(f"{_FILL}(?:[{_DELIMITERS}]*{_FILL})?")
_MISFIT = re.compile(r"Row #(?P<row>\d+): Expected \d+ columns, got (?P<cells>\d+): (?P<text>.*)")


@dataclasses.dataclass(frozen=True)
class Header:
    """Where the table in a CSV file starts, and how it is written."""

    line: int
    delimiter: str
    columns: int
    text_column: int
    quotes: bool
    indent: str
    """The space that is typed after each delimiter, if the header has one."""


def parquet_column(file: DataFile, field: str) -> Iterator[str]:
    """The column's cells, but for the nulls."""
    with _parquet(file) as table:
        if field not in (names := table.schema_arrow.names):
            raise NoField.among(names, field, f"'{file.path}'")
        for batch in table.iter_batches(_ROWS, columns=[field], use_threads=False):
            yield from _texts(batch.column(0), file, field)


def parquet_records(file: DataFile, fields: Collection[str]) -> Iterator[dict[str, Any]]:
    """Each row, with those of these fields that the file has."""
    with _parquet(file) as table:
        names = [name for name in table.schema_arrow.names if name in fields]
        for batch in table.iter_batches(_ROWS, columns=names, use_threads=False):
            yield from batch.to_pylist() if names else [{}]


@contextlib.contextmanager
def _parquet(file: DataFile) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=_BLOCK, pre_buffer=False) as table:
            yield table
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Error(
            f"Data file '{file.path}' cannot be read as Parquet ({error}). Copy it again."
        ) from None


def _texts(column: "pyarrow.Array", file: DataFile, field: str) -> Iterator[str]:
    for cell in column.to_pylist():
        if cell is None:
            continue
        if not isinstance(cell, str | bytes):
            raise Error(
                f"Data file '{file.path}': the field '{field}' holds {column.type}, not text. "
                "Name another field (--field)."
            )
        # Older writers do not mark their strings as such.
        yield plain_line_ends(cell if isinstance(cell, str) else cell.decode())


def csv_header(file: DataFile, field: str) -> Header:
    """The first row that names `field`. Narrower rows above it are a title."""
    head = ""
    for block in file.blocks():
        if len(head := head + block) > _HEAD:
            break
    lines = head[:_HEAD].split("\n")
    above: list[list[str]] = []
    for number, line in enumerate(lines[:_TITLE_LINES]):
        rows = {mark: _cells(line, mark) for mark in _DELIMITERS}
        for mark, names in sorted(rows.items(), key=lambda item: -len(item[1])):
            widest = max((_width(_cells(title, mark)) for title in lines[:number]), default=0)
            if (places := _places(names, field)) and widest < max(_width(names), 2):
                if len(places) > 1:
                    raise file.fault(number + 1, f"two columns are named '{field}'. Rename one.")
                quotes = mark != "\t" or _is_quoted(lines[number:-1])
                delimiter = mark if len(names) > 1 else _NO_DELIMITER
                spaced = places[0] and line.count(f"{mark} ") == len(names) - 1
                return Header(number, delimiter, len(names), places[0], quotes, " " * spaced)
        above.append(max(rows.values(), key=_width))
    names = next((row for row in above if _width(row) > 1), above[0])
    raise NoField.among(names, field, f"'{file.path}'")


def csv_column(file: DataFile, field: str, scratch: Path) -> Iterator[str]:
    """The column's cells. `scratch` is a folder with room for a copy of the file."""
    header = csv_header(file, field)
    # PyArrow gets a file and no callback: a thread of its own that uses Python can abort the exit.
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with (copy := Path(folder, "table.csv")).open("wb") as stream:
            longest = _write_rows(file, header, stream)
        cells = _cells_in(copy, header, min(max(longest, _BLOCK), LONGEST_ROW), file)
        last = next(cells, "")
        for cell in cells:
            yield _FILLING.sub("", last).removeprefix(header.indent)
            last = cell
    if last != _END:
        start = last.partition(_END)[0][:40]
        raise Error(
            f"Data file '{file.path}': the quote before {start!r} is never closed. "
            'Close it, and write a quote within a cell as "".'
        )


def _write_rows(file: DataFile, header: Header, stream: BinaryIO) -> int:
    """Write the rows as UTF-8, and a last one of `_END`. Returns a bound on the longest's bytes."""

    def filled(blank: re.Match[str]) -> str:
        # It is either a row, which needs all its cells, or a part of a cell, which sheds them.
        missing = header.columns - 1 - blank[0].count(header.delimiter)
        return f"{blank[0]}{_FILL}{header.delimiter * missing}{_FILL}"

    skip, quotes, run, longest = header.line + 1, 0, 0, 0
    for block in file.blocks():
        *passed, rest = block.split("\n", skip)
        skip -= len(passed)
        run += stream.write(_BLANK.sub(filled, "\n" + rest)[1:].encode())
        quotes, longest = quotes + rest.count('"'), max(longest, run)
        run *= quotes % 2  # Outside quotes, a row ends here.
    stream.write((header.delimiter.join([_END] * header.columns) + "\n").encode())
    return longest + 2 * header.columns


def _cells_in(path: Path, header: Header, block: int, file: DataFile) -> Iterator[str]:
    import pyarrow
    import pyarrow.csv

    names = [str(number) for number in range(header.columns)]
    wanted = names[header.text_column]
    try:
        with pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=block, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char='"' if header.quotes else False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={wanted: pyarrow.string()}, include_columns=[wanted]
            ),
        ) as reader:
            for batch in reader:
                yield from batch.column(0).to_pylist()
    except pyarrow.ArrowInvalid as error:
        if not (misfit := _MISFIT.search(str(error))):
            raise Error(
                f"Data file '{file.path}': a quote is never closed, or a row has over "
                f"{LONGEST_ROW:,} bytes ({error!s:.60}). Close the quote, or use JSON Lines."
            ) from None
        raise file.fault(
            header.line + 1 + int(misfit["row"]),
            f"{misfit['text']!r:.60} has {misfit['cells']} cells, and the header {header.columns}. "
            f"Put a cell that holds {header.delimiter!r} or a line break in quotes, and close "
            "each quote.",
            "row",
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _places(names: list[str], field: str) -> list[int]:
    """The columns of this name, or else of this name in other capitals."""
    alike = [place for place, name in enumerate(names) if name.casefold() == field.casefold()]
    return [place for place in alike if names[place] == field] or alike


def _is_quoted(lines: list[str]) -> bool:
    """Spreadsheets quote cells between tabs. Programs often do not, and then a quote is text."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)  # Otherwise the lines end within a cell.
    return True
