"""The text in JSON records: one on each line, or a list of them."""

import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from meshwright.data import files
from meshwright.data.files import DataFile, plain_line_ends
from meshwright.data.formats import JSON_LINES, ending
from meshwright.errors import Error, listing

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoField(Error):
    """A file's records lack the field that is to hold their text."""

    @classmethod
    def among(cls, names: Sequence[str], field: str, place: str) -> "NoField":
        shown = listing([ascii(name[:40])[1:-1] for name in names], 10)
        return cls(
            f"Data file {place}: there is no field '{field}', only {shown}. "
            "Name the field that holds the text (--field)."
        )


def json_texts(file: DataFile, field: str) -> Iterator[str]:
    """The `field` of each record."""
    return (_text(record, field, file, line) for line, record in objects(file))


def objects(file: DataFile) -> Iterator[tuple[int, Any]]:
    """Each record with its line. A file of JSON Lines may be a list after all."""
    if ending(file.path) not in JSON_LINES or _Cursor(file).peek() == "[":
        yield from _values(file)
        return
    lines = (line for run in file.blocks() for line in run[:-1].split("\n"))
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = _DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                cause = f"it is not JSON ({_cause(error)}). Write one object on each line."
                raise file.fault(number, cause) from None
            yield number, record


def is_one_object(file: DataFile) -> bool:
    """Whether a JSON file has the form of settings, not of records."""
    cursor = _Cursor(file)
    return cursor.peek() == "{" and cursor.value() is not None and not cursor.peek()


def _values(file: DataFile) -> Iterator[tuple[int, Any]]:
    cursor = _Cursor(file)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.line, cursor.value()
            continue
        while not cursor.take("]"):
            yield cursor.line, cursor.value()
            if not cursor.take(",") and cursor.peek() != "]":
                raise file.fault(cursor.line, "the list lacks a comma or its end. Mend the file.")


class _Cursor:
    """A place in a JSON file, of which only the value at hand is in memory."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._parts = file, file.parts()
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is no space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        """Pass `mark`, if it is next."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line, cause = self.line, f"it is not JSON ({_cause(error)}). Mend the file."
                if isinstance(error, json.JSONDecodeError):
                    line += self._text.count("\n", self._at, error.pos)
                    if len(self._text) - self._at > files.LONGEST_LINE:
                        cause = f"no record ends within {files.LONGEST_LINE:,} characters: {cause}"
                    elif self._read_more():  # The rest of the value may be there.
                        continue
                raise self._file.fault(line, cause) from None
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double what is at hand, so that a long value is parsed only a few times."""
        text = self._text[self._at :]
        had = len(text)
        for part in self._parts:
            text += part
            if len(text) > min(2 * had, files.LONGEST_LINE):
                break
        self._text, self._at = text, 0
        return len(text) > had


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "values are nested too deeply, past the limit of about 1,000 levels"
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return str(error)


def _text(record: Any, field: str, file: DataFile, line: int) -> str:
    if not isinstance(record, dict):
        cause = f'it is no JSON object. Write each record as {{"{field}": "..."}}.'
        raise NoField(str(file.fault(line, cause)))
    if field not in record:
        raise NoField.among(list(record), field, f"'{file.path}', line {line}")
    if not isinstance(text := record[field], str):
        shown = reprlib.repr(text) if isinstance(text, list | dict) else json.dumps(text)
        raise file.fault(
            line,
            f"the field '{field}' holds {shown[:40]}, not text. "
            "Mend the line, or name another field.",
        )
    if half := _SURROGATE.search(text):
        raise file.fault(line, f"the escape {half[0]!a} is half of a character. Remove it.")
    return plain_line_ends(text)
