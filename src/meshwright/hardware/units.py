"""Parsing quantities with units: "80 GB", "80GiB", "400 Gb/s", "312 TFLOP/s", "5 us"."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Mapping

from meshwright.errors import Error

_NAMES = ("kilo", "mega", "giga", "tera", "peta", "exa")
_DECIMAL = {"": 1.0} | {f"{name[0]}|{name}": 1000.0**n for n, name in enumerate(_NAMES, 1)}
_BINARY = {f"{name[0]}i": 1024.0**n for n, name in enumerate(_NAMES, 1)}
_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(.*)")
_PER_SECOND = r"(?i:/s|/sec|/second|ps)"


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A kind of quantity. A unit is a pattern in `prefixes`, then one in `units`."""

    example: str
    prefixes: Mapping[str, float]
    units: Mapping[str, float]
    #: Where a bare number is believable in the base unit. Outside it, a unit was forgotten.
    bare: tuple[float, float] = (1e6, math.inf)
    may_be_zero: bool = False


# No one gives memory in bits, so here the case of the B does not matter.
BYTES = Dimension('"80 GB" or "80 GiB"', _DECIMAL | _BINARY, {"(?i:b|bytes?|)": 1})
BANDWIDTH = Dimension(
    '"50 GB/s" for bytes or "400 Gb/s" for bits',
    _DECIMAL | _BINARY,
    {
        rf"(B|(?i:bytes?)){_PER_SECOND}(?<!BPS)": 1,
        # Whoever writes "gb/s" or "GBPS" may mean either, so those match neither.
        rf"((?<![kmgtpe])b|(?i:bits?)){_PER_SECOND}|bps": 1 / 8,
    },
)
FLOPS = Dimension('"312 TFLOP/s"', _DECIMAL, {f"(?i:flops?){_PER_SECOND}?": 1})
SECONDS = Dimension(
    '"5 us" or "0.2 ms"',
    {"": 1, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "\u03bc": 1e-6, "micro": 1e-6, "n": 1e-9},
    {"(?i:s|secs?|seconds?)": 1},
    bare=(0, 0.01),
    may_be_zero=True,
)


def quantity(name: str, value: object, dimension: Dimension) -> float:
    """The setting `name` in its base unit: bytes, bytes a second, FLOP/s or seconds."""
    # The normal form has plain spaces, and one letter for "micro".
    match = _NUMBER.fullmatch(unicodedata.normalize("NFKC", str(value)).strip())
    scale = match and _scale(float(match[1]), "".join(match[2].split()), dimension)
    if match is None or scale is None:
        raise Error(
            f"{name} = {value!r} is not understood. Write a number without commas and its unit, "
            f"such as {dimension.example}."
        )
    amount = float(match[1]) * scale
    if not 0 <= amount < math.inf or not (amount or dimension.may_be_zero):
        raise Error(f"{name} = {value!r} is out of range. Use a finite amount above zero.")
    return amount


def share(name: str, value: object) -> float:
    """The setting `name`, from 0 to just under 1, given as 0.1 or "10%"."""
    text = str(value).strip()
    try:
        amount = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < 1:
        raise Error(f'{name} = {value!r} is not a share below 1. Write one such as 0.1 or "10%".')
    return amount


def _scale(number: float, unit: str, dimension: Dimension) -> float | None:
    if not unit:
        return 1 if dimension.bare[0] <= number <= dimension.bare[1] else None
    for prefix, multiple in dimension.prefixes.items():
        for pattern, size in dimension.units.items():
            if re.fullmatch(f"(?i:{prefix})(?:{pattern})", unit):
                return multiple * size
    return None
