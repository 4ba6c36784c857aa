"""Conversations as batches: packed into rows, with a mask on the assistant's tokens."""

import bisect
import collections
import dataclasses
import functools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from meshwright.data.cache import cached_tokens
from meshwright.data.conversations import MESSAGES, check_fields, conversations
from meshwright.data.corpus import data_files, read_lines
from meshwright.data.documents import File, check_field
from meshwright.data.files import DataFile
from meshwright.data.folders import skipped_lines
from meshwright.data.formats import RECORDS, ending
from meshwright.data.order import Batches, Column, Examples, Split, check_share, held_count
from meshwright.data.templates import ChatTemplate
from meshwright.data.tokenizing import load_tokenizer, tokenizer_folder
from meshwright.data.turns import Turns
from meshwright.errors import Error
from meshwright.limits import LONGEST_SEQUENCE, MOST_ROWS, within

# In the cache a token is its id times 4, plus these.
_FIRST, _LEARNT = 1, 2
_COLUMNS = {"inputs": np.int32, "targets": np.int32, "mask": np.bool_, "segments": np.int32}


def chat_batches(
    paths: File | Iterable[File],
    *,
    tokenizer: File,
    rows: int,
    length: int,
    seed: int = 0,
    held_out: float = 0.0,
    evaluation: bool = False,
) -> Batches:
    """An endless Grain dataset of packed conversations, in arrays of shape `(rows, length)`.

    `inputs` and `targets` are token ids. `mask` is true where the target is the assistant's.
    `segments` numbers a row's conversations from 1, and is 0 for padding. A conversation that is
    longer than a row loses its end, with a warning.

    Args:
        paths: JSON, CSV or Parquet files, or folders of them. Each record has `messages`, or
            `prompt` and `completion`.
        tokenizer: A Hugging Face name or folder, with a chat template.
        held_out: The share of the conversations, at the end, to leave out.
        evaluation: Give the held-out rows instead, once and in order.
    """
    within("rows", rows, MOST_ROWS)
    within("length", length, LONGEST_SEQUENCE)
    chats = Chats.read(paths, tokenizer)
    if cut := chats.cut_line(length):
        warnings.warn(f"{cut}. Raise length to keep them whole.", stacklevel=2)
    return chats.split(length, held_out).batches(rows, seed, evaluation)


def holds_conversations(files: Iterable[File]) -> bool:
    """Whether the first file's records are conversations, and have no field `text`."""
    try:
        first = DataFile(data_files(files, MESSAGES)[0][0])
        if ending(first.path) not in RECORDS:
            return False
        check_fields(first)
    except Error:
        return False
    try:
        check_field(first, "text")
    except Error:
        return True
    return False


@dataclasses.dataclass(frozen=True)
class Chats:
    """Tokenised conversations, one after another."""

    tokens: np.ndarray
    digest: str
    notes: Sequence[str]

    @classmethod
    def read(
        cls, files: File | Iterable[File], tokenizer: File, name: str | None = None
    ) -> "Chats":
        """`name` is what errors call the model."""
        paths, skipped = data_files(files, MESSAGES)
        own = load_tokenizer(tokenizer)
        template = ChatTemplate.of(tokenizer_folder(tokenizer), name or str(tokenizer))
        turns = Turns(template, own)

        def runs(sources: Sequence[DataFile], scratch: Path) -> Iterator[np.ndarray]:
            for each in (x for source in sources for x in conversations(source, scratch)):
                ids, mask = turns.tokens(each)
                yield 4 * ids + _LEARNT * mask + _FIRST * (np.arange(len(ids)) == 0)

        identity = [own.identity, json.dumps([template.sources, template.tokens])]
        found = cached_tokens(paths, identity, np.dtype("<i4"), runs)
        if not len(found.ids):
            raise Error(f"'{paths[0]}' holds no conversation. Give a file with at least one.")
        notes = [*read_lines(paths, found.encodings), *skipped_lines(skipped)]
        return cls(found.ids, found.digest, notes)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(self.tokens.view(np.uint8)[::4] & _FIRST)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The places that each takes in a row: its last token is only a target."""
        return np.diff(self.starts, append=len(self.tokens)) - 1

    def _usable(self, length: int) -> np.ndarray:
        """Whether each has an assistant's token among its first targets."""
        found = self.lengths <= length
        for at in np.flatnonzero(~found):
            found[at] = (self.tokens[self.starts[at] + 1 :][:length] & _LEARNT).any()
        return found

    def cut_line(self, length: int) -> str | None:
        """How many lose their end in rows of this length, if any do."""
        cut, lost = (self.lengths > length).sum(), (~self._usable(length)).sum()
        text = f"{cut:,} of {len(self.starts):,} conversations were cut at {length:,} tokens"
        text += f", and {lost:,} of those left out, with no assistant's token left" * bool(lost)
        return text if cut else None

    def split(self, length: int, share: float) -> Split:
        """The rows to train on, and those of the held-out conversations."""
        usable = np.flatnonzero(self._usable(length))
        end = len(usable) - held_count(check_share(share), len(usable))
        if end < 1:
            raise Error(
                f"No conversation is left to train on: {len(usable)} of {len(self.starts)} have an "
                f"assistant's token within {length} tokens. Use longer rows, give more "
                "conversations, or hold out fewer."
            )
        identity = {
            "the conversations": f"{len(self.starts):,}, digest {self.digest}",
            "tokens in a row": str(length),
            "the held-out share": f"{len(usable) - end:,} conversations",
        }
        counted = f"{len(self.starts):,} conversations, of which none was cut for length"
        training, held = (self._rows(x, length, identity) for x in (usable[:end], usable[end:]))
        return Split(training, held, [self.cut_line(length) or counted, *self.notes])

    def _rows(self, chosen: np.ndarray, length: int, identity: Mapping[str, str]) -> Examples:
        sizes = np.minimum(self.lengths[chosen], length)
        rows = packed(sizes.tolist(), length)

        def read(name: str, numbers: np.ndarray) -> np.ndarray:
            found: np.ndarray = np.zeros((len(numbers), length), _COLUMNS[name])
            for row, number in zip(found, numbers, strict=True):
                at = 0
                for segment, member in enumerate(rows[number], 1):
                    own = self.tokens[self.starts[chosen[member]] :][: sizes[member] + 1]
                    ids = {"inputs": own[:-1] >> 2, "targets": own[1:] >> 2}
                    values = ids | {"mask": own[1:] & _LEARNT, "segments": segment}
                    row[at : at + sizes[member]] = values[name]
                    at += sizes[member]
            return found

        columns = {n: Column(functools.partial(read, n), (length,), x) for n, x in _COLUMNS.items()}
        return Examples(len(rows), columns, identity)


def packed(sizes: Sequence[int], length: int) -> list[list[int]]:
    """The members of each row. From the longest, each goes where it leaves the least room.

    >>> packed([3, 5, 2, 4], 7)
    [[1, 2], [3, 0]]
    """
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = collections.defaultdict(list)
    rooms: list[int] = []
    for member in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        if (at := bisect.bisect_left(rooms, sizes[member])) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = by_room[room := rooms[at]].pop()
            if not by_room[room]:
                del rooms[at]
        row.append(member)
        if not by_room[left := room - sizes[member]]:
            bisect.insort(rooms, left)
        by_room[left].append(row)
    return rows
