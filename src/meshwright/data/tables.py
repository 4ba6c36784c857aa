"""The text in a column of Parquet or CSV, which PyArrow reads a batch at a time."""

import contextlib
import csv
import dataclasses
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from meshwright.data.files import DataFile, plain_line_ends
from meshwright.data.records import NoField
from meshwright.errors import Error

if TYPE_CHECKING:
    import pyarrow

LONGEST_ROW = 2**24
"""Of CSV, in bytes."""

_BLOCK, _ROWS = 2**20, 128
_DELIMITERS, _TITLE_LINES, _HEAD = ",;\t|", 20, 2**16
# `DataFile` lets no text hold these, so they can stand for no delimiter and mark the table's end.
_NO_DELIMITER, _END = "\x01", "\x02"


@dataclasses.dataclass(frozen=True)
class Header:
    """Where the table in a CSV file starts, and how it is written."""

    line: int
    delimiter: str
    columns: int
    text_column: int
    quotes: bool


def parquet_column(file: DataFile, field: str) -> Iterator[str]:
    """The column's cells, but for the nulls."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=_BLOCK, pre_buffer=False) as table:
            if field not in (names := table.schema_arrow.names):
                raise NoField.among(names, field, f"'{file.path}'")
            for batch in table.iter_batches(_ROWS, columns=[field], use_threads=False):
                yield from _texts(batch.column(0), file, field)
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
                return Header(number, delimiter, len(names), places[0], quotes)
        above.append(max(rows.values(), key=_width))
    names = next((row for row in above if _width(row) > 1), above[0])
    raise NoField.among(names, field, f"'{file.path}'")


def csv_column(file: DataFile, field: str, scratch: Path) -> Iterator[str]:
    """The column's cells. `scratch` is a folder with room for a copy of the file."""
    header = csv_header(file, field)
    # PyArrow reads ahead on threads of its own, which must not call back into Python for the text.
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with (copy := Path(folder, "table.csv")).open("wb") as stream:
            longest = _write_rows(file, header, stream)
        cells = _cells_in(copy, header, min(max(longest, _BLOCK), LONGEST_ROW), file)
        with contextlib.closing(cells):
            last = next(cells, "")
            for cell in cells:
                yield last
                last = cell
    if last != _END:
        raise Error(
            f"Data file '{file.path}': the quote before {last.partition(_END)[0][:40]!r} is "
            'never closed. Close it, and write a quote within a cell as "".'
        )


def _write_rows(file: DataFile, header: Header, stream: BinaryIO) -> int:
    """Write the rows as UTF-8, and a last one of `_END`. Returns a bound on the longest's bytes."""
    skip, quotes, run, longest = header.line + 1, 0, 0, 0
    for block in file.blocks():
        *passed, rest = block.split("\n", skip)
        skip -= len(passed)
        run += stream.write(rest.encode())
        quotes, longest = quotes + rest.count('"'), max(longest, run)
        run *= quotes % 2  # Outside quotes, a row ends here.
    stream.write((header.delimiter.join([_END] * header.columns) + "\n").encode())
    return longest + 2 * header.columns


def _cells_in(path: Path, header: Header, block: int, file: DataFile) -> Generator[str, None, None]:
    import pyarrow
    import pyarrow.csv

    names = [str(number) for number in range(header.columns)]
    wanted, faults = names[header.text_column], []

    def misfit(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f" \t\n{header.delimiter}"):
            return "skip"
        faults.append(
            f"the row {row.text.partition(_END)[0][:60]!r} has {row.actual_columns} cells, and "
            f"the header {row.expected_columns}. Put a cell that holds {header.delimiter!r} or a "
            "line break in quotes, and close each quote."
        )
        return "error"

    try:
        with pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=block, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char='"' if header.quotes else False,
                newlines_in_values=True,
                invalid_row_handler=misfit,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={wanted: pyarrow.string()}, include_columns=[wanted]
            ),
        ) as reader:
            for batch in reader:
                yield from batch.column(0).to_pylist()
    except pyarrow.ArrowInvalid:
        too_long = f"a quote is never closed, or a row has over {LONGEST_ROW:,} bytes. Mend it."
        raise Error(f"Data file '{file.path}': {faults[0] if faults else too_long}") from None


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
