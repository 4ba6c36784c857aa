"""Cost annotations: functions that declare their own FLOPs or outputs in place of a trace."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import sympy
from jax.ad_checkpoint import checkpoint_name

from meshwright.cost.rules import Counter
from meshwright.cost.symbols import abstract
from meshwright.formulas import simplified
from meshwright.frontends.base import is_array, is_inexact
from meshwright.ir.graph import Op
from meshwright.ir.marks import PREFIX, Mark
from meshwright.spec import Spec

REPLACED, STAND_IN, UNTRACED = "replaced", "stand-in", "untraced"

# An operation can carry only text, and `jit` may keep it for as long as the process lives.
_formulas: dict[str, Any] = {}


def call_declared(
    fn: Callable[..., Any],
    args: Sequence[Any],
    flops: Callable[..., Any] | None,
    outputs: Callable[..., Any] | None,
) -> Any:
    """`fn(*args)` during an analysis, marked with what `flops` and `outputs` say of its inputs."""
    specs = jax.tree.map(lambda x: Spec(x.shape, x.dtype) if is_array(x) else x, tuple(args))
    traced = True
    with _scope(REPLACED) if flops else contextlib.nullcontext():
        try:
            result = fn(*args)
        except Exception:
            if outputs is None:
                raise
            result, traced = args, False  # This is what declared outputs are for.
    if outputs is not None:
        with _scope(STAND_IN), contextlib.nullcontext() if traced else _scope(UNTRACED):
            result = _stand_ins(outputs(*specs), result)
    if flops is None:
        return result
    figure, mark = _figure(flops(*specs)), Mark(REPLACED, "")

    def labelled(array: Any) -> Any:
        formula = figure / sympy.sympify(Spec(array.shape).size)
        _formulas[sympy.srepr(formula)] = formula
        return checkpoint_name(array, json.dumps([str(mark), sympy.srepr(formula)]))

    return jax.tree.map(lambda x: labelled(x) if is_array(x) and x.size != 0 else x, result)


def declaration(op: Op, count: Counter) -> tuple[str, Any] | None:
    """The call whose output an operation labels, and the FLOPs that were declared for it."""
    if op.name != "name" or not op.params["name"].startswith(f'["{PREFIX}'):
        return None
    call, formula = json.loads(op.params["name"])
    # The label holds FLOPs for each element, since `vmap` may have added dims since.
    return call, simplified(sympy.cancel(_formulas[formula] * count.size(op.outputs[0].shape)))


def _scope(kind: str) -> Any:
    return jax.named_scope(str(Mark(kind, "")))


def _figure(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | sympy.Expr):
        raise TypeError(f"flops must return a number or a formula of sizes, not {value!r}.")
    return sympy.nsimplify(value, rational=True)


def _stand_ins(specs: Any, sources: Any) -> Any:
    """Arrays of these shapes that depend on `sources`, so that gradients reach them."""
    arrays = [x for x in jax.tree.leaves(sources) if is_array(x)]
    link = sum((jnp.real(x).sum() if is_inexact(x) else x.sum() for x in arrays), jnp.zeros(()))

    def stand_in(spec: Any) -> Any:
        if not isinstance(spec, Spec):
            raise TypeError(f"outputs must return a Spec for each result, not {spec!r}.")
        like = abstract(spec)
        return jnp.broadcast_to(link.astype(like.dtype), like.shape)

    return jax.tree.map(stand_in, specs)
