"""The documents in a file, by the ending of its name."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.data.files import DataFile
from meshwright.data.records import json_lines, json_records
from meshwright.data.tables import csv_column, csv_header, parquet_column

File = str | os.PathLike[str]
#: A text in parts. Use one up before taking the next.
Document = Iterable[str]

TEXT = (".txt", ".text", ".md", ".rst")
JSON_LINES = (".jsonl", ".ndjson", ".jl", ".jsonlines")
CSV = (".csv", ".tsv")

_READERS = dict.fromkeys(JSON_LINES, json_lines) | {".json": json_records}
_READERS |= dict.fromkeys((".parquet", ".pq"), parquet_column)
RECORDS = (*_READERS, *CSV)


def ending(path: Path) -> str:
    """The ending that tells a file's format, whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def documents(file: DataFile, field: str, scratch: Path) -> Iterator[Document]:
    """Each record's `field` is a document, and so is the whole of a file without records."""
    if (kind := ending(file.path)) in CSV:
        yield from ([text] for text in csv_column(file, field, scratch))
    elif kind in _READERS:
        yield from ([text] for text in _READERS[kind](file, field))
    else:
        yield _trimmed(file.blocks())


def check_field(file: DataFile, field: str) -> None:
    """Raise `NoField` if the records lack `field`, reading only the first."""
    if (kind := ending(file.path)) in CSV:
        csv_header(file, field)
    else:
        next(_READERS[kind](file, field), None)


def _trimmed(runs: Iterable[str]) -> Iterator[str]:
    """The text without blank lines at either end, and with `\\n` after the last line."""
    blank: list[str] | None = None
    for run in runs:
        if blank is None:
            run = run[run.rfind("\n", 0, len(run) - len(run.lstrip())) + 1 :]
        if text := run.rstrip():
            yield from blank or ()
            yield text
            blank = []
        if blank is not None:
            blank.append(run[len(text) :])
    if blank is not None:
        yield "\n"
