"""Path patterns: regular expressions that are matched against a variable's whole path."""

import re
from collections.abc import Collection, Iterable

from meshwright.errors import Error, nearest


def check_pattern(pattern: object, setting: str) -> str:
    """Return `pattern` if it is a string."""
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern in {setting} must be a string, not {pattern!r}.")
    return pattern


def as_patterns(patterns: str | Iterable[str], setting: str) -> tuple[str, ...]:
    """Take one pattern, or several."""
    if isinstance(patterns, str):
        return (patterns,)
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{setting} must be a pattern or a list of them, not {patterns!r}.")
    return tuple(check_pattern(pattern, setting) for pattern in patterns)


def matches(pattern: str, path: str, setting: str) -> bool:
    """Whether `pattern` is `path` itself or matches the whole of it."""
    try:
        return pattern == path or re.fullmatch(pattern, path) is not None
    except re.error as error:
        raise Error(
            f"The pattern '{pattern}' in {setting} is not a regular expression: {error}. "
            "Write '.*' for any text, and a backslash before a special character."
        ) from None


def select(patterns: Iterable[str], paths: Collection[str], setting: str) -> set[str]:
    """The paths that any of the patterns match. A pattern that matches none is an error."""
    selected = set()
    for pattern in patterns:
        found = {path for path in paths if matches(pattern, path, setting)}
        if not found:
            raise Error(
                f"The pattern '{pattern}' in {setting} matches nothing. "
                f"The nearest paths are {nearest(pattern, paths)}.\n"
                "A pattern must match a whole path: correct it, or add '.*' for the rest."
            )
        selected |= found
    return selected
