"""A plan's settings, each checked by itself. They are cheap to make, compare and hash."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from meshwright import schedules
from meshwright.errors import Error, listing, whole_number
from meshwright.schedules import Schedule
from meshwright.sharding.axes import axis_sizes
from meshwright.sharding.layouts import AxisSizes, LayoutMap

CHOICES = {
    "shard": ("none", "optimizer", "weights"),
    "remat": ("none", "selective", "full"),
}
_NO_LAYOUTS = LayoutMap()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """All of a `Plan` that decides what runs. `Plan` documents the fields."""

    data: int = 1
    context: int = 1
    tensor: int = 1
    stages: int = 1
    microbatches: int = 1
    schedule: str | Schedule = "1f1b"
    chunks: int = 1
    shard: str = "none"
    regather: bool = False
    shard_group: int | None = None
    expert: int = 1
    remat: str = "none"
    remat_layers: int | None = None
    sequence_parallel: bool = False
    fuse: bool = True
    cuts: Sequence[str] = ()
    layouts: Mapping[str, PartitionSpec] = _NO_LAYOUTS

    def __post_init__(self) -> None:
        values = vars(self)
        for name, check in _CHECKS.items():
            values[name] = check(name, values[name])

    @property
    def devices(self) -> int:
        """The number of devices that the plan needs."""
        return self.data * self.context * self.tensor * self.stages

    @property
    def axes(self) -> AxisSizes:
        """A stage's mesh. Raises `Error` if `shard_group` or `expert` does not divide its part."""
        return axis_sizes(self.data, self.tensor, self.context, self.shard_group, self.expert)


SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))


def schedule_of(plan: Settings, count: int) -> schedules.Schedule:
    """A plan's schedule, checked, for the first `count` of its micro-batches."""
    given = plan.schedule
    if isinstance(given, str):
        return _built(given, plan.stages, count, plan.chunks)
    for name in ("stages", "chunks", "microbatches"):
        if getattr(given, name) != getattr(plan, name):
            raise Error(
                f"The schedule is for {name}={getattr(given, name)}, and the plan has "
                f"{name}={getattr(plan, name)}. Build it for the plan's, or leave {name} unpinned."
            )
    schedules.validate(given)
    return given.first(count)


_built = functools.lru_cache(maxsize=64)(schedules.build)


def settings_by_name(holder: object) -> dict[str, Any]:
    """The attributes of `holder` that are settings."""
    return {name: getattr(holder, name) for name in SETTINGS}


def check_setting(name: str, value: object) -> Any:
    """One of a plan's settings, checked by itself and in its standard type."""
    return _CHECKS[name](name, value)


def _count(name: str, value: object) -> int:
    return value if type(value) is int and value > 0 else whole_number(name, value)


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else _count(name, value)


def _choice(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {listing(CHOICES[name])}, not {value!r}.")
    if value not in CHOICES[name]:
        raise Error(f"{name}={value!r} is unknown. Use one of {listing(CHOICES[name])}.")
    return value


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def _schedule(name: str, value: object) -> str | Schedule:
    if not isinstance(value, (str, Schedule)):
        raise TypeError(f"{name} must be a name or a mw.schedules.Schedule, not {value!r}.")
    return value


def _cuts(name: str, value: object) -> tuple[str, ...]:
    cuts = [value] if isinstance(value, str) else value
    if not isinstance(cuts, (tuple, Sequence)) or not all(isinstance(cut, str) for cut in cuts):
        raise TypeError(f"{name} must be a list of paths such as ['blocks/6'], not {value!r}.")
    return tuple(cuts)


def _layouts(name: str, value: Any) -> LayoutMap:
    return LayoutMap.of(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(SETTINGS, _count),
    **dict.fromkeys(CHOICES, _choice),
    **dict.fromkeys(("shard_group", "remat_layers"), _optional_count),
    "regather": _switch,
    "sequence_parallel": _switch,
    "fuse": _switch,
    "schedule": _schedule,
    "cuts": _cuts,
    "layouts": _layouts,
}
