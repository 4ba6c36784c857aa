"""The collectives of a compiled program: their mesh axes, their bytes, and whether they overlap."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from meshwright.runtime.check.hlo import Run, bytes_by_dtype, is_open_ended, numbers
from meshwright.sharding.axes import EXPERT

_OPCODE = re.compile(
    r"((?:ragged-)?all-to-all|all-reduce|all-gather|reduce-scatter|collective-permute"
    r"|collective-broadcast)(-start|-done)?"
)
_SYNCHRONOUS = '"is_sync":true'


@dataclasses.dataclass(frozen=True)
class Collective:
    """One call. `nbytes` is the size of its results on one device."""

    kind: str
    axis: str
    """The mesh axes that it crosses, joined by commas."""
    dtype: str
    nbytes: int
    overlapped: bool
    """Whether anything is scheduled between its start and its end, however short."""


def collectives(runs: Iterable[Run], mesh: Mapping[str, int]) -> collections.Counter[Collective]:
    """How often each collective runs, in a program for a mesh with these sizes."""
    found: collections.Counter[Collective] = collections.Counter()
    started = {}
    for each, times, callers in runs:
        if not (match := _OPCODE.fullmatch(each.opcode)):
            continue
        kind, phase = match.groups()
        if kind == "all-to-all" and EXPERT.size(mesh) > 1 and any(map(is_open_ended, callers)):
            continue  # Even routing takes no further round.
        if phase == "-start":  # Its type holds the operands too, so the end gives the size.
            started[each.name] = each
            continue
        start = started[re.findall(r"%([\w.-]+)", each.rest)[0]] if phase else each
        starts = [x for x in (*callers, start) if x.opcode.endswith("-start")]
        overlapped = any(_SYNCHRONOUS not in x.rest for x in starts)
        sizes = bytes_by_dtype(each.result)
        axis, dtype = _axes(start.rest, mesh), ", ".join(sorted(sizes))
        found[Collective(kind, axis, dtype, sum(sizes.values()), overlapped)] += times
    return found


def _axes(attributes: str, mesh: Mapping[str, int]) -> str:
    """The mesh axes along which the devices of some group differ."""
    sizes = tuple(mesh.values())
    groups = _groups(attributes) or [np.arange(math.prod(sizes))]
    places = [np.unravel_index(group, sizes) for group in groups]
    return ", ".join(name for i, name in enumerate(mesh) if any(np.ptp(x[i]) for x in places))


def _groups(attributes: str) -> list[np.ndarray]:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh of its own."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", attributes):
        return [np.array(numbers(group)) for group in re.findall(r"\{(.*?)\}", listed[1])]
    if ranged := re.search(r"replica_groups=\[([\d,]+)\]<=(\S+)", attributes):
        return list(_range(ranged[2]).reshape(numbers(ranged[1])))
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", attributes):
        return [_first_group(*mesh.groups())]
    return []


def _first_group(axes: str, order: str, used: str) -> np.ndarray:
    """`'x':(2)4` among the used axes is the factor 4 of `x` that follows a factor of 2."""
    sizes = {name: int(n) for name, n in re.findall(r"'(.*?)'=(\d+)", axes)}
    steps: dict[str, list[int]] = {name: [0] for name in sizes}
    for name, before, factor in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", used):
        count = int(factor or sizes[name])
        stride = sizes[name] // (int(before or 1) * count)
        steps[name] = [step + i * stride for step in steps[name] for i in range(count)]
    ids = _range(order) if "[" in order else np.array(numbers(order))
    grid = (ids if ids.size else np.arange(math.prod(sizes.values()))).reshape(*sizes.values())
    return grid[np.ix_(*steps.values())].ravel()


def _range(text: str) -> np.ndarray:
    shape, _, order = text.partition("T")
    grid = np.arange(math.prod(numbers(shape))).reshape(numbers(shape))
    return grid.transpose(numbers(order)) if order else grid
