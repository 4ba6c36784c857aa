"""Text as batches for next-token prediction."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from meshwright.data.cache import Tokens, cached_tokens
from meshwright.data.corpus import data_files, read_lines
from meshwright.data.documents import File, documents
from meshwright.data.files import DataFile
from meshwright.data.folders import skipped_lines
from meshwright.data.order import Batches, Column, Examples, Split, check_share, digest, held_count
from meshwright.data.tokenizing import Tokenizer, load_tokenizer
from meshwright.errors import Error, listing
from meshwright.limits import LONGEST_SEQUENCE, MOST_ROWS, within


def text_batches(
    files: File | Iterable[File] | None = None,
    *,
    rows: int,
    length: int,
    seed: int = 0,
    tokenizer: File | None = None,
    field: str = "text",
    held_out: float = 0.0,
    evaluation: bool = False,
) -> Batches:
    """An endless Grain dataset of `{"inputs", "targets"}`, each int32 of shape `(rows, length)`.

    The documents are tokenised once into a cache on disk, joined, and cut into rows, which are
    shuffled anew for each pass. In a job of several processes the arrays are read on demand.

    Args:
        files: Text, JSON, CSV or Parquet files, or folders of them. By default, Python's own
            help topics.
        tokenizer: A Hugging Face name or folder. By default, each byte of UTF-8 is a token.
        field: Where each record of JSON, CSV or Parquet has its text.
        held_out: The share of the tokens, at the end, to leave out.
        evaluation: Give the held-out rows instead, once and in order.

    >>> next(iter(text_batches(rows=2, length=8)))["targets"].shape
    (2, 8)
    """
    within("rows", rows, MOST_ROWS)
    split = text_split(files, length, load_tokenizer(tokenizer), field, held_out)
    return split.batches(rows, seed, evaluation)


def text_split(
    files: File | Iterable[File] | None, length: int, tokenizer: Tokenizer, field: str, share: float
) -> Split:
    """The rows of `length` tokens to train on, and those that are held out."""
    length, share = within("length", length, LONGEST_SEQUENCE), check_share(share)
    if files is None:
        from pydoc_data.topics import topics

        source = "Python's help topics"
        ids = np.concatenate([*tokenizer.tokens([["\n".join(topics.values())]])])
        text, notes = Tokens(ids, digest([ids.tobytes()])), [f"Read: {source}"]
    else:
        paths, skipped = data_files(files, field)
        source = listing([str(path) for path in paths])
        runs = functools.partial(_runs, tokenizer, field)
        text = cached_tokens(paths, [tokenizer.identity, field], tokenizer.dtype, runs)
        notes = [*read_lines(paths, text.encodings), *skipped_lines(skipped)]
    tokens = text.ids
    if not len(tokens):
        raise Error(f"The text of {source} is empty. Give a file that holds text.")
    held = length * held_count(share, (len(tokens) - 1) // length)
    if len(tokens) - held <= length:
        needs = "one row to train on and the held-out share need" if held else "one row needs"
        raise Error(
            f"The text of {source} is too short: it has {len(tokens)} tokens, and {needs} "
            f"{held + length + 1}. Give more text, or a shorter sequence."
        )
    end = len(tokens) - held
    identity = {
        "the text": f"{len(tokens):,} tokens, digest {text.digest}",
        "tokens in a row": str(length),
        "the held-out share": f"{held // length:,} rows",
    }
    # The last token to train on is the first held-out input, and never a held-out target.
    training, held_out = (_windows(x, length, identity) for x in (tokens[:end], tokens[end - 1 :]))
    return Split(training, held_out, notes)


def _runs(
    tokenizer: Tokenizer, field: str, sources: Sequence[DataFile], scratch: Path
) -> Iterator[np.ndarray]:
    return tokenizer.tokens(text for each in sources for text in documents(each, field, scratch))


def _windows(tokens: np.ndarray, length: int, identity: Mapping[str, str]) -> Examples:
    """Rows of `length` inputs, each with the token after it as its target."""

    def read(shift: int, numbers: np.ndarray) -> np.ndarray:
        # The last window moves back to end with the text, so that no token is left out.
        starts = np.minimum(numbers * length, len(tokens) - length - 1) + shift
        return np.asarray(tokens[starts[:, None] + np.arange(length)], np.int32)

    columns = {
        name: Column(functools.partial(read, shift), (length,), np.int32)
        for shift, name in enumerate(("inputs", "targets"))
    }
    return Examples(-(-(len(tokens) - 1) // length), columns, identity)
