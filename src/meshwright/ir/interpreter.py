"""A graph's `eval_jaxpr`: runs it with JAX's own operations, so `jit` and `grad` apply."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.frontends.base import is_inexact
from meshwright.ir.experts import EXPERTS, on_every_token
from meshwright.ir.graph import Graph, Op, Value, unique
from meshwright.ir.trace import CUSTOM_CALLS, bind

Apply = Callable[[Op, Sequence[Any]], Sequence[Any]]
Env = dict[Value, Any]

# A constant with more elements than this is passed to a program, and never compiled into it.
_LARGE = 256


def apply(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Run one operation that has no bodies, as it was traced."""
    if op.name in CUSTOM_CALLS:  # Its rule is Python that may index a constant by a tracer.
        with jax.ensure_compile_time_eval():
            args = [arg if isinstance(arg, jax.Array) else jnp.asarray(arg) for arg in args]
    return bind(op.primitive, op.params, args)


def large_constants(graphs: Iterable[Graph]) -> dict[int, Value]:
    """The constants to pass as arguments, by the key that `Interpreter.constants` uses."""
    return {id(v.data): v for graph in graphs for v in graph.constants() if v.size > _LARGE}


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs graphs. `apply` may replace any operation with one that has the same result."""

    apply: Apply = apply
    constants: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    gradient: Callable[[Value, Any], Any] | None = None
    """Amends each gradient that a custom derivative gives, given the value that it is for."""
    place: Any = None
    """The traced values that `apply` and `gradient` read."""
    at: Callable[[Any], "Interpreter"] | None = None
    """Makes such an interpreter for another `place`."""
    ordered: Collection[Value] = ()
    """A checkpoint's backward pass gives the gradients of these before the next one starts."""

    def __call__(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        env = dict(zip(graph.inputs, args, strict=True))
        self._run(graph.ops, env, 0)
        return [self._read(env, value) for value in graph.outputs]

    def function(self, graph: Graph) -> Callable[..., list[Any]]:
        """`graph` as a function of its inputs."""
        return lambda *args: self(graph, args)

    def _read(self, env: Env, value: Value) -> Any:
        return self.constants.get(id(value.data), value.data) if value.constant else env[value]

    def _run(self, ops: Iterable[Op], env: Env, depth: int) -> None:
        for scopes, group in itertools.groupby(ops, lambda op: op.scopes[depth : depth + 1]):
            if scopes:
                self._checkpoint(list(group), env, depth)
                continue
            for op in group:
                args = [self._read(env, value) for value in op.inputs]
                nested = (
                    _NESTED.get(op.name, _call)
                    if op.bodies and "dispatch" not in op.params
                    else None
                )
                results = nested(self, op, args) if nested else self.apply(op, args)
                env.update(zip(op.outputs, results, strict=True))

    def _checkpoint(self, ops: Sequence[Op], env: Env, depth: int) -> None:
        inputs = [value for value in unique(v for op in ops for v in op.inputs) if value in env]
        outputs = [value for op in ops for value in op.outputs]

        def region(*args: Any) -> list[Any]:
            inner = dict(zip(inputs, args, strict=True))
            self._run(ops, inner, depth + 1)
            return [inner[value] for value in outputs]

        scope = ops[0].scopes[depth]
        rematted = jax.checkpoint(region, policy=scope.policy, prevent_cse=scope.prevent_cse)
        args = {value: env[value] for value in inputs}
        tied = [value for value in inputs if value in self.ordered]
        if scope.prevent_cse and len(tied) > 1:
            args.update(zip(tied, _together([args[value] for value in tied]), strict=True))
        env.update(zip(outputs, rematted(*args.values()), strict=True))


@jax.custom_vjp
def _together(arrays: list[Any]) -> list[Any]:
    return arrays


_together.defvjp(lambda x: (x, None), lambda _, gradients: (lax.optimization_barrier(gradients),))


def _call(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    return run(op.bodies[0], args)


def _scan(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    consts, count = op.params["consts"], op.params["carry"]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(op.bodies[0], [*args[:consts], *carry, *sliced])
        return results[:count], results[count:]

    if op.params.get("written_out"):
        return _written_out(step, args[consts : consts + count], args[consts + count :], op)
    options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(
        step, args[consts : consts + count], args[consts + count :], **options
    )
    return [*carry, *stacked]


def _written_out(
    step: Callable[..., Any], carry: list[Any], stacked: list[Any], op: Op
) -> list[Any]:
    """A scan with a copy of its body for each step."""
    slices, steps = [jnp.unstack(array) for array in stacked], range(op.params["length"])
    results = {}
    for i in reversed(steps) if op.params["reverse"] else steps:
        carry, results[i] = step(carry, [each[i] for each in slices])
    return [*carry, *map(jnp.stack, zip(*(results[i] for i in steps), strict=True))]


def _cond(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    return list(lax.switch(args[0], [run.function(body) for body in op.bodies], *args[1:]))


def _while(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    consts = args[: op.params["consts"]]
    return lax.while_loop(
        lambda carry: run(op.bodies[0], [*consts, *carry])[0],
        lambda carry: run(op.bodies[1], [*consts, *carry]),
        args[len(consts) :],
    )


def _custom(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    """JAX traces the rules after a loop around them has ended, so they may close over no tracer."""
    primal, forward, backward = op.bodies
    count = len(op.outputs)
    keys = [key for key in large_constants(op.bodies) if key in run.constants]

    def given(context: Any) -> Interpreter:
        place, constants = context
        moved = run.at(place) if run.at else run
        return dataclasses.replace(moved, constants=dict(zip(keys, constants, strict=True)))

    def push(context: Any, *args: Any) -> tuple[list[Any], Any]:
        results = given(context)(forward, args)
        return results[:count], (context, results[count:])

    def pull(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        run, residuals = given(saved[0]), saved[1]
        floats = [c for c, value in zip(cotangents, op.outputs, strict=True) if is_inexact(value)]
        gradients = dict(zip(op.params["wrt"], run(backward, [*residuals, *floats]), strict=True))
        if run.gradient is not None and op.params["vjp"]:
            gradients = {i: run.gradient(op.inputs[i], g) for i, g in gradients.items()}
        return None, *(gradients.get(i) for i in range(len(op.inputs)))

    function = jax.custom_vjp(lambda context, *args: given(context)(primal, args))
    function.defvjp(push, pull)
    return list(function((run.place, [run.constants[key] for key in keys]), *args))


def _recompute(run: Interpreter, op: Op, args: list[Any]) -> list[Any]:
    # Without the barrier XLA would merge the recomputation with the forward pass again.
    return run(op.bodies[0], lax.optimization_barrier(args) if op.params["prevent_cse"] else args)


_NESTED: dict[str, Callable[[Interpreter, Op, list[Any]], list[Any]]] = {
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "custom": _custom,
    "recompute": _recompute,
    EXPERTS: on_every_token,
}
