"""How a process tells its launcher why the job must end. Imports no JAX."""

import dataclasses
import json
from pathlib import Path

from meshwright import disk
from meshwright.errors import Error, OutageError

BAD_INPUT = 2


@dataclasses.dataclass(frozen=True)
class Failure:
    """The status with which a job ends, and what to tell the user."""

    status: int
    message: str = ""
    final: bool = False
    """Whether starting again would be wrong: the input is bad, or the job was asked to stop."""
    refused: bool = False
    """Whether it is an `Error`, which a request to stop must not hide."""

    @classmethod
    def of_error(cls, error: Error) -> "Failure":
        """One message and no traceback."""
        if isinstance(error, OutageError):
            return cls(1, f"Error: {error}", refused=True)
        return cls(BAD_INPUT, f"Error: {error}", final=True, refused=True)

    def save(self, path: Path) -> None:
        """Write the file whole or not at all, since the launcher is watching for it."""
        with disk.replacing(path) as stream:
            stream.write(json.dumps(dataclasses.asdict(self)).encode())

    @classmethod
    def load(cls, path: Path) -> "Failure":
        """Read what `save` wrote."""
        return cls(**json.loads(path.read_text()))
