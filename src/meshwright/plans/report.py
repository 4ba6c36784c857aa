"""`Report`: all that the planner adds to a plan's settings."""

import dataclasses

from meshwright.errors import listing
from meshwright.plans.estimate import Estimate
from meshwright.plans.settings import SETTINGS, Settings


@dataclasses.dataclass(frozen=True)
class Holding:
    """One variable under a plan, with its bytes and its optimizer state's on one device."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    nbytes: int
    slot_bytes: int
    stages: tuple[int, ...] = (0,)


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The counts of a model's parameters. State, such as running statistics, is in neither."""

    trained: int
    frozen: int


@dataclasses.dataclass(frozen=True)
class Report:
    """What the planner found out about `settings`, and what it chose them for.

    Attributes:
        alternatives: The reports of the next best settings.
        fingerprint: Of the model's variables. With `None`, any model may use the settings.
        device_ids: The devices that were planned for, if they are this job's.
        pinned: The settings that the user chose. In a plan made by hand or loaded, that is all.
    """

    settings: Settings
    notes: tuple[str, ...] = ()
    estimate: Estimate | None = None
    variables: tuple[Holding, ...] = ()
    alternatives: tuple["Report", ...] = ()
    fingerprint: str | None = None
    parameters: Parameters | None = None
    device_ids: tuple[int, ...] = ()
    pinned: frozenset[str] = frozenset(SETTINGS)

    def about(self, settings: Settings) -> "Report":
        """What still holds if the user changes the settings to these: the model and the devices."""
        changed = [n for n in SETTINGS if getattr(settings, n) != getattr(self.settings, n)]
        if not changed:
            return self
        note = f"{listing(changed)} changed after planning. For an estimate, use pins in mw.plan."
        return Report(
            settings,
            notes=(note,) if self.estimate else (),
            fingerprint=self.fingerprint,
            parameters=self.parameters,
            device_ids=self.device_ids,
            pinned=self.pinned.union(changed),
        )
