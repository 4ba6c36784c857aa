"""MPMD partitioning of a graph that spans stages, such as the update, into per-stage programs.

An operation runs where its largest operand lies. One that reads only scalars runs on every stage
that needs it. A new phase starts wherever a value crosses between stages.
"""

import collections
import dataclasses
from collections.abc import Sequence

from meshwright.ir.graph import Graph, Op, Value, unique


@dataclasses.dataclass(frozen=True)
class Phase:
    """One program on one stage. Its outputs are what later phases read, then its `results`."""

    stage: int
    graph: Graph
    results: tuple[int, ...]
    """Indices among the whole graph's outputs."""
    sources: tuple[int | None, ...]
    """The stage on which each input lies, or `None` for one that comes from the host."""


def into_phases(graph: Graph, homes: Sequence[int | None], targets: Sequence[int]) -> list[Phase]:
    """The phases in order, given the stage of each input and of each output."""
    home = {v: stage for v, stage in zip(graph.inputs, homes, strict=True) if stage is not None}
    for op in graph.ops:
        if arrays := [value for value in op.inputs if value in home and value.size > 1]:
            home.update(dict.fromkeys(op.outputs, home[max(arrays, key=lambda v: v.size)]))

    # Levels count back from 0, so that nothing large is computed early and then kept waiting.
    wanted: dict[Value, dict[int, int]] = collections.defaultdict(dict)
    members: dict[tuple[int, int], list[Op]] = collections.defaultdict(list)
    for value, stage in zip(graph.outputs, targets, strict=True):
        wanted[value][stage] = 0
        members[0, stage] = []
    for op in reversed(graph.ops):
        levels: dict[int, int] = {}
        for value in op.outputs:
            for reader, level in wanted[value].items():
                stage = home.get(value, reader)
                levels[stage] = min(levels.get(stage, 0), level - (stage != reader))
        if op.effect and not levels:  # A print.
            levels[targets[0]] = 0
        for stage, level in levels.items():
            members[level, stage].append(op)
            for value in op.inputs:
                wanted[value][stage] = min(wanted[value].get(stage, 0), level)

    phases, given = [], set(graph.inputs)
    needed: set[tuple[Value, int | None]] = set()
    for level, stage in sorted(members, reverse=True):
        ops = members[level, stage][::-1]
        results = tuple(i for i, target in enumerate(targets) if (level, stage) == (0, target))
        finals = [graph.outputs[i] for i in results]
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        read = unique([*(value for op in ops for value in op.inputs), *finals])
        inputs = tuple(value for value in read if value not in made and not value.constant)
        sources = tuple(home.get(value, None if value in given else stage) for value in inputs)
        outputs = (*(value for value in made if (value, stage) in needed), *finals)
        needed.update(zip(inputs, sources, strict=True))
        phases.append(Phase(stage, Graph(inputs, tuple(ops), outputs), results, sources))
    return phases[::-1]
