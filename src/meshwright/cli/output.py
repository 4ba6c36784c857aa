"""Where a command's words go: one process speaks, and JSON has standard output to itself."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from meshwright.distributed import membership
from meshwright.text.json_lines import json_line


@dataclasses.dataclass(frozen=True)
class Output:
    """The stream for people and the stream for JSON. Only a job's first process writes."""

    text: TextIO | None
    records: TextIO | None

    def say(self, text: object) -> None:
        """Print text as it is: no markup is read in it."""
        if self.text is not None and speaks():
            encoding = self.text.encoding or "utf-8"
            print(
                str(text).encode(encoding, "replace").decode(encoding), file=self.text, flush=True
            )

    def record(self, /, **fields: Any) -> None:
        """Print one line of JSON."""
        if self.records is not None and speaks():
            print(json_line(fields), file=self.records, flush=True)


@contextlib.contextmanager
def opened(as_json: bool) -> Iterator[Output]:
    """A command's output. With `as_json`, whatever else is printed goes to standard error."""
    if not as_json:
        yield Output(sys.stdout, None)
        return
    # The descriptor itself is moved, because native libraries print to it too.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as records, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield Output(sys.stderr, records)
        finally:
            os.dup2(records.fileno(), 1)


def speaks() -> bool:
    """Whether this is a job's first process. Ask after `mw.initialize`."""
    if (member := membership.current()) is not None:
        return member.index == 0
    import jax  # Under a scheduler, only JAX knows the rank.

    return not jax.distributed.is_initialized() or jax.process_index() == 0
