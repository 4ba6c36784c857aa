"""Settings that are given as environment variables."""

import math
import os

from meshwright.errors import Error


def seconds_from(variable: str, default: float) -> float:
    """The time that a variable gives, if it is set."""
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise Error(f"{variable}={text} is no time. Give a number of seconds, such as {default:g}.")
    return seconds
