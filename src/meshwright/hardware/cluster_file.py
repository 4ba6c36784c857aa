"""A cluster's description, read from TOML."""

import dataclasses
import functools
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshwright.errors import Error, nearest
from meshwright.hardware import presets, units
from meshwright.hardware.presets import Hardware, Link, Speeds
from meshwright.limits import MOST_DEVICES
from meshwright.parsing import parse

# A file without a preset that has more devices than this must say how many share a host.
_USUAL_HOST = 8
_MAX_BYTES = 100_000
# tomllib takes time and memory quadratic in the parts of a dotted key, which is on one line.
_MAX_LINE = 2_000


def read(path: Path) -> tuple[Hardware, int]:
    """The hardware that a file describes, and the number of devices."""
    try:
        given = {key: _READERS[key](key, value) for key, value in _settings(path).items()}
        return _hardware({"name": path.stem} | given), given["devices"]
    except Error as error:
        raise Error(f"Cluster file '{path}': {error}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        # tomllib refuses the byte-order marks and UTF-16 of editors, and a web page's hard spaces.
        lines = raw[:_MAX_BYTES].decode(json.detect_encoding(raw)).splitlines()
    except OSError as error:
        raise Error(f"{error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise Error("it is not UTF-8 text. Save it as UTF-8.") from None
    if len(raw) > _MAX_BYTES or any(len(line) > _MAX_LINE for line in lines):
        raise Error(
            f"it is too large or too deeply nested. The limits are {_MAX_BYTES:,} bytes, and "
            f"{_MAX_LINE:,} characters in a line. Give a file of a few settings."
        )
    return "\n".join(lines).replace("\ufeff", "").replace("\xa0", " ")


def _settings(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        table = parse(tomllib.loads, text)
    except ValueError as error:
        raise Error(
            f"{error}. Write TOML, with each key once and with straight quotes around text "
            'and units: memory = "80 GB".'
        ) from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and (value or key in ("link", "network")):
            settings |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            settings[key] = value
    for key in settings:
        if key not in _READERS:
            table_name, _, inner = key.rpartition(".")
            hint = f"Move {inner!r} above [{table_name}], to the top level."
            if inner not in _READERS:
                hint = f"The nearest are {nearest(key.lower(), _READERS)}."
            raise Error(f"unknown key {key!r}. {hint}")
    return settings


def _hardware(given: dict[str, Any]) -> Hardware:
    def need(key: str, default: Any = None) -> Any:
        if key not in given and default is None:
            unless = "" if key == "devices" else ', or start from a preset: preset = "a100"'
            raise Error(f"the key '{key}' is missing. Add it{unless}.")
        return given.get(key, default)

    devices = need("devices")
    if "preset" in given:
        base = presets.preset(given["preset"])
        given = _of_preset(base, given) | given | {"preset": base.name}
    one_host = devices <= _USUAL_HOST and "network.bandwidth" not in given
    host = need("host_devices", devices if one_host else None)
    memory, flops, bandwidth = need("memory"), need("flops"), need("memory_bandwidth")

    def link(name: str, used: bool, latency: float) -> Link:
        rate = need(f"{name}.bandwidth", None if used else bandwidth)
        return Link(rate, need(f"{name}.latency", latency), need(f"{name}.count", 1))

    platform = need("platform", "gpu")
    speeds = Speeds(
        flops=flops,
        float32_flops=need("float32_flops", flops / 2 if platform == "gpu" else flops),
        memory_bandwidth=bandwidth,
        link=link("link", min(host, devices) > 1, presets.LINK_LATENCY),
        network=link("network", devices > host, presets.NETWORK_LATENCY),
        dispatch=need("dispatch", presets.DISPATCH_SECONDS),
        sustained=need("sustained", presets.SUSTAINED),
    )
    origin, reserve = given.get("preset"), need("reserve", presets.reserve_for(platform))
    return Hardware(given["name"], platform, round(memory), host, speeds, origin, reserve)


def _of_preset(base: Hardware, given: dict[str, Any]) -> dict[str, Any]:
    speeds, own = dataclasses.asdict(base.speeds), dict(vars(base))
    links = {f"{n}.{key}": value for n in ("link", "network") for key, value in speeds[n].items()}
    speeds["float32_flops"] *= given.get("flops", speeds["flops"]) / speeds["flops"]
    if given.get("memory", base.memory) != base.memory:
        del own["reserve"]
    return own | speeds | links


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise Error(f"{key} = {value!r} is not a name. Write one in quotes.")
    return value.strip()


def _platform(key: str, value: object) -> str:
    if (platform := _text(key, value).lower()) not in ("cpu", "gpu", "tpu"):
        raise Error(f'{key} = {value!r} is unknown. Use "cpu", "gpu" or "tpu".')
    return platform


def _count(key: str, value: object) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not digits.isdecimal() or int(digits) < 1:
        raise Error(f"{key} = {value!r} is not a count. Use a whole number, 1 or more.")
    if int(digits) > MOST_DEVICES:
        raise Error(f"{key} = {value!r} is too large. The limit is {MOST_DEVICES:,}.")
    return int(digits)


def _sustained(key: str, value: object) -> float:
    if not (share := units.share(key, value)):
        raise Error(f"{key} = {value!r} leaves no speed. Use a share above 0, such as 0.8.")
    return share


def _in(dimension: units.Dimension) -> Callable[[str, object], float]:
    return functools.partial(units.quantity, dimension=dimension)


_READERS: dict[str, Callable[[str, object], Any]] = {
    "name": _text,
    "preset": _text,
    "platform": _platform,
    "devices": _count,
    "host_devices": _count,
    "memory": _in(units.BYTES),
    "flops": _in(units.FLOPS),
    "float32_flops": _in(units.FLOPS),
    "memory_bandwidth": _in(units.BANDWIDTH),
    "dispatch": _in(units.SECONDS),
    "reserve": units.share,
    "sustained": _sustained,
    "link.bandwidth": _in(units.BANDWIDTH),
    "link.latency": _in(units.SECONDS),
    "link.count": _count,
    "network.bandwidth": _in(units.BANDWIDTH),
    "network.latency": _in(units.SECONDS),
}
