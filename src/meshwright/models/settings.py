"""The checks that the models' configurations share. A setting of `None` takes its default."""

import math
import numbers
from collections.abc import Iterator

from meshwright.errors import Error, whole_number

# Far above any published model. A size past these would exhaust time or memory before it failed.
MAX_LAYERS = 1024
MAX_WIDTH = 2**19
MAX_ENTRIES = 2**24


def check_sizes(config: object, limit: int, *names: str) -> None:
    """Raise unless each of these settings is a whole number from 1 to `limit`."""
    for name in names:
        checked_size(name, getattr(config, name), limit)


def checked_size(name: str, value: object, limit: int, least: int = 1) -> int:
    """The setting `name` as an int, once it is known to be from `least` to `limit`."""
    if (size := whole_number(name, value, least)) > limit:
        raise Error(f"{name}={size} is too large. The limit is {limit:,}.")
    return size


def check_positive(config: object, *names: str) -> None:
    """Raise unless each of these settings is a finite number above zero."""
    for name, value in _numbers(config, names):
        if not 0 < value < math.inf:
            raise Error(f"{name}={value} is out of range. Use a number above 0.")


def check_share(config: object, *names: str) -> None:
    """Raise unless each of these settings is at least 0 and below 1."""
    for name, value in _numbers(config, names):
        if not 0 <= value < 1:
            raise Error(f"{name}={value} is out of range. Use 0, or a share below 1.")


def _numbers(config: object, names: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    for name in names:
        if (value := getattr(config, name)) is None:
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}.")
        yield name, float(value)
