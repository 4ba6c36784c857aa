"""Validating the pins, the settings that the user fixed, before anything is traced."""

import math
from collections.abc import Mapping
from typing import Any

from meshwright import schedules
from meshwright.errors import Error, nearest, whole_number
from meshwright.plans.settings import SETTINGS, check_setting
from meshwright.sharding.axes import axis_sizes

DEGREES = ("data", "context", "tensor", "stages")


class _UnknownPinError(Error, TypeError):
    """Bad input to us, and an unexpected keyword to Python."""


def read_pins(given: Mapping[str, Any], devices: int, rows: int) -> dict[str, Any]:
    """The pins as settings of a plan. `None` pins nothing."""
    pins = {}
    for name, value in given.items():
        if name not in (*SETTINGS, "microbatch_size"):
            choices = nearest(name, (*SETTINGS, "microbatch_size"))
            raise _UnknownPinError(f"'{name}' cannot be pinned. The nearest pins are {choices}.")
        if value is not None and name in SETTINGS:
            pins[name] = check_setting(name, value)
    if given.get("microbatch_size") is not None:
        size = whole_number("microbatch_size", given["microbatch_size"])
        count = pins.setdefault("microbatches", -(-rows // size))
        if count != -(-rows // size) and size != -(-rows // count):
            raise Error(
                f"microbatch_size={size} divides the example's {rows} rows into {-(-rows // size)} "
                f"micro-batches, not microbatches={count}. Pin only one of the two."
            )
    if pins.get("regather") and pins.setdefault("shard", "weights") != "weights":
        raise Error(f"regather=True needs shard='weights', not '{pins['shard']}'. Change either.")
    if pins.get("remat") == "none" and "remat_layers" in pins:
        raise Error("remat_layers needs remat='selective' or 'full', not 'none'. Change either.")
    _follow_pipeline_pins(pins, devices)
    if "data" in pins and "tensor" in pins:  # The other devices are stages.
        pins.setdefault("context", 1)
    _check_degrees({name: pins[name] for name in DEGREES if name in pins}, given, devices)
    if "data" in pins and "tensor" in pins:
        pins.setdefault("stages", devices // (pins["data"] * pins["context"] * pins["tensor"]))
    _check_groups(pins, devices)
    return pins


def _follow_pipeline_pins(pins: dict[str, Any], devices: int) -> None:
    """Add what a pinned schedule, cuts or chunks leave no choice about."""
    schedule = pins.get("schedule")
    if isinstance(schedule, schedules.Schedule):
        for name in ("stages", "chunks", "microbatches"):
            pins.setdefault(name, getattr(schedule, name))
    elif schedule is not None:
        built = schedules.build(schedule, 1, 1, pins.get("chunks"))
        if schedule != "interleaved":
            pins["chunks"] = built.chunks
    if "cuts" in pins:
        pieces = len(pins["cuts"]) + 1
        if "stages" not in pins:
            room = devices // math.prod(pins.get(name, 1) for name in DEGREES)
            fitting = pieces // pins["chunks"] if "chunks" in pins else math.gcd(pieces, room)
            pins["stages"] = max(fitting, 1)
        pins.setdefault("chunks", max(pieces // pins["stages"], 1))
    if pins.get("chunks", 1) > 1:
        pins.setdefault("schedule", "interleaved")


def _check_degrees(degrees: Mapping[str, int], given: Mapping[str, Any], devices: int) -> None:
    product, all_pinned = math.prod(degrees.values()), len(degrees) == len(DEGREES)
    if devices % product or (all_pinned and product != devices):
        shown = [name for name in DEGREES if name != "context" or given.get(name)]
        pinned = ", ".join(f"{name}={degrees[name]}" for name in shown if name in degrees)
        raise Error(
            f"{pinned} takes {'' if all_pinned else 'a multiple of '}{product} devices, and there "
            f"{'is' if devices == 1 else 'are'} {devices}.\nChoose {', '.join(shown[:-1])} and "
            f"stages whose product is {devices}, or plan for another mw.Cluster. To simulate "
            f"devices, call mw.initialize(cpu_devices={product}) first."
        )


def _check_groups(pins: Mapping[str, Any], devices: int) -> None:
    """`shard_group` and `expert` must divide the largest pool that the other pins leave."""
    context = pins.get("context", 1)
    pool = devices // (pins.get("tensor", 1) * pins.get("stages", 1))
    data = pins.get("data", pool // context)
    axis_sizes(data, 1, context, pins.get("shard_group"), pins.get("expert", 1))
