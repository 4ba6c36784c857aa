"""`jax.jit` for a function that must be traced at every call.

A function given to `run` may read variables that it closes over, which `jax.jit` would read only
once. Run eagerly instead, `shard_map` compiles at every call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from meshwright.ir.compat import open_jaxpr


@dataclasses.dataclass(frozen=True)
class _Program:
    operations: Any
    jaxpr: Any = dataclasses.field(compare=False)


def retrace_and_run(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, compiled only if its operations differ from those of recent calls."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, constants = open_jaxpr(closed)
    results = _compiled(_Program(_operations(jaxpr), jaxpr))(constants, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.lru_cache(maxsize=64)
def _compiled(program: _Program) -> Any:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr))


def _operations(jaxpr: Any) -> Any:
    """A key that is equal for equal programs. A jitted function in one counts by identity."""
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Any:
        params = dict(eqn.params)
        if eqn.primitive.name == "shard_map":
            params["jaxpr"] = _operations(params["jaxpr"])
        return eqn.primitive, *params.items(), *map(name, (*eqn.invars, *eqn.outvars))

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
