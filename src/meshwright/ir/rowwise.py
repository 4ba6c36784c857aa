"""`mw.rowwise`: a user's promise that a function treats each row by itself."""

import functools
import itertools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_SCOPE = "meshwright_rowwise_"
_numbers = itertools.count()


def rowwise(fn: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """`fn`, with your promise that each row of its results depends on no other row of the batch.

    Wrap a kernel of your own in it, with its `custom_vjp`, to keep micro-batches and data
    parallelism exact. `fn` is traced again for the rows that a device runs. Arguments without rows,
    such as weights, reach it whole. Outside a task it changes nothing.

    >>> import numpy as np
    >>> @rowwise
    ... def ranks(x):
    ...     return jax.pure_callback(np.argsort, jax.ShapeDtypeStruct(x.shape, "int32"), x)
    >>> ranks(np.array([[5, 3, 4], [0, 2, 1]])).tolist()
    [[1, 2, 0], [0, 2, 1]]
    """
    if not callable(fn):
        raise TypeError(
            f"rowwise takes a function, not {type(fn).__name__}. Write rowwise(kernel)(x)."
        )

    @functools.wraps(fn, updated=())
    def marked(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with jax.named_scope(f"{_SCOPE}{next(_numbers)}"):
            return fn(*args, **kwargs)

    return marked


def vouching_call(eqn: JaxprEqn) -> str | None:
    """The outermost call of a `rowwise` function that made an equation, if there is one."""
    for entry in eqn.source_info.name_stack.stack:
        if entry.name.startswith(_SCOPE):
            return str(entry.name)
    return None
