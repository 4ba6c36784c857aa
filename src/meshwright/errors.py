"""The exception that bad input raises, and the checks and wording that its messages share."""

import difflib
import numbers
from collections.abc import Iterable, Sequence


class Error(ValueError):
    """Bad input. The message names the cause and the fix."""


class OutageError(Error):
    """A disk or a server failed for longer than it was waited for. Starting again may help."""


def nearest(name: str, choices: Iterable[str], count: int = 3) -> str:
    """Quote the choices most like `name`, for a message about a misspelling."""
    return listing(difflib.get_close_matches(name, list(choices), n=count, cutoff=0))


def listing(names: Sequence[str], limit: int = 5) -> str:
    """Quote the first few names and count the rest."""
    quoted = ", ".join(f"'{name}'" for name in names[:limit]) or "none"
    return quoted if len(names) <= limit else f"{quoted} and {len(names) - limit} more"


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """Return the setting `name` as an int, once it is known to be one and large enough."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r}.")
    if least is not None and int(value) < least:
        raise Error(f"{name}={value} is too small. Use {least} or more.")
    return int(value)
