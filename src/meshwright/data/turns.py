"""A conversation's tokens, and which of them the assistant writes."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from meshwright.data.conversations import Conversation
from meshwright.data.templates import CLOSE, OPEN, ChatTemplate
from meshwright.data.tokenizing import Tokenizer

_STAND_IN = "\ufdd2"
_UNMARKED = str.maketrans("", "", OPEN + CLOSE)


class Turns:
    """Renders and tokenises conversations for one model."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._encode, self._added = template, tokenizer.encode, tokenizer.added
        longest_first = sorted(tokenizer.added, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._end = re.compile(rf"\s*(?:{self._token.pattern})")
        self._longest = max(map(len, tokenizer.added), default=0)

    def tokens(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and whether each is of an assistant's turn or the token that ends one."""
        marked = self._template.render(conversation, conversation.messages)
        text = marked.translate(_UNMARKED)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise conversation.fault(
                f"the escape {half} is half of a character. Remove it."
            ) from None
        ids = self._encode(text)
        mask = np.zeros(len(ids), bool)
        spans = self._marked(marked, text) if OPEN in marked else self._found(conversation, text)
        for start, stop in spans:
            # A token that reaches over the start is the assistant's too.
            first, last = (_shared(self._encode(text[:at]), ids) for at in (start, stop))
            mask[first:last] = True
        if not mask[1:].any():
            raise conversation.fault(
                "the chat template leaves nothing of the assistant's turns. Give them text."
            )
        return np.array(ids, np.int32), mask

    def _marked(self, marked: str, text: str) -> Iterator[tuple[int, int]]:
        for found in re.finditer(f"(?s){OPEN}.*?{CLOSE}", marked):
            start, stop = (len(marked[:at].translate(_UNMARKED)) for at in found.span())
            ended = text[:stop].rstrip().endswith(self._added)
            yield start, stop if ended else self._with_end(text, stop)

    def _found(self, conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """Each turn is what changes in the text when something else stands in its place."""

        def render(messages: list[dict[str, object]], prompting: bool = False) -> str:
            return self._template.render(conversation, messages, prompting)

        messages, reached = conversation.messages, 0
        for at in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            parts = isinstance(messages[at].get("content"), list)
            content = [{"type": "text", "text": _STAND_IN}] if parts else _STAND_IN
            other = render(
                [*messages[:at], {"role": "assistant", "content": content}, *messages[at + 1 :]]
            )
            if _STAND_IN not in other:
                continue
            before, _, after = other.partition(_STAND_IN)
            start = _shared(text, before)
            stop = len(text) - _shared(text[start:][::-1], after[::-1])
            # What the template writes after the prompt, such as an empty thought, is learnt too.
            prompt = render(messages[:at], prompting=True) if at else text
            opens = text.startswith(prompt) and reached <= len(prompt) < start
            start = len(prompt) if opens and prompt != render(messages[:at]) else start
            reached = self._with_end(text, stop)
            yield start, reached

    def _with_end(self, text: str, stop: int) -> int:
        """After the token at `stop`, which may lie inside it if two end in the same letters."""
        near = self._token.finditer(text, max(stop - self._longest, 0), stop + self._longest)
        found = next((x for x in near if x.start() < stop < x.end()), None)
        found = found or self._end.match(text, stop)
        return found.end() if found else stop


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """How many entries both start with."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
