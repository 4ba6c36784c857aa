"""The standard pipeline schedules: GPipe, 1F1B, interleaved 1F1B and Zero Bubble.

GPipe is from Huang et al. 2019. 1F1B and its interleaved form are Megatron-LM's, from Narayanan et
al. 2021. "zero-bubble" is ZB-H1 and "zero-bubble-v" is ZB-V, both from Qi et al. 2024, "Zero Bubble
Pipeline Parallelism".
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

from meshwright.errors import Error, listing, whole_number
from meshwright.schedules.action import Action
from meshwright.schedules.schedule import Schedule


def build(name: str, stages: int, microbatches: int, chunks: int | None = None) -> Schedule:
    """The schedule "gpipe", "1f1b", "interleaved", "zero-bubble" or "zero-bubble-v".

    It takes any counts. Only "interleaved" has a choice of `chunks`.

    >>> print(build("1f1b", 2, 2))
    stage 0 | F0 F1 .  .  B0--- .  B1---
    stage 1 | .  F0 B0--- F1 B1--- .  .
    """
    if not isinstance(name, str):
        raise TypeError(f"A schedule's name is a string such as '1f1b', not {name!r}.")
    if name not in _BUILDERS:
        raise Error(f"Unknown schedule '{name}'. Use one of {listing(NAMES)}.")
    stages, own = whole_number("stages", stages), 2 if name == "zero-bubble-v" else 1
    chunks = own if chunks is None else whole_number("chunks", chunks)
    if chunks != own and name != "interleaved":
        raise Error(
            f"The schedule '{name}' runs {'two pieces' if own == 2 else 'one piece'} on each "
            f"stage, and chunks={chunks}. Use schedule='interleaved', or chunks={own}."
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


def _zero_bubble_v(stage: int, stages: int, microbatches: int, chunks: int) -> list[Action]:
    # A micro-batch goes down the stages and back up, so every stage holds it equally long in all.
    pieces, later = (stage, 2 * stages - 1 - stage), stages - stage
    (f0, f1), (b0, b1), (w0, w1) = (
        [(kind, piece) for piece in pieces] for kind in ("forward", "backward", "weights")
    )
    warmup = [f0] * (2 * later - 1) + [f1, f0] * stage + [f1, b1, w1] * later
    # The pattern needs this many micro-batches. Those that do not exist are left out after.
    count = max(microbatches, 2 * stages - 1)
    steady = [f0, b0, w0, f1, b1, w1] * (count - 2 * later + 1 - stage)
    steady += [b0, w0, f1, b1, w1] * (later - 1)
    cooldown = [b0, b1] * stage + [b0, w0] * later + [w1] * stage + [w0] * stage
    numbers: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)
    row = (Action(x[0], next(numbers[x]), x[1]) for x in (*warmup, *steady, *cooldown))
    return [action for action in row if action.microbatch < microbatches]


# Each takes a stage, and the counts of stages, micro-batches and chunks.
_BUILDERS: dict[str, Callable[[int, int, int, int], list[Action]]] = {
    "gpipe": _gpipe,
    "1f1b": _alternating,
    "interleaved": _alternating,
    "zero-bubble": _zero_bubble,
    "zero-bubble-v": _zero_bubble_v,
}
NAMES = tuple(_BUILDERS)
