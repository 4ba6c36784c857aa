"""A plan as JSON. docs/command-line.md describes the format."""

import dataclasses
import functools
import json
import math
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import PartitionSpec

from meshwright import disk
from meshwright.errors import Error, listing, nearest
from meshwright.parsing import parse
from meshwright.plans.plan import SETTINGS, Plan
from meshwright.schedules import Schedule

FORMAT = 1

_VERSION = "format_version"
# The keys that differ from their fields. Device ids mean nothing in another job, and whoever loads
# a plan has chosen all of it.
_KEYS = {
    "_fingerprint": "fingerprint",
    "_holdings": "variables",
    "_device_ids": None,
    "_pinned": None,
}
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_MAX_BYTES = 200_000_000
# Of devices, and of the passes of a micro-batch through a piece in one step.
_MAX_COUNT = 2**20
_hints = functools.cache(typing.get_type_hints)


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write a plan's file."""
    disk.write_text(path, _text(to_json(plan)) + "\n")


def load(path: str | os.PathLike[str]) -> Plan:
    """Read a plan's file, whichever Unicode encoding it was saved in."""
    source = f"Plan file '{path}'"
    try:
        file = Path(path).expanduser()
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_BYTES:,} bytes")
        data = parse(functools.partial(json.loads, object_pairs_hook=_once_each), file.read_bytes())
    except OSError as error:
        raise Error(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise _damaged(source, f"It is not valid JSON: {error}.") from None
    return from_json(data, source)


def to_json(plan: Plan) -> dict[str, Any]:
    """Plain data that `json.dumps` takes and `from_json` reads."""
    # The alternatives' tables of variables would be most of the file.
    others = [dataclasses.replace(other, _holdings=()) for other in plan.alternatives]
    return {_VERSION: FORMAT, **_encode(dataclasses.replace(plan, alternatives=others))}


def from_json(data: Any, source: str = "The saved plan") -> Plan:
    """The plan that `to_json` described. `source` starts the message if it is refused."""
    version = data.get(_VERSION) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(source, f"It needs a '{_VERSION}' of 1 or more, so it may be no plan.")
    if version > FORMAT:
        raise Error(
            f"{source} has format version {version}, and this Meshwright reads up to {FORMAT}. "
            "Upgrade Meshwright, or save the plan again with this version."
        )
    try:
        plan: Plan = _decode(Plan, {k: v for k, v in data.items() if k != _VERSION}, "")
        _check_counts(plan)
    except (Error, TypeError) as error:
        raise _damaged(source, str(error)) from None
    for held in plan._holdings:
        if max(held.stages, default=plan.stages) >= plan.stages:
            raise _damaged(source, f"It puts '{held.path}' on a stage that the plan lacks.")
    return plan


def _check_counts(plan: Plan) -> None:
    for names in (("data", "tensor", "stages"), ("microbatches", "stages", "chunks")):
        if (count := math.prod(getattr(plan, name) for name in names)) > _MAX_COUNT:
            raise Error(f"{' * '.join(names)} is {count:,}, and the limit is {_MAX_COUNT:,}.")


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


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    keyed = ((_KEYS.get(field.name, field.name), field) for field in dataclasses.fields(kind))
    return {key: field for key, field in keyed if key and field.init}


def _encode(value: Any) -> Any:
    if isinstance(value, Schedule):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {key: _encode(getattr(value, field.name)) for key, field in _fields(value).items()}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | PartitionSpec):
        return [_encode(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def _decode(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it. `where` is its place in the file."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        fitting = [option for option in inner if option is type(value)]
        fitting += [option for option in inner if option not in (*_NAMES, type(None))]
        return _decode([*fitting, *inner][0], value, where)
    if kind is Any or kind is type(None):
        return value
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)  # JSON has one type of number, and some tools write 2 as 2.0.
    if kind in _NAMES:
        _need(type(value) is kind or (kind, type(value)) == (float, int), _NAMES[kind], where)
        _need(kind in (str, bool) or 0 <= value < math.inf, "finite and not negative", where)
        return value
    if kind is Schedule:
        return Schedule.from_json(value)
    if kind is PartitionSpec:
        entries = _decode(list[list[str] | str | None], value, where)
        return PartitionSpec(*entries)
    if dataclasses.is_dataclass(kind):
        return _record(kind, value, where)
    if issubclass(origin, Mapping):
        _need(isinstance(value, dict), "an object", where)
        return {key: _decode(inner[1], item, f"{where}/{key}") for key, item in value.items()}
    _need(isinstance(value, list), "a list", where)
    return tuple(_decode(inner[0], item, f"{where}/{i}") for i, item in enumerate(value))


def _record(kind: Any, value: Any, where: str) -> Any:
    _need(isinstance(value, dict), "an object", where)
    fields, place = _fields(kind), f"'{where[1:]}'" if where else "It"
    for key in value.keys() - fields.keys():
        raise Error(f"{place} has the unknown key {key!r}. The nearest are {nearest(key, fields)}.")
    # A default would silently turn a plan that lost a line into another plan.
    needed = (*SETTINGS, "fingerprint") if kind is Plan else ()
    needed += tuple(k for k, f in fields.items() if f.default is f.default_factory)
    if missing := [key for key in needed if key not in value]:
        raise Error(f"{place} lacks {listing(missing)}.")
    named = ((key, fields[key].name) for key in value)
    return kind(**{n: _decode(_hints(kind)[n], value[k], f"{where}/{k}") for k, n in named})


def _need(holds: bool, wanted: str, where: str) -> None:
    if not holds:
        raise Error(f"'{where[1:]}' must be {wanted}.")
