"""Parsing JSON and TOML within a limit on nesting, so that no later step overflows the stack."""

from collections.abc import Callable
from typing import Any, TypeVar

MAX_DEPTH = 64

Text = TypeVar("Text", str, bytes)


def parse(loads: Callable[[Text], Any], text: Text) -> Any:
    """`loads(text)`. Values nested too deeply are a `ValueError`, like other bad syntax."""
    try:
        data = loads(text)
        level = [data]
        for _ in range(MAX_DEPTH + 1):
            nested = [value for value in level if isinstance(value, dict | list)]
            if not nested:
                return data
            level = [x for each in nested for x in (each.values() if type(each) is dict else each)]
    except RecursionError:
        pass
    raise ValueError(f"values are nested too deeply, past the limit of {MAX_DEPTH} levels")
