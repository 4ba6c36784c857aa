"""`mw.Plan`: a parallelism configuration. It is data, and needs no device."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from meshwright.errors import Error, listing, whole_number
from meshwright.plans.estimate import Estimate
from meshwright.plans.printing import Holding, describe_plan
from meshwright.schedules import Schedule
from meshwright.sharding.layouts import LayoutMap

CHOICES = {
    "shard": ("none", "optimizer", "weights"),
    "remat": ("none", "selective", "full"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How to run a task. `mw.plan` makes one, and printing it shows who holds what.

    Attributes:
        data: The number of replicas, which share a batch's rows.
        tensor: The size of the mesh axis over which `layouts` split variables.
        stages: The number of pipeline stages.
        microbatches: The number of parts in which a batch runs, one after another.
        schedule: The order in which stages work: a name, or a `mw.schedules.Schedule`.
            "zero-bubble" is ZB-H1.
        chunks: The number of pieces of the model on each stage.
        shard: What is split over the replicas: "none", "optimizer" or "weights" (and optimizer).
            "optimizer" is ZeRO-1, and "weights" with `regather` is FSDP or ZeRO-3.
        regather: With `shard="weights"`, whether each micro-batch gathers a weight where it is
            used and scatters its gradient at once. That saves memory and sends more.
        remat: What the backward pass recomputes: "none", "selective" or "full".
        sequence_parallel: Whether activations outside the tensor-parallel regions are split too.
        cuts: The path at which each piece after the first starts.
        layouts: Patterns and their specs, over the mesh axes "data" and "tensor".
        notes: What the planner wants you to know.
        estimate: The predicted `step_seconds`, `peak_bytes`, `mfu` and `bubble`, with `memory`
            by kind for each stage and `time` by cause.
        alternatives: The next best plans. The first note of each says why it lost.
    """

    data: int = 1
    tensor: int = 1
    stages: int = 1
    microbatches: int = 1
    schedule: str | Schedule = "1f1b"
    chunks: int = 1
    shard: str = "none"
    regather: bool = False
    remat: str = "none"
    sequence_parallel: bool = False
    cuts: Sequence[str] = ()
    layouts: Mapping[str, PartitionSpec] = dataclasses.field(default_factory=LayoutMap)

    notes: Sequence[str] = dataclasses.field(default=(), compare=False, repr=False)
    estimate: Estimate | None = dataclasses.field(default=None, compare=False, repr=False)
    alternatives: Sequence["Plan"] = dataclasses.field(default=(), compare=False, repr=False)
    _fingerprint: str | None = dataclasses.field(default=None, compare=False, repr=False)
    _holdings: Sequence[Holding] = dataclasses.field(default=(), compare=False, repr=False)
    _device_ids: Sequence[int] | None = dataclasses.field(default=None, compare=False, repr=False)
    # The settings that the user chose. `None`, in a plan made by hand or loaded, means all.
    _pinned: Sequence[str] | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, check_setting(name, getattr(self, name)))

    @property
    def devices(self) -> int:
        """The number of devices that the plan needs."""
        return self.data * self.tensor * self.stages

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A file that is already there is replaced only by a whole one."""
        from meshwright.plans import file as plan_file

        plan_file.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """The plan that `save` wrote. A damaged file, or a newer format, raises `mw.Error`."""
        from meshwright.plans import file as plan_file

        return plan_file.load(path)

    def __str__(self) -> str:
        return describe_plan(self)


SETTINGS = tuple(field.name for field in dataclasses.fields(Plan) if field.compare)


def check_setting(name: str, value: Any) -> Any:
    """One of a plan's settings, checked by itself and in its standard type."""
    if name in CHOICES:
        if not isinstance(value, str):
            raise TypeError(f"{name} must be one of {listing(CHOICES[name])}, not {value!r}.")
        if value not in CHOICES[name]:
            raise Error(f"{name}={value!r} is unknown. Use one of {listing(CHOICES[name])}.")
        return value
    if name in ("regather", "sequence_parallel"):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        return value
    if name == "schedule":
        if not isinstance(value, str | Schedule):
            raise TypeError(f"schedule must be a name or a mw.schedules.Schedule, not {value!r}.")
        return value
    if name == "cuts":
        cuts = [value] if isinstance(value, str) else value
        if not isinstance(cuts, Sequence) or not all(isinstance(cut, str) for cut in cuts):
            raise TypeError(f"cuts must be a list of paths such as ['blocks/6'], not {value!r}.")
        return tuple(cuts)
    return LayoutMap(value) if name == "layouts" else whole_number(name, value)
