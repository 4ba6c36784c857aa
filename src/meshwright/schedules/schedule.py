"""`Schedule`: a pipeline schedule as the list of actions that each stage runs."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from meshwright.errors import Error, listing, whole_number
from meshwright.schedules import timeline
from meshwright.schedules.action import KINDS, Action
from meshwright.schedules.dependencies import Steps, placement, resolve


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A list of actions for each stage. A piece of the model lies on the stage that runs it.

    The counts default to those that the actions imply. An action may be given as a plain
    `(kind, microbatch, piece)`. Printing a schedule draws its timeline.

    >>> Schedule([[("forward", 0, 0), ("backward", 0, 0)]])
    Schedule('custom', stages=1, microbatches=1, chunks=1)
    """

    name: str
    stages: int
    microbatches: int
    chunks: int
    actions: tuple[tuple[Action, ...], ...] = dataclasses.field(hash=False)

    def __init__(
        self,
        actions: Iterable[Iterable[Action | Sequence[Any]]],
        *,
        name: str = "custom",
        stages: int | None = None,
        microbatches: int | None = None,
        chunks: int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A schedule's name is a string, not {name!r}.")
        rows = tuple(tuple(map(_action, _listed(row))) for row in _listed(actions))
        if not any(rows):
            raise Error("The schedule has no actions. Give a list of actions for each stage.")
        if stages is not None and whole_number("stages", stages) != len(rows):
            raise Error(f"stages={stages} needs {stages} lists of actions, not {len(rows)}.")
        if microbatches is None:
            microbatches = 1 + max(action.microbatch for row in rows for action in row)
        if chunks is None:
            chunks = 1 + max(action.piece for row in rows for action in row) // len(rows)
        vars(self).update(
            name=name,
            stages=len(rows),
            microbatches=whole_number("microbatches", microbatches),
            chunks=whole_number("chunks", chunks),
            actions=rows,
        )

    @property
    def pieces(self) -> int:
        """The number of pieces that the model is cut into."""
        return self.stages * self.chunks

    def stage_of(self, piece: int) -> int:
        """The stage that runs a piece, be the pieces placed in a loop, as a V or otherwise.

        >>> from meshwright.schedules import build
        >>> [build("interleaved", 2, 1, chunks=2).stage_of(piece) for piece in range(4)]
        [0, 1, 0, 1]
        """
        if piece not in self._placement:
            raise Error(f"No stage runs piece {piece!r}. There are {self.pieces} pieces, from 0.")
        return self._placement[piece]

    @functools.cached_property
    def _placement(self) -> dict[int, int]:
        return placement(self.actions)

    @functools.cached_property
    def steps(self) -> Steps:
        """The actions with what each waits for. Raises `Error` if the schedule cannot run."""
        return resolve(self.actions, self.microbatches, self.chunks)

    @functools.cached_property
    def split(self) -> frozenset[tuple[int, int]]:
        """Each `(microbatch, piece)` whose "backward" leaves the weights' gradient for later."""
        return frozenset(
            (action.microbatch, action.piece)
            for row in self.actions
            for action in row
            if action.kind == "weights"
        )

    def first(self, count: int) -> "Schedule":
        """This schedule with only its first `count` micro-batches, for a batch of few rows.

        It stays valid, as no action waits for another micro-batch's result.
        """
        if count >= self.microbatches:
            return self
        rows = [[action for action in row if action.microbatch < count] for row in self.actions]
        return Schedule(rows, name=self.name, microbatches=count, chunks=self.chunks)

    def to_json(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes and `from_json` reads."""
        rows = [[[a.kind, a.microbatch, a.piece] for a in row] for row in self.actions]
        counts = {name: getattr(self, name) for name in ("stages", "microbatches", "chunks")}
        return {"name": self.name, **counts, "actions": rows}

    @classmethod
    def from_json(cls, data: Any) -> "Schedule":
        """The schedule that `to_json` described. Damaged data raises `Error`."""
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(data, dict) or set(data) != set(keys):
            raise Error(f"The saved schedule is damaged: it needs just the keys {listing(keys)}.")
        try:
            schedule = cls(**data)
        except TypeError as error:
            raise Error(f"The saved schedule is damaged. {error}") from None
        _ = schedule.steps
        return schedule

    def __repr__(self) -> str:
        counts = f"stages={self.stages}, microbatches={self.microbatches}, chunks={self.chunks}"
        return f"Schedule({self.name!r}, {counts})"

    def __str__(self) -> str:
        try:
            steps = self.steps
        except Error:
            return timeline.grid(self.actions, self.chunks)
        # One column each for the forward pass, the inputs' gradient and the weights' gradient.
        units = [1.0] * self.pieces
        starts, ends = steps.run(units, units, units, [0.0] * (self.pieces - 1))
        spans = {a: span for a, *span in zip(steps.actions, starts, ends, strict=True)}
        return timeline.draw(self.actions, spans, self.chunks)


def _listed(value: Any) -> Iterable[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"A schedule takes a list of actions for each stage, not {value!r}.")
    return value


def _action(value: Any) -> Action:
    if isinstance(value, Action):
        return value
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise TypeError(
            f"An action is (kind, microbatch, piece) with a kind among {listing(KINDS)}, "
            f"not {value!r}."
        )
    return Action(*value)
