"""Reading `--cluster`: a device and its counts, or a file."""

import re
from pathlib import Path

import meshwright as mw
from meshwright.errors import Error
from meshwright.limits import MOST_DEVICES, within

_SIZE = r"([0-9]+)(?:\s*[xX\u00d7]\s*([0-9]+))?"
_MOST_SIZES = 32


def clusters(text: str, memory: str | None, reserve: str | None) -> list["mw.Cluster"]:
    """The clusters that the flag names, from the smallest."""
    named = re.fullmatch(rf"\s*([^:/\\]+?|.+\.toml)\s*:(\s*{_SIZE}\s*(,\s*{_SIZE}\s*)*)", text)
    if named and not Path(text).is_file():
        sizes = {
            (int(each), int(count) if count else None)
            for each, count in re.findall(_SIZE, named[2])
        }
        within("The number of sizes in --cluster", len(sizes), _MOST_SIZES)
        found = {_cluster(named[1], *size, memory, reserve) for size in sizes}
        return sorted(found, key=lambda cluster: (cluster.devices, cluster.hosts))
    if text.lower().endswith(".toml") or Path(text).expanduser().is_file():
        return [mw.Cluster.load(Path(text).expanduser(), memory=memory, reserve=reserve)]
    raise Error(
        f"--cluster cannot read '{text}'. Give a device and a count, such as h100:512, several "
        "counts (h100:16,64,256), slices (tpu-v5p:256x2), or a TOML file."
    )


def _cluster(
    name: str, each: int, slices: int | None, memory: str | None, reserve: str | None
) -> "mw.Cluster":
    from meshwright.hardware import cluster_file

    kind = cluster_file.read(Path(name).expanduser())[0] if name.endswith(".toml") else name
    devices = within("The count of devices", each * (1 if slices is None else slices), MOST_DEVICES)
    if slices and (most := mw.Cluster(kind, each).host_devices) < each:
        raise Error(
            f"--cluster {name}:{each}x{slices} is {slices} hosts or slices of {each} devices, and "
            f"one has {most} at most. Write {name}:{devices}, or describe yours in a TOML file."
        )
    host = each if slices else None
    return mw.Cluster(kind, devices, memory=memory, host_devices=host, reserve=reserve)
