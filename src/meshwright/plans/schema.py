"""The schema of a plan's file, which pydantic checks, and its faults in our words."""

import inspect
import json
import math
from collections.abc import Sequence
from typing import Any

import pydantic

from meshwright.errors import Error, nearest
from meshwright.plans.estimate import Estimate, PieceTime
from meshwright.plans.report import Holding, Parameters, Report
from meshwright.plans.settings import Settings, settings_by_name
from meshwright.schedules import Schedule

# Of devices, and of the passes of a micro-batch through a piece in one step.
_MAX_COUNT = 2**20
_RECORDS = {
    "estimate": Estimate,
    "pieces": PieceTime,
    "variables": Holding,
    "parameters": Parameters,
}
_WANTED = {
    "int_type": "a whole number that is not negative",
    "string_type": "text",
    "bool_type": "true or false",
    "tuple_type": "a list",
    **dict.fromkeys(("float_type", "finite_number"), "a number that is finite and not negative"),
    **dict.fromkeys(("dict_type", "dataclass_type", "model_type"), "an object"),
}


class _Stored(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    """A setting has no default, which would turn a plan that lost a line into another plan."""

    data: int
    context: int
    tensor: int
    stages: int
    microbatches: int
    schedule: str | dict[str, Any]
    chunks: int
    shard: str
    regather: bool
    shard_group: int | None
    expert: int
    remat: str
    remat_layers: int | None
    sequence_parallel: bool
    fuse: bool
    cuts: tuple[str, ...]
    layouts: dict[str, tuple[str | tuple[str, ...] | None, ...]]
    fingerprint: str | None
    notes: tuple[str, ...] = ()
    estimate: Estimate | None = None
    parameters: Parameters | None = None
    variables: tuple[Holding, ...] = ()
    alternatives: tuple["_Stored", ...] = ()


def decode(data: dict[str, Any]) -> Report:
    """The report in a parsed file, less its version. Raises `Error` with the first fault."""
    try:
        # In strict mode pydantic makes tuples and dataclasses only from JSON text.
        return _report(_Stored.model_validate_json(json.dumps(data)))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise Error(_explain(fault["type"], fault["loc"], fault["msg"])) from None


def _report(stored: _Stored) -> Report:
    values = settings_by_name(stored)
    if isinstance(stored.schedule, dict):
        values["schedule"] = Schedule.from_json(stored.schedule)
    for names in (("data", "context", "tensor", "stages"), ("microbatches", "stages", "chunks")):
        if (count := math.prod(values[name] for name in names)) > _MAX_COUNT:
            raise Error(f"{' * '.join(names)} is {count:,}, and the limit is {_MAX_COUNT:,}.")
    settings = Settings(**values)
    _ = settings.axes
    for held in stored.variables:
        if max(held.stages, default=stored.stages) >= stored.stages:
            raise Error(f"It puts '{held.path}' on a stage that the plan lacks.")
    others = tuple(map(_report, stored.alternatives))
    return Report(
        settings,
        stored.notes,
        stored.estimate,
        stored.variables,
        others,
        stored.fingerprint,
        stored.parameters,
    )


def _explain(kind: str, location: Sequence[str | int], message: str) -> str:
    # In a union, the location ends with the option that was tried first.
    keys = [str(key) for key in location if (key, kind) != ("str", "string_type")]
    *outer, key = keys or [""]
    place = f"'{'/'.join(outer)}'" if outer else "It"
    if kind == "missing":
        return f"{place} lacks {key!r}."
    if kind in ("extra_forbidden", "unexpected_keyword_argument"):
        record = next((_RECORDS[name] for name in outer[::-1] if name in _RECORDS), _Stored)
        known = inspect.signature(record).parameters
        return f"{place} has the unknown key {key!r}. The nearest are {nearest(key, known)}."
    return f"'{'/'.join(keys)}' must be {_WANTED[kind]}." if kind in _WANTED else f"{message}."
