"""The plain one-device computation that `verify` trusts.

It calls the user's loss under `jax.value_and_grad`, and uses nothing from the graph, the planner or
the runtime. Under a `compute_dtype` it rounds the weights and each matmul's operands and result,
and nothing else, so labels, targets and masks reach the loss as they are.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from meshwright.frontends.attention import plain_attention
from meshwright.frontends.base import Arrays, Frame
from meshwright.sharding.batches import BatchShape
from meshwright.task import Task

# The loss scale for float16 starts as high as that type allows, and is halved until all is finite.
_SCALES = tuple(2.0**power for power in range(15, -1, -1))
# The loss, and the state after it.
_Outcome = tuple[jax.Array, dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Oracle:
    task: Task
    frame: Frame
    parameters: frozenset[str]
    """The variables that a `compute_dtype` rounds."""
    trained: Sequence[str]
    training: bool
    overwritten: frozenset[str]
    """The parameters whose "gradient" is their next value: the largest over micro-batches."""

    def __call__(
        self,
        arrays: Arrays,
        shape: BatchShape,
        leaves: Sequence[jax.Array | np.ndarray],
        microbatches: int,
    ) -> tuple[float, dict[str, jax.Array]]:
        """The first step's loss and gradients, as the row-weighted mean over micro-batches."""
        weights = {path: arrays[path] for path in self.trained}
        rest = {path: array for path, array in arrays.items() if path not in weights}
        loss, gradients = 0.0, dict.fromkeys(weights, jnp.asarray(0.0))
        for i in range(min(microbatches, shape.rows)):
            part = [
                array
                if leaf.row_axis is None
                else array[(slice(None),) * leaf.row_axis + (slice(i, None, microbatches),)]
                for leaf, array in zip(shape.leaves, leaves, strict=True)
            ]
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.task.seed), 0), i)
            share = len(range(i, shape.rows, microbatches)) / shape.rows
            value, rest, found = self._gradient(share, weights, rest, shape.unflatten(part), key)
            loss += share * float(value)
            for path, new in found.items():
                join = jnp.maximum if path in self.overwritten else jnp.add
                gradients[path] = join(gradients[path], new)
        return loss, gradients

    @plain_attention()
    def _gradient(self, *args: Any) -> tuple[jax.Array, dict[str, jax.Array], dict[str, jax.Array]]:
        jaxpr = self._step.trace(1.0, *args).jaxpr
        halves = any(getattr(v.aval, "dtype", None) == np.float16 for v in _variables(jaxpr))
        for scale in _SCALES if halves else (1.0,):
            value, state, gradients = self._step(scale, *args)
            if all(jnp.isfinite(gradient).all() for gradient in gradients.values()):
                break
        return value, state, gradients

    @functools.cached_property
    def _step(self) -> jax.stages.Wrapped:
        def step(scale: jax.Array, share: float, weights: Arrays, *args: Any) -> tuple[Any, ...]:
            value, pull, state = jax.vjp(lambda w: self._loss(w, *args), weights, has_aux=True)
            (scaled,) = pull(jnp.asarray(scale * share, value.dtype))
            found = {p: x if p in self.overwritten else x / scale for p, x in scaled.items()}
            return value, state, found

        return jax.jit(step)

    def _loss(self, weights: Arrays, rest: Arrays, batch: Any, key: jax.Array) -> _Outcome:
        dtype = self.task.compute_dtype
        if dtype is None:
            return self._call(weights, rest, batch, key)

        def run(weights_type: np.dtype[Any], data_type: np.dtype[Any]) -> _Outcome:
            def cast(path: str, array: jax.Array) -> jax.Array:
                table = path not in weights and array.ndim < 2
                if path not in self.parameters or table or not _is_float(array):
                    return array
                return array.astype(dtype).astype(weights_type)

            call = functools.partial(self._call, cast=cast)
            data = jax.tree.map(lambda x: x.astype(data_type) if _is_float(x) else x, batch)
            return _with_narrow_matmuls(call, dtype, weights, rest, data, key)

        # Some losses work only in 16 bits, as with a loop that carries them.
        wide = jnp.promote_types(dtype, np.float32)
        for weights_type in (wide, dtype):
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                return run(weights_type, wide)
        return run(dtype, dtype)

    def _call(
        self,
        weights: Arrays,
        rest: Arrays,
        batch: Any,
        key: jax.Array,
        cast: Callable[[str, jax.Array], jax.Array] = lambda path, array: array,
    ) -> _Outcome:
        arrays = {path: cast(path, array) for path, array in {**weights, **rest}.items()}
        parameters = inspect.signature(self.task.loss).parameters
        extras = {
            n: v for n, v in {"key": key, "training": self.training}.items() if n in parameters
        }
        result, after = self.frame.call(
            arrays, lambda m: self.task.loss(m, batch, **extras), self.training, self.trained
        )
        state = {p: a if p in self.parameters else after.get(p, a) for p, a in rest.items()}
        return jnp.asarray(result[0] if isinstance(result, tuple | list) else result), state


def _with_narrow_matmuls(fn: Callable[..., _Outcome], dtype: np.dtype[Any], *args: Any) -> _Outcome:
    """`fn(*args)`, with its matmuls and convolutions in `dtype`, but for the precise ones."""
    with jax.default_matmul_precision(None) if dtype.itemsize < 4 else contextlib.nullcontext():
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    results = _evaluate(jaxpr, dtype, *jax.tree.leaves(args))
    outcome: _Outcome = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return outcome


def _evaluate(closed: Any, dtype: np.dtype[Any], *args: jax.Array) -> list[jax.Array]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", None) or ()
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    def rewritten(body: Any) -> Any:
        return jax.make_jaxpr(functools.partial(_evaluate, body, dtype))(*body.in_avals)

    for eqn in jaxpr.eqns:
        name, params, inputs = eqn.primitive.name, dict(eqn.params), list(map(read, eqn.invars))
        if name in ("jit", "remat2"):
            results = _evaluate(params["jaxpr"], dtype, *inputs)
        elif _is_matmul(eqn):
            narrow = (jnp.asarray(x, dtype) for x in inputs)
            product = eqn.primitive.bind(*narrow, **{**params, "preferred_element_type": None})
            results = [product.astype(eqn.outvars[0].aval.dtype)]
        else:
            if name == "scan":
                params["jaxpr"] = rewritten(params["jaxpr"])
            elif name == "cond":
                params["branches"] = tuple(map(rewritten, params["branches"]))
            elif name in ("dot_general", "conv_general_dilated"):
                params["precision"] = (lax.Precision.HIGHEST,) * 2
            elif name.startswith("custom_"):  # Its rule may index a constant by a tracer.
                inputs = list(map(jnp.asarray, inputs))
            found = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
            results = found if eqn.primitive.multiple_results else [found]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_matmul(eqn: core.JaxprEqn) -> bool:
    """Whether it is a convolution or a matmul, and asks for no precision."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return False
    left, right = avals = [typing.cast(jax.core.ShapedArray, atom.aval) for atom in eqn.invars]
    if not all(map(_is_float, avals)) or eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2:
        return False
    if eqn.primitive.name == "conv_general_dilated":
        return True
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    terms = math.prod(left.shape[dim] for dim in summed)
    return terms > 1 and min(left.ndim, right.ndim) > len(summed) + len(batch)


def _variables(closed: Any) -> Iterator[core.Var]:
    """Every result of an equation, in nested jaxprs too."""
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        yield from eqn.outvars
        for inner in jax.tree.leaves(list(eqn.params.values())):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _variables(inner)


def _is_float(array: jax.Array | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))
