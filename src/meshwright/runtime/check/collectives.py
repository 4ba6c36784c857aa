"""Counting the collectives in a compiled program's HLO text."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from meshwright.sharding.axes import AXIS_NAMES

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|\S+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclasses.dataclass(frozen=True)
class Collective:
    """`nbytes` is the size of its results on one device."""

    kind: str
    axis: str
    nbytes: int


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """A program to be read, not run: its machine code is not optimised, to save time."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    return lowered.compile(options)


def collectives(text: str, tensor: int) -> collections.Counter[Collective]:
    """How often each collective runs, in a program for a (data, tensor) mesh.

    A loop's body counts for each trip, or once if the trips are not known; every branch counts.
    """
    found: dict[str, collections.Counter[Collective]] = {}
    counts: collections.Counter[Collective] = collections.Counter()
    entry = counts
    for line in text.splitlines():  # A computation stands above those that call it.
        if header := _HEADER.match(line):
            counts = found[header[2]] = collections.Counter()
            entry = counts if header[1] else entry
        elif match := _COLLECTIVE.search(line):
            counts[Collective(match[2], _axis(line, tensor), _nbytes(match[1]))] += 1
        else:
            trips = int(known[1]) if (known := _TRIPS.search(line)) else 1
            for name in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line))):
                counts.update({each: n * trips for each, n in found.get(name, {}).items()})
    return entry


def _nbytes(results: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", results)
    return sum(math.prod(_numbers(shape)) * int(bits or 8) // 8 for bits, shape in arrays)


def _axis(line: str, tensor: int) -> str:
    """The mesh axes along which the devices of a group differ."""
    groups = [np.divmod(group, tensor) for group in _groups(line)]
    crossed = [any(len(set(group[i])) > 1 for group in groups) for i in range(2)]
    return ", ".join(name for name, used in zip(AXIS_NAMES, crossed, strict=True) if used)


def _groups(line: str) -> Iterator[np.ndarray]:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        yield from (np.array(_numbers(group)) for group in re.findall(r"\{(.*?)\}", listed[1]))
    elif ranged := re.search(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", line):
        yield _range(ranged[2]).reshape(_numbers(ranged[1]))[0]
    elif mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", line):
        sizes = {name: int(n) for name, n in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
        ids = _range(mesh[2]) if "[" in mesh[2] else np.array(_numbers(mesh[2]))
        grid = (ids if ids.size else np.arange(math.prod(sizes.values()))).reshape(*sizes.values())
        yield grid[tuple(slice(None) if f"'{name}'" in mesh[3] else 0 for name in sizes)].ravel()


def _range(text: str) -> np.ndarray:
    shape, _, order = text.partition("T")
    grid = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return grid.transpose(_numbers(order)) if order else grid


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
