"""What tells one run from another: the weights that it started from, and the data that it reads."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeVar

from meshwright.errors import Error
from meshwright.variables.slots import Slot

T = TypeVar("T")

Facts = Mapping[str, str]
"""Short descriptions, under names that an error can show."""


class AnotherRunError(Error):
    """The folder holds the checkpoints of a run that this one does not continue."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}\nGive this run a folder of its own. To go on from that checkpoint all the "
            "same, call trainer.restore(folder) before fit."
        )
        self.cause = cause


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's identity, which each of its checkpoints records.

    Attributes:
        id: Drawn when a trainer is made, and taken over by one that restores.
        start: By path, a digest of the arrays that `init` loaded or closed over.
        sources: Digests of other weights that count as the start: those that the run has saved or
            exported, and those of a trainer that restored it on purpose.
        resumed: The checkpoints, as `id:step`, from which it has gone on.
        data: The facts of each data set that `fit` has read, the latest last.
        hyperparameters: By path, the values that the code gave to `optax.inject_hyperparams`.
    """

    id: str
    start: Facts | None
    """`None` if the checkpoint is of format 1, which does not say."""
    sources: tuple[str, ...] = ()
    resumed: tuple[str, ...] = ()
    data: tuple[Facts, ...] = ()
    hyperparameters: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def with_sources(self, digests: Iterable[str]) -> "Run":
        return dataclasses.replace(self, sources=_extended(self.sources, dict.fromkeys(digests)))

    def resumed_from(self, checkpoint: str) -> "Run":
        return dataclasses.replace(self, resumed=_extended(self.resumed, [checkpoint]))

    def reading(self, data: Facts) -> "Run":
        return dataclasses.replace(self, data=_extended(self.data, [data]))


def is_hyperparameter(slot: Slot) -> bool:
    """Whether `optax.inject_hyperparams` has made this array of a setting in the code."""
    return "/hyperparams/" in f"/{slot.path}" and not slot.shape


def differences(saved: Facts, own: Facts) -> list[str]:
    """A line for each fact that both know, and that differs."""
    return [
        f"  {name}: {saved[name]} there, {own[name]} here"
        for name in own
        if saved.get(name, own[name]) != own[name]
    ]


def _extended(old: Iterable[T], new: Iterable[T]) -> tuple[T, ...]:
    added = list(new)
    return (*(item for item in old if item not in added), *added)
