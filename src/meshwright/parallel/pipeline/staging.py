"""Stage placement: which stage stores each variable, tied ones too, and its optimizer state."""

import dataclasses
import functools
from collections.abc import Sequence

from meshwright import schedules
from meshwright.errors import Error
from meshwright.ir.slicing import Spans
from meshwright.parallel.pipeline.pieces import Part, Partition, parts_of
from meshwright.plans.settings import Settings, schedule_of
from meshwright.sharding.layouts import Shape
from meshwright.task import TracedTask, per_task
from meshwright.variables.slots import Slot


@dataclasses.dataclass(frozen=True)
class Held:
    """A variable or an array of optimizer state: its parts, with the shape and stage of each."""

    spans: Spans | None
    parts: Sequence[Part]
    shapes: Sequence[Shape]
    stages: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Staging:
    """A variable that several stages read is kept, and updated, on the first to read it."""

    task: TracedTask
    partition: Partition
    placement: tuple[int, ...]
    """The stage that runs each piece."""

    @property
    def pipelined(self) -> bool:
        return len(self.placement) > 1

    def readers(self, part: Part) -> list[int]:
        """The stages that read a part of a variable, starting with the one that keeps it."""
        return list(dict.fromkeys(self.placement[piece] for piece in self.partition.holders[part]))

    @functools.cached_property
    def variables(self) -> dict[str, Held]:
        found = {}
        for path, array in self.task.abstract_model.shapes.items():
            spans = self.partition.spans.get(path)
            parts = parts_of(path, spans)
            shapes = spans.shapes(array.shape) if spans else [array.shape]
            found[path] = Held(spans, parts, shapes, [self.readers(part)[0] for part in parts])
        return found

    @functools.cached_property
    def slots(self) -> dict[str, Held]:
        return {slot.path: self._slot(slot) for slot in self.task.slots}

    def _slot(self, slot: Slot) -> Held:
        owner = None if slot.owner is None else self.variables[slot.owner]
        if owner is not None and (spans := owner.spans):
            leading = (*owner.shapes[0][: spans.dim], spans.bounds[-1])
            if slot.shape[: spans.dim + 1] == leading:
                return Held(
                    spans, parts_of(slot.path, spans), spans.shapes(slot.shape), owner.stages
                )
        return Held(None, [Part(slot.path)], [slot.shape], owner.stages[:1] if owner else [0])


def staging(task: TracedTask, plan: Settings) -> Staging:
    """Check a plan's cuts and schedule, and place the variables."""
    pieces = plan.stages * plan.chunks
    if len(plan.cuts) != pieces - 1:
        raise Error(
            f"stages={plan.stages} and chunks={plan.chunks} make {pieces} pieces, which need "
            f"{pieces - 1} cuts, not {len(plan.cuts)}. Change the cuts, or let mw.plan choose them."
        )
    if not isinstance(plan.schedule, str):
        schedule_of(plan, 1)
    return _staging(task, tuple(plan.cuts), placement_of(plan.schedule, plan.stages, plan.chunks))


@functools.lru_cache(maxsize=256)
def placement_of(schedule: str | schedules.Schedule, stages: int, chunks: int) -> tuple[int, ...]:
    """The stage that runs each piece."""
    built = schedules.build(schedule, stages, 1, chunks) if isinstance(schedule, str) else schedule
    return tuple(map(built.stage_of, range(stages * chunks)))


@per_task
def _staging(task: TracedTask, cuts: tuple[str, ...], placement: tuple[int, ...]) -> Staging:
    partition = Partition(task.loss_graph(task.example, True), cuts)
    _ = partition.holders
    return Staging(task, partition, placement)
