"""Recognising the inner workings of Equinox and its solvers, by the code that made an operation.

They reduce over a `vmap` to skip work or to raise an error, and never let that change a result.
"""

import itertools
import pathlib
from typing import Any

_SOLVERS = ("diffrax", "lineax", "optimistix")


def _modules(source: Any) -> list[str]:
    """The modules of these libraries that lie between JAX and the user's code."""
    frames = source.traceback.frames if source and source.traceback else ()
    paths = (pathlib.PurePath(frame.file_name).parts for frame in frames)
    names = ("jax", "equinox", *_SOLVERS)
    tails = (
        next(("/".join(path[i:]) for i in range(len(path))[::-1] if path[i] in names), None)
        for path in paths
        if path[-1:] != ("contextlib.py",)
    )
    return [tail for tail in itertools.takewhile(bool, tails) if tail]


def is_internal(source: Any) -> bool:
    """Whether one of them made the operation for its own ends, and not at the user's call."""
    own = ("equinox/internal/", "equinox/_errors.py", *(f"{name}/_" for name in _SOLVERS))
    return any(module.startswith(own) for module in _modules(source))


def equinox_name(name: str, source: Any) -> str:
    """The name of a callback or an `unvmap`: "raise_error" and "steer" if they are their own."""
    if name == "pure_callback":
        return "raise_error" if "equinox/_errors.py" in _modules(source) else name
    return "steer" if is_internal(source) else name
