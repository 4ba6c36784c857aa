"""From documents to token ids, a bounded amount of text at a time."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.data.documents import Document, File
from meshwright.errors import Error
from meshwright.models.hub import download, files
from meshwright.storage.places import locate

BYTE_VOCABULARY = 256

_FILE = "tokenizer.json"
_PIECE, _BATCH = 2**14, 2**19
# No token of GPT-2, Llama or SentencePiece joins a word to the space or CJK stop that follows it.
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\s\u3001\u3002\uff0c])")
# Some tokenizers mark the start of a text. A word put before a later piece takes that mark.
_LEAD = "a"
# What the tokenizer classes of transformers take where no file names an end token.
_USUAL_ENDS = {"gpt2": "<|endoftext|>", "llama": "</s>"}


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """`identity` changes whenever the ids would. `tokens` gives them for documents, in runs."""

    identity: str
    vocabulary: int
    tokens: Callable[[Iterable[Document]], Iterator[np.ndarray]]
    encode: Callable[[str], list[int]]
    """The ids of a text, with none added."""
    added: tuple[str, ...] = ()
    """The tokens that stand outside the vocabulary's merges, such as those that end a turn."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest type that holds every id."""
        return np.min_scalar_type(self.vocabulary - 1).newbyteorder("<")


def _bytes(documents: Iterable[Document]) -> Iterator[np.ndarray]:
    for document in documents:
        for piece, _, last in _pieces(document):
            end = "\n" if last and not piece.endswith("\n") else ""
            yield np.frombuffer((piece + end).encode(), np.uint8)


BYTES = Tokenizer("bytes", BYTE_VOCABULARY, _bytes, lambda text: list(text.encode()))


def tokenizer_folder(name: File) -> Path:
    """The folder with a model's tokenizer. Of a model on the Hub, no weights are fetched."""
    if download.on_hub(name):
        return download.fetch(str(name), [files.CONFIG, *files.FETCHED])
    path = locate(name)
    return download.local(
        path.parent if path.name == _FILE else path, [files.CONFIG, *files.FETCHED]
    )


def load_tokenizer(name: File | None) -> Tokenizer:
    """The tokenizer of a Hugging Face folder or name, or else one token for each byte."""
    if name is None:
        return BYTES
    path = tokenizer_folder(name) / _FILE
    if not path.is_file():
        raise Error(
            f"'{name}' has no {_FILE}. Name a model or folder that has one (--tokenizer), or "
            "write it with transformers: AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        )
    engine, added = _engine(path)
    plain, marked = (list(engine.encode(_LEAD, add_special_tokens=x).ids) for x in (False, True))
    start = marked[: marked.index(plain[0])] if plain else []
    end = _end_token(path.parent, engine)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    known = engine.get_vocab()
    vocabulary = 1 + max(*known.values(), *start, *end, 0)
    opening, closing = (
        "".join(text for text, i in known.items() if [i] == x) for x in (start, end)
    )

    def bare(piece: str, first: bool, last: bool) -> tuple[str, bool, bool]:
        """Without the spaces outside a start or an end token that the text already has."""
        if first and opening and piece.lstrip().startswith(opening):
            piece = piece.lstrip()
        if last and closing and piece.rstrip().endswith(closing):
            piece = piece.rstrip()
        return piece, first, last

    def tokens(documents: Iterable[Document]) -> Iterator[np.ndarray]:
        pieces = itertools.chain.from_iterable(map(_pieces, documents))
        for batch in _batched(itertools.starmap(bare, pieces)):
            texts = [piece if first else _LEAD + piece for piece, first, _ in batch]
            ids: list[int] = []
            for (piece, first, last), encoded in zip(
                batch, engine.encode_batch(texts, add_special_tokens=False), strict=True
            ):
                found = list(encoded.ids)
                if first:
                    ids += found if found[: len(start)] == start else start + found
                elif found[: len(plain)] == plain:
                    ids += found[len(plain) :]
                else:  # The piece was cut where no word ends.
                    ids += engine.encode(piece, add_special_tokens=False).ids
                ids += end if last and found[-1:] != end else []
            yield np.array(ids, np.int32)

    def encode(text: str) -> list[int]:
        return list(engine.encode(text, add_special_tokens=False).ids)

    return Tokenizer(f"{digest} {end}", vocabulary, tokens, encode, tuple(filter(str.strip, added)))


def _engine(path: Path) -> tuple[Any, list[str]]:
    """The library's tokenizer, and its added tokens."""
    try:
        import tokenizers
    except ImportError:
        raise Error(
            "Reading a tokenizer needs an extra. Install it with: pip install 'meshwright[hub]'"
        ) from None
    # A tokenizer that was saved after use may still cut or pad its texts.
    settings = files.read_json(path) | {"truncation": None, "padding": None}
    try:
        engine: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        engine = engine.compile() if hasattr(engine, "compile") else engine  # Since version 1.0.
    except Exception as error:  # Older versions raise this very class.
        raise Error(f"'{path}' is no tokenizer: {error}. Fetch it again.") from None
    return engine, [token["content"] for token in settings.get("added_tokens") or ()]


def by_precedence(own: dict[str, Any], special: dict[str, Any]) -> list[dict[str, Any]]:
    """`tokenizer_config.json` and `special_tokens_map.json`, the one that wins first.

    In transformers the older file wins, unless the newer one has the list that replaced it.
    """
    return [own, special] if "added_tokens_decoder" in own else [special, own]


def _end_token(folder: Path, engine: Any) -> list[int]:
    """The id that ends a document: the first that the folder names and the tokenizer has."""
    own, special, model = (
        files.read_json(folder / name) if (folder / name).is_file() else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json", files.CONFIG)
    )

    def id_of(token: object) -> object:
        token = token.get("content") if isinstance(token, dict) else token
        return engine.token_to_id(token) if isinstance(token, str) else None

    named = by_precedence(own, special)
    numbered = model.get("eos_token_id")
    family = str(own.get("tokenizer_class") or model.get("model_type")).lower()
    ids = [
        *(id_of(settings.get("eos_token")) for settings in named),
        *(numbered if isinstance(numbered, list) else [numbered]),
        id_of(_USUAL_ENDS.get(family.partition("tokenizer")[0])),
    ]
    # A small model's configuration often keeps its architecture's default, which it lacks.
    return [i for i in ids if type(i) is int and i in range(engine.get_vocab_size())][:1]


def _pieces(document: Document) -> Iterator[tuple[str, bool, bool]]:
    """A document cut at the ends of words, and whether each piece is its first and its last."""
    text, first = "", True
    for part in document:
        text, at = text + part, 0
        while len(text) - at > 4 * _PIECE:
            found = _WORD_END.search(text, at + _PIECE, at + 4 * _PIECE)
            cut = found.start() if found else at + 4 * _PIECE
            yield text[at:cut], first, False
            at, first = cut, False
        text = text[at:]
    if not first or text.strip():
        yield text, first, True


def _batched(pieces: Iterable[tuple[str, bool, bool]]) -> Iterator[Sequence[Any]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 64  # Each piece costs some memory of its own.
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
