"""How a process tells its launcher why the job must end. Imports no JAX."""

import dataclasses
import json
from pathlib import Path

from meshwright.errors import Error

BAD_INPUT = 2


@dataclasses.dataclass(frozen=True)
class Failure:
    """The status with which a job ends, and what to tell the user."""

    status: int
    message: str = ""
    final: bool = False
    """Whether starting again would be wrong: the input is bad, or the job was asked to stop."""

    @classmethod
    def of_bad_input(cls, error: Error) -> "Failure":
        """One message and no traceback."""
        return cls(BAD_INPUT, f"Error: {error}", final=True)

    def save(self, path: Path) -> None:
        """Write the file whole or not at all, since the launcher is watching for it."""
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Failure":
        """Read what `save` wrote."""
        return cls(**json.loads(path.read_text()))
