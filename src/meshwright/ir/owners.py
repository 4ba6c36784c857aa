"""Attributing each operation to the layer that owns it.

An operation belongs to the innermost layer that was being called, where `marks` recorded that, or
to a layer within it whose variable it reads. In a graph without marks, one that reads no variable
belongs to the innermost layer that holds the variables read just before and just after it.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meshwright.ir import bodies
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.marks import COPY, INSIDE, PATH, Mark, candidates, is_within, join, marks_in

# A call, told apart from the other uses of a trace that `jit` has cached.
Instance = tuple[Mark, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Owners:
    """Paths of layers. The model's own is empty."""

    ops: Mapping[Op, str]
    """Every operation, those in bodies too."""
    calls: Mapping[str, Mark]
    """The last call of each layer that made an operation."""


def owners(
    graph: Graph, variables: Mapping[Value, str], classes: dict[str, str] | None = None
) -> Owners:
    """The owners in a graph, given the paths of its variables and the classes of its layers."""
    classes = classes or {}
    reads = dict(_reads(graph, dict(variables)))
    chains = {op: _chain(op) for op in reads}
    read_by: dict[Instance, list[str]] = {}
    for op, paths in reads.items():
        for instance in chains[op]:
            if instance[0].kind == COPY:
                read_by.setdefault(instance, []).extend(paths)
    resolved: dict[tuple[Instance, ...], str] = {}
    found, calls = {}, dict[str, Mark]()
    for op, chain in chains.items():
        if chain not in resolved:
            resolved[chain] = _resolve(chain, read_by, classes, calls)
        layers = (layer_of(path, classes) for path in reads[op])
        found[op] = next((p for p in layers if is_within(p, resolved[chain])), resolved[chain])
    if not any(chains.values()):
        found.update(_between([(op, found[op] if paths else None) for op, paths in reads.items()]))
    return Owners(found, calls)


def layer_of(variable: str, classes: Mapping[str, str]) -> str:
    """The layer that holds a variable. In a pytree, an array in a list or at the top is its own."""
    parent, _, name = variable.rpartition("/")
    for path in _ancestors(parent):
        if path in classes:
            return path
    return variable if not parent or name.isdigit() else parent


def _ancestors(path: str) -> list[str]:
    """A path and those above it, up to the empty one."""
    return [*reversed(list(itertools.accumulate(path.split("/"), join))), ""]


def _reads(graph: Graph, paths: dict[Value, str]) -> Iterator[tuple[Op, list[str]]]:
    """Each operation, with the variables that it reads as they are or cast, sliced or reshaped."""
    for op in graph.ops:
        read = [paths[value] for value in op.inputs if value in paths]
        if read and len(op.inputs) == 1:
            paths.update(dict.fromkeys(op.outputs, read[0]))
        inside = bodies.differentiated(op)
        yield op, [] if inside else read
        for body in (*bodies.tests(op), *inside) if inside else ():
            outer = {value: op.inputs[i] for value, i in bodies.arguments(op, body).items()}
            yield from _reads(body, {v: paths[x] for v, x in outer.items() if x in paths})


def _chain(op: Op) -> tuple[Instance, ...]:
    return tuple(
        (mark, tuple(map(id, op.calls[:depth])))
        for depth, source in enumerate(op.calls)
        for mark in marks_in(source)
        if mark.kind in (PATH, COPY, INSIDE)
    )


def _resolve(
    chain: Sequence[Instance],
    read_by: Mapping[Instance, list[str]],
    classes: dict[str, str],
    calls: dict[str, Mark],
) -> str:
    """The path of the innermost of some nested calls. Each is entered in `calls`."""
    path, copy = "", None
    for instance in chain:
        mark = instance[0]
        if mark.kind == COPY:
            known = copy = _original(mark.text, path, read_by[instance], classes)
        elif mark.kind == INSIDE:
            known = None if copy is None else join(copy, mark.text)
        else:
            known = mark.text
        if known is not None:
            path, calls[known] = known, mark
    return path


def _original(name: str, outer: str, variables: list[str], classes: dict[str, str]) -> str | None:
    """The layer of which a copy was called inside `outer`."""
    for variable in variables:
        paths = [p for p in reversed(_ancestors(variable)) if classes.get(p) == name]
        below = [path for path in paths if path != outer and is_within(path, outer)]
        if paths:
            return (below or paths[-1:])[0]
    found = candidates(classes, name, outer)
    return found[0] if len(found) == 1 else None


def _between(known: Sequence[tuple[Op, str | None]]) -> Iterator[tuple[Op, str]]:
    def last(before: Any, path: Any) -> Any:
        return before if path is None else path

    paths = [path for _, path in known]
    earlier = itertools.accumulate(paths, last)
    later = reversed(list(itertools.accumulate(reversed(paths), last)))
    for (op, _), before, after in zip(known, earlier, later, strict=True):
        yield op, next(path for path in _ancestors(before or "") if is_within(after or "", path))
