"""Tracing a function or its VJP to a graph, with every nested `jit` and `checkpoint` inlined."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from meshwright.frontends.base import is_inexact
from meshwright.ir import compat
from meshwright.ir.graph import Graph, Op, Scope, Value, rename, substitute
from meshwright.ir.libraries import equinox_name, is_jax_softmax
from meshwright.ir.rowwise import vouching_call

Flat = Callable[..., Sequence[Any]]
Values = tuple[Value, ...]
Scopes = tuple[Scope, ...]
Env = dict[Any, Value]
Axes = Sequence[tuple[str, int]]
"""The manual mesh axes, with their sizes, of the `shard_map` under which a graph will run."""

_CALLS = {"jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "composite"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}


def trace(
    fn: Flat, inputs: Sequence[Any], *, differentiable: bool = False, axes: Axes = ()
) -> Graph:
    """Trace a function from arrays to a list of arrays. `inputs` need only shapes and types.

    A `differentiable` graph is a model's. It keeps custom derivatives, and drops sharding
    constraints, since a plan decides the layouts.
    """
    return flatten(_jaxpr(fn, inputs, axes), differentiable=differentiable)


def flatten(jaxpr: Any, *, differentiable: bool = False) -> Graph:
    """The graph of a jaxpr."""
    return _Flattener(differentiable, constraints=not differentiable).graph(jaxpr)


def differentiate(
    fn: Flat, inputs: Sequence[Any], wrt: Sequence[int], axes: Axes = ()
) -> tuple[Graph, Graph]:
    """The two passes of reverse-mode differentiation with respect to the inputs at `wrt`.

    The forward graph returns the outputs, then the residuals. The backward graph takes the
    residuals, then a cotangent for each floating-point output, and returns the gradients.
    """
    forward, backward = _vjp_jaxprs(fn, inputs, wrt, axes)
    return flatten(forward), flatten(backward)


def splice(fn: Flat, inputs: Sequence[Value], *, differentiable: bool = False) -> Graph:
    """Trace `fn` into operations that read these values of another graph."""
    graph = trace(fn, inputs, differentiable=differentiable)
    names = dict(zip(graph.inputs, inputs, strict=True))
    return Graph(tuple(inputs), tuple(substitute(graph.ops, names)), rename(graph.outputs, names))


def bind(primitive: Any, params: Any, args: Sequence[Any]) -> list[Any]:
    """Apply a primitive with the parameters that an equation recorded."""
    result = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def _jaxpr(fn: Flat, inputs: Sequence[Any], axes: Axes) -> Any:
    traced = jax.make_jaxpr(lambda *args: list(fn(*args)), axis_env=axes)
    return traced(*(Value.like(x).abstract for x in inputs))


def _vjp_jaxprs(
    fn: Flat, inputs: Sequence[Any], wrt: Sequence[int], axes: Axes = ()
) -> tuple[Any, Any]:
    seen: dict[str, Any] = {}

    def forward(*args: Any) -> list[Any]:
        def partial(*varied: Any) -> tuple[list[Any], Sequence[Any]]:
            given = dict(zip(wrt, varied, strict=True))
            outputs = fn(*(given.get(i, arg) for i, arg in enumerate(args)))
            return [x for x in outputs if is_inexact(jax.typeof(x))], outputs

        floats, pull, outputs = jax.vjp(partial, *(args[i] for i in wrt), has_aux=True)
        residuals, seen["pull"] = jax.tree.flatten(pull)
        seen["inputs"] = [jax.typeof(x) for x in (*residuals, *floats)]
        return [*outputs, *residuals]

    def backward(*args: Any) -> Sequence[Any]:
        count = seen["pull"].num_leaves
        return list(seen["pull"].unflatten(args[:count])(list(args[count:])))

    return _jaxpr(forward, inputs, axes), _jaxpr(backward, seen["inputs"], axes)


class _Flattener:
    def __init__(self, differentiable: bool, *, constraints: bool) -> None:
        self._differentiable, self._constraints = differentiable, constraints
        self._calls: list[Any] = []
        # JAX shares the jaxpr of a function that is called many times, so trace its rule once.
        self._derivatives: dict[tuple[int, tuple[int, ...]], tuple[Any, Any] | None] = {}

    def graph(self, jaxpr: Any) -> Graph:
        inputs = tuple(Value.like(var.aval) for var in compat.open_jaxpr(jaxpr)[0].invars)
        ops: list[Op] = []
        outputs = self._inline(jaxpr, inputs, (), ops)
        return Graph(inputs, tuple(ops), outputs)

    def _inline(self, closed: Any, inputs: Values, scopes: Scopes, ops: list[Op]) -> Values:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = {v: Value.like(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        env.update(zip(jaxpr.invars, inputs, strict=True))
        for call, eqns in itertools.groupby(jaxpr.eqns, vouching_call):
            if call is None:
                self._equations(eqns, env, scopes, ops)
            else:
                ops.append(self._rowwise(list(eqns), jaxpr, env, scopes))
        return _read(env, jaxpr.outvars)

    def _equations(self, eqns: Iterable[Any], env: Env, scopes: Scopes, ops: list[Op]) -> None:
        for eqn in eqns:
            self._calls.append(eqn.source_info)
            results = self._equation(eqn, _read(env, eqn.invars), scopes, ops)
            self._calls.pop()
            env.update(zip(eqn.outvars, results, strict=True))

    def _rowwise(self, eqns: Sequence[Any], jaxpr: Any, env: Env, scopes: Scopes) -> Op:
        """One operation for the equations of a call. Its order of inputs holds for any rows."""
        own = set(map(id, eqns))
        read = {id(var) for eqn in eqns for var in eqn.invars}
        later = {id(var) for eqn in jaxpr.eqns if id(eqn) not in own for var in eqn.invars}
        later.update(map(id, jaxpr.outvars))
        taken = [var for var, value in env.items() if id(var) in read and not value.constant]
        made = [var for eqn in eqns for var in eqn.outvars if id(var) in later]
        inner, ops = env | {var: Value.like(env[var]) for var in taken}, list[Op]()
        self._equations(eqns, inner, (), ops)
        env.update({var: Value.like(var.aval) for var in made})
        body = Graph(_read(inner, taken), tuple(ops), _read(inner, made))
        origin = (eqns[0].source_info, _effect(eqns), (*self._calls, eqns[0].source_info))
        return Op(
            "rowwise", _read(env, taken), _read(env, made), {}, None, (body,), scopes, *origin
        )

    def _equation(self, eqn: Any, inputs: Values, scopes: Scopes, ops: list[Op]) -> Values:
        name, params = eqn.primitive.name, eqn.params
        if name == "sharding_constraint" and not self._constraints:
            return inputs
        if name in ("remat2", "checkpoint") and not params["differentiated"]:
            scope = Scope(params["policy"], bool(params["prevent_cse"]))
            return self._inline(params["jaxpr"], inputs, (*scopes, scope), ops)
        if name == "custom_jvp_call" and is_jax_softmax(params["call_jaxpr"]):
            written: list[Op] = []
            results = self._inline(params["call_jaxpr"], inputs, scopes, written)
            ops += (new for op in written for new in _as_a_shift(op))
            return results
        if name in _CALLS or (name in CUSTOM_CALLS and not self._keeps_derivative(eqn)):
            inner = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            return self._inline(inner, inputs, scopes, ops)
        outputs = tuple(Value.like(var.aval) for var in eqn.outvars)
        origin = (eqn.source_info, _effect([eqn]), tuple(self._calls))
        op = Op(name, inputs, outputs, params, eqn.primitive, (), scopes, *origin)
        if name in CUSTOM_CALLS:
            op = self._custom(op, eqn)
        elif name.startswith(("unvmap_", "pure_callback")):
            op = op.replace(name=equinox_name(name, eqn.source_info))
        elif name in _NESTED:
            op = _NESTED[name](op, self.graph)
        ops.append(op)
        return _forwarded(op) if name == "scan" else outputs

    def _keeps_derivative(self, eqn: Any) -> bool:
        return self._differentiable and all(
            any(is_inexact(var.aval) for var in side) for side in (eqn.invars, eqn.outvars)
        )

    def _custom(self, op: Op, eqn: Any) -> Op:
        # A rule has no derivative for what it closes over. Under `vmap`, JAX passes such constants
        # without counting them in `num_consts`.
        explicit = list(enumerate(op.inputs))[op.params.get("num_consts", 0) :]
        wrt = tuple(i for i, x in explicit if is_inexact(x) and not x.constant)
        if (key := (id(eqn), wrt)) not in self._derivatives:
            self._derivatives[key] = custom_rule(op, wrt)
        return with_rule(op, wrt, self._derivatives[key])


def custom_rule(op: Op, wrt: Sequence[int]) -> tuple[Any, Any] | None:
    """The jaxprs of a custom call's two passes, if they can be traced for the inputs at `wrt`."""
    try:
        return _vjp_jaxprs(lambda *x: bind(op.primitive, op.params, x), op.inputs, wrt)
    except Exception:
        # The rule may never be needed. If it is, JAX raises the same error again then.
        return None


def with_rule(op: Op, wrt: Sequence[int], rule: tuple[Any, Any] | None) -> Op:
    """A custom call as an operation whose bodies are its function and the passes of its rule."""
    if rule is None:
        return op
    bodies = tuple(
        map(_Flattener(False, constraints=False).graph, (op.params["call_jaxpr"], *rule))
    )
    params = {"wrt": tuple(wrt), "vjp": op.name == "custom_vjp_call"}
    return op.replace(name="custom", params=params, primitive=None, bodies=bodies)


def _as_a_shift(op: Op) -> list[Op]:
    """A softmax subtracts its largest input only to stay in range, so that needs no gradient."""
    if op.name != "reduce_max":
        return [op]
    largest = Value.like(op.outputs[0])
    (stop,) = splice(lambda x: [jax.lax.stop_gradient(x)], [largest]).ops
    origin = {"name": stop.name, "params": stop.params, "primitive": stop.primitive}
    return [op.replace(outputs=(largest,)), op.replace(inputs=(largest,), **origin)]


def _read(env: Env, atoms: Sequence[Any]) -> Values:
    return tuple(
        Value.like(x.aval, x.val) if isinstance(x, core.Literal) else env[x] for x in atoms
    )


def _effect(eqns: Sequence[Any]) -> Any:
    kinds = {type(effect).__name__ for eqn in eqns for effect in eqn.effects} - {"NamedAxisEffect"}
    return None if not kinds else "debug" if all("Debug" in kind for kind in kinds) else "other"


def _scan(op: Op, graph: Callable[[Any], Graph]) -> Op:
    consts, carry = compat.scan_counts(op.params)
    params = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    params.update(consts=consts, carry=carry)
    return op.replace(params=params, primitive=None, bodies=(graph(op.params["jaxpr"]),))


def _forwarded(op: Op) -> Values:
    """A scan's outputs, with those that only repeat an input replaced by that input.

    `nnx.scan` returns every variable that it was given, and only the changed ones are state.
    """
    (body,), consts, carry = op.bodies, op.params["consts"], op.params["carry"]
    outer = dict(zip(body.inputs, op.inputs, strict=True))
    stacked = set(body.inputs[consts + carry :])
    return tuple(
        outer[inner]
        if (inner is body.inputs[consts + i] if i < carry else inner in stacked)
        else out
        for i, (inner, out) in enumerate(zip(body.outputs, op.outputs, strict=True))
    )


def _cond(op: Op, graph: Callable[[Any], Graph]) -> Op:
    if op.params.get("branches_platforms"):  # Chosen when lowering, which only JAX can do.
        return op.replace(name="platform_dependent")
    return op.replace(params={}, primitive=None, bodies=tuple(map(graph, op.params["branches"])))


def _while(op: Op, graph: Callable[[Any], Graph]) -> Op:
    test, step = graph(op.params["cond_jaxpr"]), graph(op.params["body_jaxpr"])
    if test.outputs[0].shape:  # Under vmap each element stops by itself.
        return op.replace(name="batched_while")
    first, second = op.params["cond_nconsts"], op.params["body_nconsts"]
    unused = tuple(map(Value.like, op.inputs[: first + second]))
    bodies = (
        Graph(
            (*test.inputs[:first], *unused[first:], *test.inputs[first:]), test.ops, test.outputs
        ),
        Graph((*unused[:first], *step.inputs), step.ops, step.outputs),
    )
    return op.replace(params={"consts": first + second}, primitive=None, bodies=bodies)


def _recompute(op: Op, graph: Callable[[Any], Graph]) -> Op:
    params = {"prevent_cse": bool(op.params["prevent_cse"])}
    bodies = (graph(op.params["jaxpr"]),)
    return op.replace(name="recompute", params=params, primitive=None, bodies=bodies)


_NESTED = {
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "remat2": _recompute,
    "checkpoint": _recompute,
}
