"""Conversations in records: `messages`, or a `prompt` and a `completion`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.data import records, tables
from meshwright.data.files import DataFile
from meshwright.data.formats import CSV, PARQUET, RECORDS, ending
from meshwright.data.records import NoField
from meshwright.errors import Error, listing

MESSAGES = "messages"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PAIR = {"prompt": "user", "completion": "assistant"}
_OPTIONAL = ("tools", "chat_template_kwargs")


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Its messages, what else its template is given, and where it is written."""

    messages: list[dict[str, Any]]
    variables: Mapping[str, Any]
    place: str

    def fault(self, cause: str) -> Error:
        return Error(f"Data file {self.place}: {cause}")


def conversations(file: DataFile, scratch: Path) -> Iterator[Conversation]:
    """Those of a file. `scratch` is a folder with room for a copy of it."""
    for place, record in _records(file, scratch):
        yield _conversation(record, f"'{file.path}', {place}")


def check_fields(file: DataFile) -> None:
    """Raise `NoField` unless the first record has a conversation."""
    if ending(file.path) in CSV:
        _columns(file)
    elif first := next(_records(file, Path()), None):
        _turns(first[1], f"'{file.path}', {first[0]}")


def _records(file: DataFile, scratch: Path) -> Iterator[tuple[str, Any]]:
    if (kind := ending(file.path)) not in RECORDS:
        raise Error(
            f"Data file '{file.path}' holds no records, and so no conversations. Use JSON, JSON "
            "Lines, CSV or Parquet, or leave it out."
        )
    if kind in PARQUET:
        rows = tables.parquet_records(file, (MESSAGES, *_PAIR, *_OPTIONAL))
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    elif kind in CSV:
        names = _columns(file)
        cells = zip(*(tables.csv_column(file, name, scratch) for name in names), strict=True)
        for number, row in enumerate(cells, tables.csv_header(file, names[0]).line + 2):
            if any(map(str.strip, row)):
                yield f"row {number}", dict(zip(names, row, strict=True))
    else:
        yield from ((f"line {line}", record) for line, record in records.objects(file))


def _columns(file: DataFile) -> list[str]:
    try:
        tables.csv_header(file, MESSAGES)
        return [MESSAGES]
    except NoField:
        for name in _PAIR:
            tables.csv_header(file, name)
        return list(_PAIR)


def _turns(record: Any, place: str) -> list[Any]:
    given = {k: x for k, x in record.items() if x is not None} if isinstance(record, dict) else {}
    if MESSAGES in given:
        found = _parsed(given[MESSAGES], MESSAGES, place)
        return found if isinstance(found, list) else [found]
    if not _PAIR.keys() <= given.keys():
        raise NoField(
            f"Data file {place}: there is no '{MESSAGES}', nor 'prompt' and 'completion'. Give "
            "each record one or the other."
        )
    parts = ((given[key], role) for key, role in _PAIR.items())
    lists = (x if isinstance(x, list) else [{"role": role, "content": x}] for x, role in parts)
    return [message for each in lists for message in each]


def _parsed(value: Any, name: str, place: str) -> Any:
    """A table's cell holds a list as the text of its JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Error(f"Data file {place}: '{name}' is text that is not JSON. Mend it.") from None


def _conversation(record: Any, place: str) -> Conversation:
    turns = _turns(record, place)
    tools, more = (_parsed(record.get(name) or None, name, place) for name in _OPTIONAL)
    found = Conversation([], {**(more if isinstance(more, dict) else {}), "tools": tools}, place)
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, dict) or "role" not in turn:
            raise found.fault(f'message {number} is not like {{"role": "user", "content": "..."}}.')
        if turn["role"] not in _ROLES:
            raise found.fault(
                f"message {number} has the unknown role {turn['role']!r:.40}. "
                f"Use one of {listing(_ROLES, len(_ROLES))}."
            )
        if not (isinstance(turn.get("content"), str | list) or turn.get("tool_calls")):
            raise found.fault(f"message {number} has no text as its 'content'. Give it some.")
        # Parquet gives every message the keys of all, with nulls.
        found.messages.append({k: x for k, x in turn.items() if x is not None or k == "content"})
    if all(message["role"] != "assistant" for message in found.messages):
        raise found.fault("there is no assistant turn, so nothing to learn. Add one, or remove it.")
    return found
