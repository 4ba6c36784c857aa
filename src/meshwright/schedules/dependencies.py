"""A schedule's dependency graph, and its faults, such as a missing action or a deadlock."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NoReturn

from meshwright.errors import Error
from meshwright.schedules import timeline
from meshwright.schedules.action import Action

Rows = Sequence[Sequence[Action]]
# An action's fields. Tuples hash several times faster than the dataclass does.
Key = tuple[str, int, int]
# The four kinds of work: a backward pass is either the inputs' gradient alone, or whole.
FORWARD, INPUTS, WEIGHTS, WHOLE = range(4)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A valid schedule, ordered so that every action comes after all that it waits for.

    A link holds an action's stage, work and piece, the position of the action whose result it
    reads, and the cut that the result crosses. The last two are -1 where there is none.
    """

    stages: int
    chunks: int
    actions: list[Action]
    links: list[tuple[int, int, int, int, int]]

    def run(
        self,
        forward: Sequence[float],
        inputs: Sequence[float],
        weights: Sequence[float],
        transfer: Sequence[float],
    ) -> tuple[list[float], list[float]]:
        """When each action starts and ends, given times for each piece and for each cut."""
        seconds = [forward, inputs, weights, [b + w for b, w in zip(inputs, weights, strict=True)]]
        # The extra zero at the end of these two lists is what an index of -1 reads.
        delays = [*transfer, 0.0]
        ends = [0.0] * (len(self.links) + 1)
        starts = [0.0] * len(self.links)
        free = [0.0] * self.stages
        for position, (stage, work, piece, source, cut) in enumerate(self.links):
            start = ends[source] + delays[cut]
            if start < free[stage]:
                start = free[stage]
            starts[position] = start
            ends[position] = free[stage] = start + seconds[work][piece]
        return starts, ends[:-1]

    def held(self, sizes: Sequence[float]) -> list[float]:
        """The most that each stage holds at once, if a micro-batch leaves `sizes[piece]` there."""
        changes = {FORWARD: 1, INPUTS: 0, WEIGHTS: -1, WHOLE: -1}
        now, peak = [0.0] * self.stages, [0.0] * self.stages
        for stage, work, piece, _, _ in self.links:
            now[stage] += changes[work] * sizes[piece]
            if now[stage] > peak[stage]:
                peak[stage] = now[stage]
        return peak

    @functools.cached_property
    def microbatches_held(self) -> tuple[float, ...]:
        """The same in micro-batches, where one chunk of a stage counts for its share of one."""
        return tuple(n / self.chunks for n in self.held([1] * (self.stages * self.chunks)))


def placement(rows: Rows) -> dict[int, int]:
    """The stage of each piece that has an action. If stages disagree, the one with the most."""
    counts = collections.Counter((a.piece, stage) for stage, row in enumerate(rows) for a in row)
    return dict(pair for pair, _ in reversed(counts.most_common()))


def resolve(rows: Rows, microbatches: int, chunks: int) -> Steps:
    """Order the actions of all stages, or raise `Error` with the first fault."""
    stage_of = placement(rows)
    present = _check_complete(rows, stage_of, microbatches, chunks)
    _check_placement(stage_of, len(rows), chunks)
    stages, last = len(rows), len(rows) * chunks - 1
    steps = Steps(stages, chunks, [], [])
    done: dict[Key | None, int] = {None: -1}
    waiting: dict[Key | None, int] = {}
    reached, ready = [0] * stages, list(range(stages))
    while ready:
        stage = ready.pop()
        row = rows[stage]
        while reached[stage] < len(row):
            action = row[reached[stage]]
            key = kind, microbatch, piece = action.kind, action.microbatch, action.piece
            source = _source(key, last)
            if source not in done:
                waiting[source] = stage
                break
            if kind == "backward":
                work = INPUTS if ("weights", microbatch, piece) in present else WHOLE
            else:
                work = FORWARD if kind == "forward" else WEIGHTS
            crosses = source is not None and stage_of[source[2]] != stage
            cut = piece - (kind == "forward") if crosses else -1
            done[key] = len(steps.actions)
            steps.actions.append(action)
            steps.links.append((stage, work, piece, done[source], cut))
            reached[stage] += 1
            if key in waiting:
                ready.append(waiting.pop(key))
    if len(steps.actions) < len(present):
        _deadlock(rows, stage_of, reached, chunks)
    _check_order(rows, chunks)
    return steps


def _source(key: Key, last: int) -> Key | None:
    """The action whose result this one reads. All else that it needs comes before that one."""
    kind, microbatch, piece = key
    if kind == "forward":
        return ("forward", microbatch, piece - 1) if piece else None
    if kind == "weights":
        return "backward", microbatch, piece
    return ("forward", microbatch, piece) if piece == last else ("backward", microbatch, piece + 1)


def _check_complete(
    rows: Rows, stage_of: Mapping[int, int], microbatches: int, chunks: int
) -> set[Key]:
    pieces = len(rows) * chunks
    present: set[Key] = set()
    for stage, row in enumerate(rows):
        for action in row:
            key = action.kind, action.microbatch, action.piece
            if action.microbatch >= microbatches or action.piece >= pieces:
                fault = f"there are {microbatches} micro-batches and {pieces} pieces, from 0"
            elif stage_of[action.piece] != stage:
                fault = f"that piece lies on stage {stage_of[action.piece]}. Move it there"
            elif key in present:
                fault = "it has done so before. Remove one of the two"
            else:
                present.add(key)
                continue
            _fail(f"Stage {stage} runs {action}, but {fault}.", rows, chunks, [action])
    for piece in range(pieces):
        for microbatch in range(microbatches):
            for kind in ("forward", "backward"):
                if (kind, microbatch, piece) not in present:
                    missing = Action(kind, microbatch, piece)
                    where = f"stage {stage_of[piece]}" if piece in stage_of else "a stage"
                    raise Error(f"{missing!r} is missing. Add it to {where}.")
    return present


def _check_placement(stage_of: Mapping[int, int], stages: int, chunks: int) -> None:
    held: list[list[int]] = [[] for _ in range(stages)]
    for piece in range(stages * chunks):
        stage = stage_of[piece]
        if stage and not held[stage - 1]:
            raise Error(
                f"Piece {piece} lies on stage {stage}, and no earlier piece on stage {stage - 1}. "
                "List the stages in the order in which a micro-batch first reaches them."
            )
        held[stage].append(piece)
        if len(held[stage]) > chunks:
            raise Error(
                f"Stage {stage} runs the pieces {held[stage]}, and chunks={chunks}. "
                "Give every stage the same number of pieces."
            )


def _check_order(rows: Rows, chunks: int) -> None:
    expected = [0] * (len(rows) * chunks)
    for action in (action for row in rows for action in row if action.kind == "forward"):
        if action.microbatch != expected[action.piece]:
            message = (
                f"The schedule runs {action} before that of micro-batch {expected[action.piece]}. "
                "A model's state advances from one micro-batch to the next, so put each piece's "
                "forward passes in order."
            )
            _fail(message, rows, chunks, [action])
        expected[action.piece] += 1


def _deadlock(rows: Rows, stage_of: Mapping[int, int], reached: list[int], chunks: int) -> NoReturn:
    stuck = {n: row[reached[n]] for n, row in enumerate(rows) if reached[n] < len(row)}
    # Every stuck stage waits for a stuck stage, so following the waits ends in a cycle.
    stage, waits = min(stuck), dict[int, str]()
    while stage not in waits:
        action = stuck[stage]
        source = _source((action.kind, action.microbatch, action.piece), len(rows) * chunks - 1)
        assert source is not None
        owner = stage_of[source[2]]
        waits[stage] = f"Stage {stage} waits for {Action(*source)}, on stage {owner}."
        stage = owner
    cycle = list(waits)[list(waits).index(stage) :]
    message = " ".join(["The schedule deadlocks.", *(waits[n] for n in cycle)])
    advice = "Move an action that is waited for ahead of its stage's marked one."
    _fail(f"{message} {advice}", rows, chunks, [stuck[n] for n in cycle])


def _fail(message: str, rows: Rows, chunks: int, marked: list[Action]) -> NoReturn:
    raise Error(f"{message}\n{timeline.grid(rows, chunks, marked)}")
