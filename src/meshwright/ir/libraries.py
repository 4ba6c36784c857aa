"""Recognising the inner workings of JAX, Equinox and its solvers, by the code that made them.

Equinox reduces over a `vmap` to skip work or to raise an error, which never changes a result.
"""

import itertools
import pathlib
from typing import Any

import jax

from meshwright.ir.compat import open_jaxpr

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
    """Whether Equinox or a solver made the operation for its own ends, not at the user's call."""
    own = ("equinox/internal/", "equinox/_errors.py", *(f"{name}/_" for name in _SOLVERS))
    return any(module.startswith(own) for module in _modules(source))


def equinox_name(name: str, source: Any) -> str:
    """The name of a callback or an `unvmap`: "raise_error" and "steer" if they are their own."""
    if name == "pure_callback":
        return "raise_error" if "equinox/_errors.py" in _modules(source) else name
    return "steer" if is_internal(source) else name


def is_jax_softmax(body: Any) -> bool:
    """Whether a custom derivative's function is JAX's `softmax` or `logsumexp`.

    From JAX 0.12 on they have rules of their own, which give what their operations' rules do.
    """
    where = open_jaxpr(body)[0].debug_info
    in_jax = pathlib.Path(where.func_filename or "").is_relative_to(jax.__path__[0])
    return in_jax and where.func_name in ("_softmax", "_logsumexp_impl")
