"""Safetensors files: the header's length in 8 bytes, a JSON header, then each tensor's bytes.

The safetensors package copies each tensor that it reads into NumPy, and writes a file only from
tensors that are all in memory. Here reading is a memory map, and writing takes one at a time.
"""

import json
import math
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.errors import Error
from meshwright.parsing import parse

_DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("float64"),
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype(jnp.bfloat16),
    "I64": np.dtype("int64"),
    "I32": np.dtype("int32"),
    "I8": np.dtype("int8"),
    "U8": np.dtype("uint8"),
    "BOOL": np.dtype("bool"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000


def read(path: Path) -> dict[str, np.ndarray]:
    """A read-only view of each tensor in a file. Nothing but the header is read yet."""
    try:
        with path.open("rb") as file:
            return _views(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(f"'{path}' cannot be read: {error.strerror}. Fetch it again.") from None
    except Error as error:
        raise Error(f"'{path}' {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise Error(f"'{path}' is damaged, or is no safetensors file. Fetch it again.") from None


def metadata(path: Path) -> dict[str, str]:
    """The notes in the header of a file that `read` accepts."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return dict(header.get("__metadata__") or {})


def write(
    path: Path,
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    fetch: Callable[[str], np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """Write tensors of these shapes and types, asking `fetch` for one at a time by name."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    names, end = in_file_order(shapes), 0
    for name in names:
        start, end = end, end + nbytes(shapes[name])
        code, shape = _CODES[shapes[name].dtype], shapes[name].shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            file.write(np.ascontiguousarray(fetch(name), shapes[name].dtype).view(np.uint8).data)


def in_file_order(shapes: Mapping[str, jax.ShapeDtypeStruct]) -> list[str]:
    """The names with the widest types first, so that every tensor is aligned."""
    return sorted(shapes, key=lambda name: -shapes[name].dtype.itemsize)


def nbytes(shape: jax.ShapeDtypeStruct) -> int:
    """The bytes of a tensor."""
    return int(shape.size * shape.dtype.itemsize)


def _views(data: mmap.mmap) -> dict[str, np.ndarray]:
    if data[:23] == b"version https://git-lfs":
        raise Error("is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    base = 8 + int.from_bytes(data[:8], "little")
    if base > min(len(data), _LONGEST_HEADER):
        raise ValueError
    header, views, reached = parse(json.loads, data[8:base]), {}, 0
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise Error(
                f"holds {name!r} in the type {entry['dtype']!r}, which is not implemented. "
                "Use the model's weights in 16 or 32 bits."
            )
        dtype, (start, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        count = math.prod(entry["shape"])
        if start != reached or count < 0 or end - start != count * dtype.itemsize:
            raise ValueError
        if base + end > len(data):
            raise Error(f"is cut short, in the tensor {name!r}. Fetch it again.")
        views[name] = np.frombuffer(data, dtype, count, base + start).reshape(entry["shape"])
        reached = end
    return views
