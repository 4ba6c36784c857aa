"""Graphs that show how data flows through operations that only JAX itself can run."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from meshwright.ir.graph import Graph, Op
from meshwright.ir.libraries import is_internal
from meshwright.ir.trace import flatten, trace


def custom_call(op: Op) -> Graph | None:
    """A rule that cannot be traced may do anything, unless it is known to be a true derivative."""
    return flatten(op.params["call_jaxpr"], differentiable=True) if is_internal(op.source) else None


def batched_while(op: Op) -> Graph:
    """Under `vmap`, each element keeps its value once its own test has failed."""
    test, step = (jaxpr_as_fun(op.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    first = op.params["cond_nconsts"]
    consts = first + op.params["body_nconsts"]

    def loop(*args: jax.Array) -> list[jax.Array]:
        def masked(old: list[jax.Array]) -> list[jax.Array]:
            (going,), new = test(*args[:first], *old), step(*args[first:consts], *old)
            masks = (lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in old)
            return list(map(lax.select, masks, new, old))

        return lax.while_loop(lambda _: jnp.asarray(True), masked, list(args[consts:]))

    return trace(loop, op.inputs)
