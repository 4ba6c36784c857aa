"""Reading a text file to the same lines, however it was saved, a block at a time."""

import codecs
import dataclasses
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from meshwright.data.folders import unreadable
from meshwright.errors import Error

LONGEST_LINE = 16_000_000
"""In characters."""

_BLOCK = 2**18
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = [f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))]
_CODE_PAGES += ["gb18030", "big5hkscs", "mac-roman"]
# A few accents fit several code pages about as well, and this one is by far the most common.
_PRIOR = {"cp1252": 1.25}
# Up to the first such byte, all of these encodings agree with ASCII.
_TELLING = re.compile(rb"[^\x01-\x7f]")
_BEFORE, _AFTER = 2**8, 2**16
_LINE_END = re.compile(r"\r\r\n|\r\n?")
_CONTROL = re.compile(r"[\x00-\x06]")


@dataclasses.dataclass
class DataFile:
    """A file to read. Its `encoding` is known once the reading has passed more than ASCII."""

    path: Path
    encoding: str | None = None

    def fault(self, line: int, cause: str, unit: str = "line") -> Error:
        """The error for something wrong on a line, or in a row."""
        return Error(f"Data file '{self.path}', {unit} {line}: {cause}")

    def blocks(self) -> Iterator[str]:
        """The text in runs of whole lines, each line ending in `\\n`."""
        line, length = 1, 0
        open_line: list[str] = []
        for text in self.parts():
            if length + len(text.partition("\n")[0]) > LONGEST_LINE:
                raise self.fault(
                    line, f"it has over {LONGEST_LINE:,} characters. Break it into lines."
                )
            whole, end, rest = text.rpartition("\n")
            if end:
                yield "".join([*open_line, whole, end])
                line, open_line, length = line + text.count("\n"), [], 0
            open_line.append(rest)
            length += len(rest)
        if length:
            yield "".join([*open_line, "\n"])

    def parts(self) -> Iterator[str]:
        """The text with plain line ends, in parts that may end anywhere."""
        line = 1
        try:
            for text in self._decoded():
                if control := _CONTROL.search(text):
                    raise self.fault(
                        line + text.count("\n", 0, control.start()),
                        f"the control character {control[0]!r} suggests a binary file. "
                        "Save the file as UTF-8 text.",
                    )
                yield text
                line += text.count("\n")
        except UnicodeDecodeError as error:
            raise self.fault(
                line,
                f"byte 0x{error.object[error.start]:02x} is not valid "
                f"{str(self.encoding).upper()}. Save the file as UTF-8 text.",
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.fault(line, f"the gzip data is damaged ({error}). Copy it again.") from None
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _decoded(self) -> Iterator[str]:
        """What precedes an undecodable byte is given before the error."""
        with self.path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if packed else file
            decoder, held, self.encoding = codecs.getincrementaldecoder("ascii")(), "", None
            while True:
                raw = stream.read(_BLOCK)
                if self.encoding is None and (telling := _TELLING.search(raw)):
                    raw += stream.read(_AFTER)
                    start = max(telling.start() - _BEFORE, 0) // 2 * 2  # UTF-16 comes in pairs.
                    self.encoding = _encoding(raw[start : telling.end() + _AFTER])
                    decoder = codecs.getincrementaldecoder(self.encoding)()
                try:
                    # Files that were joined with `cat` have a mark at each seam.
                    text = held + decoder.decode(raw, final=not raw).replace("\ufeff", "")
                except UnicodeDecodeError as error:
                    yield plain_line_ends(held + error.object[: error.start].decode(error.encoding))
                    raise
                # The rest of a line end may be in the next block.
                held = text[len(text.rstrip("\r")) :][-2:] if raw else ""
                yield plain_line_ends(text.removesuffix(held))
                if not raw:
                    return


def plain_line_ends(text: str) -> str:
    """`text` with `\\n` for the line ends of every system."""
    return _LINE_END.sub("\n", text) if "\r" in text else text


def _encoding(sample: bytes) -> str:
    import chardet

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        compat_names=False,
        include_encodings=(*_UNICODE, *_CODE_PAGES),
    )
    best = max(guesses, key=lambda x: x["confidence"] * _PRIOR.get(x["encoding"] or "", 1))
    # One bad byte rules UTF-8 out for chardet. It is to be reported, not to garble the good ones.
    valid = sample.decode(errors="ignore")
    good, bad = len(valid) - len(valid.encode("ascii", "ignore")), len(sample) - len(valid.encode())
    damaged = best["encoding"] in _CODE_PAGES and good >= bad
    return "utf-8" if damaged else best["encoding"] or "utf-8"
