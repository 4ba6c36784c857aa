"""The documents in a file, by the ending of its name."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.data.conversations import MESSAGES, check_fields
from meshwright.data.files import DataFile
from meshwright.data.formats import CSV, PARQUET, RECORDS, ending
from meshwright.data.records import json_texts
from meshwright.data.tables import csv_column, csv_header, parquet_column

File = str | os.PathLike[str]
#: A text in parts. Use one up before taking the next.
Document = Iterable[str]


def documents(file: DataFile, field: str, scratch: Path) -> Iterator[Document]:
    """Each record's `field` is a document, and so is the whole of a file without records."""
    if (kind := ending(file.path)) in CSV:
        yield from ([text] for text in csv_column(file, field, scratch))
    elif kind in RECORDS:
        yield from ([text] for text in _texts(file, field))
    else:
        yield _trimmed(file.blocks())


def check_field(file: DataFile, field: str) -> None:
    """Raise `NoField` if the records lack `field`, reading only the first."""
    if field == MESSAGES:
        check_fields(file)
    elif ending(file.path) in CSV:
        csv_header(file, field)
    else:
        next(_texts(file, field), None)


def _texts(file: DataFile, field: str) -> Iterator[str]:
    return (parquet_column if ending(file.path) in PARQUET else json_texts)(file, field)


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
