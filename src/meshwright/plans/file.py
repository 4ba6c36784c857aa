"""A plan as JSON. docs/command-line.md describes the format."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import PartitionSpec

from meshwright.errors import Error
from meshwright.parsing import parse
from meshwright.plans.report import Report
from meshwright.plans.settings import settings_by_name
from meshwright.schedules import Schedule
from meshwright.storage import mirror, places

FORMAT = 2

_VERSION = "format_version"
_MAX_BYTES = 200_000_000


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write a plan's file."""
    places.write_text(path, _text(to_json(report)) + "\n")


def load(path: str | os.PathLike[str]) -> Report:
    """Read a plan's file, whichever Unicode encoding it was saved in."""
    from meshwright.plans.schema import decode  # Only reading needs pydantic.

    source = f"Plan file '{path}'"
    loads = functools.partial(
        json.loads, object_pairs_hook=_once_each, parse_int=_number, parse_float=_number
    )
    file = mirror.local(places.locate(path))
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES:,} bytes")
        data = parse(loads, file.read_bytes())
    except OSError as error:
        raise Error(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise _damaged(source, f"It is not valid JSON: {error}.") from None
    version = data.pop(_VERSION, None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(source, f"Its '{_VERSION}' must be a number from 1. It may be no plan.")
    if version > FORMAT:
        raise Error(
            f"{source} has format version {version}, and this Meshwright reads up to {FORMAT}. "
            "Upgrade Meshwright, or save the plan again with this version."
        )
    try:
        return decode(_migrated(data, version))
    except Error as error:
        raise _damaged(source, str(error)) from None


def to_json(report: Report) -> dict[str, Any]:
    """A plan's file, as plain data that `json.dumps` takes."""
    return {_VERSION: FORMAT, **_plain(report)}


def _migrated(data: Any, version: int) -> Any:
    """Format 1 lacks some settings. The schema finds any faults."""
    if version == FORMAT or not isinstance(data, dict):
        return data
    if isinstance(others := data.get("alternatives"), list):
        data = data | {"alternatives": [_migrated(other, version) for other in others]}
    added = {"fuse": True, "context": 1, "shard_group": None, "expert": 1, "remat_layers": None}
    return added | data


def _plain(value: Any) -> Any:
    if isinstance(value, Report):
        # Device ids mean nothing in another job, and whoever loads a plan has chosen all of it.
        value = settings_by_name(value.settings) | {
            "notes": value.notes,
            "estimate": value.estimate,
            # Their tables of variables would be most of the file.
            "alternatives": [dataclasses.replace(x, variables=()) for x in value.alternatives],
            "fingerprint": value.fingerprint,
            "parameters": value.parameters,
            "variables": value.variables,
        }
    if isinstance(value, Schedule):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | PartitionSpec):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def _number(text: str) -> float:
    """Some tools write 2 as 2.0. Nothing in a plan is negative, and the schema refuses a NaN."""
    value = float(text)
    return math.nan if value < 0 else int(value) if value.is_integer() else value


def _damaged(source: str, cause: str) -> Error:
    return Error(f"{source} is damaged. {cause}\nMend it, or save the plan again.")


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def _text(value: Any, indent: str = "") -> str:
    """JSON with a line for each setting, layout and variable, so that two plans can be compared."""
    inner = indent + "  "
    if isinstance(value, dict) and value and len(indent) < 4:
        lines = [f"{inner}{json.dumps(k)}: {_text(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and len(indent) == 2:
        return "[\n" + ",\n".join(inner + _text(v, inner) for v in value) + f"\n{indent}]"
    return json.dumps(value)
