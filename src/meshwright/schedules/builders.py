"""The standard pipeline schedules: GPipe, 1F1B, interleaved 1F1B and Zero Bubble.

GPipe is from Huang et al. 2019. 1F1B and its interleaved form are Megatron-LM's, from Narayanan et
al. 2021. "zero-bubble" is ZB-H1, from Qi et al. 2024, "Zero Bubble Pipeline Parallelism".
"""

import functools
from collections.abc import Callable

from meshwright.errors import Error, listing, whole_number
from meshwright.schedules.action import Action
from meshwright.schedules.schedule import Schedule


def build(name: str, stages: int, microbatches: int, chunks: int = 1) -> Schedule:
    """The schedule "gpipe", "1f1b", "interleaved" or "zero-bubble", for any counts.

    >>> print(build("1f1b", 2, 2))
    stage 0 | F0 F1 .  .  B0--- .  B1---
    stage 1 | .  F0 B0--- F1 B1--- .  .
    """
    if not isinstance(name, str):
        raise TypeError(f"A schedule's name is a string such as '1f1b', not {name!r}.")
    if name not in _BUILDERS:
        raise Error(f"Unknown schedule '{name}'. Use one of {listing(NAMES)}.")
    stages, chunks = whole_number("stages", stages), whole_number("chunks", chunks)
    if chunks > 1 and name != "interleaved":
        raise Error(
            f"The schedule '{name}' runs one piece on each stage, and chunks={chunks}. "
            "Use schedule='interleaved', or chunks=1."
        )
    return _build(name, stages, whole_number("microbatches", microbatches), chunks)


@functools.lru_cache(maxsize=16)
def _build(name: str, stages: int, microbatches: int, chunks: int) -> Schedule:
    rows = [_BUILDERS[name](stage, stages, microbatches, chunks) for stage in range(stages)]
    return Schedule(rows, name=name, microbatches=microbatches, chunks=chunks)


def _gpipe(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    return [Action(kind, i, stage) for kind in ("forward", "backward") for i in range(microbatches)]


def _alternating(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    # Micro-batches pass through the chunks in rounds. A round of fewer than `stages` would leave
    # a stage waiting for its next chunk's input, so a remainder is spread over the other rounds.
    count = max(1, microbatches // stages)
    rounds = [
        range(n * microbatches // count, (n + 1) * microbatches // count) for n in range(count)
    ]
    pieces = range(stage, stages * chunks, stages)
    forward = [Action("forward", i, p) for members in rounds for p in pieces for i in members]
    backward = [
        Action("backward", i, p) for members in rounds for p in pieces[::-1] for i in members
    ]
    later = stages - 1 - stage
    warmup = later if chunks == 1 else 2 * later + (chunks - 1) * max(map(len, rounds))
    steady = forward[warmup:]
    pairs = [action for pair in zip(steady, backward, strict=False) for action in pair]
    return forward[:warmup] + pairs + backward[len(steady) :]


def _zero_bubble(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    # Stage s puts off s weight gradients, to fill the time that 1F1B idles at the end. It then
    # holds as many micro-batches as the first stage does, and no more.
    row = []
    for action in _alternating(stage, stages, microbatches, chunks):
        row.append(action)
        if action.kind == "backward" and action.microbatch >= stage:
            row.append(Action("weights", action.microbatch - stage, stage))
    put_off = range(max(0, microbatches - stage), microbatches)
    return row + [Action("weights", i, stage) for i in put_off]


# Each takes a stage, and the counts of stages, micro-batches and chunks.
_BUILDERS: dict[str, Callable[[int, int, int, int], list[Action]]] = {
    "gpipe": _gpipe,
    "1f1b": _alternating,
    "interleaved": _alternating,
    "zero-bubble": _zero_bubble,
}
NAMES = tuple(_BUILDERS)
