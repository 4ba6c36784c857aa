"""Writing adapters into a loss: beside each `x @ W` goes `(x @ A) @ B`, and `W` stays as it is."""

import dataclasses
import functools
import string
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from meshwright.adapters.factors import LACKS, RANK, Adapters, factor_paths, kept
from meshwright.adapters.views import ENTERED, RESHAPES, SAME, Uses
from meshwright.errors import Error
from meshwright.ir import bodies
from meshwright.ir.extract import prune
from meshwright.ir.graph import Graph, Op, Value
from meshwright.ir.loss import LossGraph
from meshwright.ir.trace import Flat, splice


def with_adapters(
    loss: LossGraph, adapters: Adapters, shapes: Mapping[str, Any], trained: tuple[str, ...]
) -> LossGraph:
    """The loss with the factors as further variables. `shapes` has theirs."""
    uses = Uses(loss, adapters.roles)
    for path, roles in uses.roles.items():
        if roles != adapters.roles[path]:
            uses.faults[path] = "this call of the model multiplies by it in another way"
    require_adaptable(uses.faults)
    new = {path: Value.like(shapes[path]) for path in adapters.paths}
    factors = {loss.variables[p]: [new[x] for x in factor_paths(p)] for p in adapters.roles}
    graph, count = loss.graph, len(loss.paths)
    ops = _Writer(uses, adapters, factors).ops(graph)
    inputs = (*graph.inputs[:count], *new.values(), *graph.inputs[count:])
    return dataclasses.replace(
        loss,
        graph=prune(Graph(inputs, ops, graph.outputs), effects=True),
        paths=(*loss.paths, *new),
        parameters=loss.parameters.union(new),
        trained=trained,
    )


def require_adaptable(faults: Mapping[str, str]) -> None:
    """Raise for the first of these weights, each with its reason."""
    for path, reason in faults.items():
        raise Error(f"'{path}' cannot have an adapter, because {reason}. Leave it out of targets.")


@dataclasses.dataclass
class _Writer:
    uses: Uses
    adapters: Adapters
    factors: dict[Value, list[Value]]
    """For each view of a weight, the same view of its two factors."""

    def ops(self, graph: Graph) -> tuple[Op, ...]:
        return tuple(new for op in graph.ops for new in self._rewritten(op))

    def _rewritten(self, op: Op) -> Sequence[Op]:
        if self.factors.keys().isdisjoint(op.inputs):
            return [op]
        if op in self.uses.matmuls:
            return self._bypassed(op, self.uses.matmuls[op])
        if op.name in ENTERED:
            return [self._entered(op)]
        if op.outputs and op.outputs[0] in self.uses.views:
            return [op, *self._viewed(op)]
        return [op]

    def _roles(self, value: Value) -> str:
        view = self.uses.views[value]
        return view.roles(self.adapters.roles[view.path])

    def _viewed(self, op: Op) -> Sequence[Op]:
        source, *indices = op.inputs
        if op.name in SAME:
            self.factors[op.outputs[0]] = self.factors[source]
            return []
        roles = self._roles(source), self._roles(op.outputs[0])

        def views(a: jax.Array, b: jax.Array, *starts: jax.Array) -> list[jax.Array]:
            pairs = zip((a, b), LACKS, strict=True)
            return [x for factor, lacks in pairs for x in _view(op, factor, starts, *roles, lacks)]

        made, count = _beside(op, views, [*self.factors[source], *indices]), len(op.outputs)
        self.factors |= {x: list(made.outputs[i::count]) for i, x in enumerate(op.outputs)}
        return made.ops

    def _bypassed(self, op: Op, place: int) -> Sequence[Op]:
        (result,), weight = op.outputs, op.inputs[place]
        plain, letters = Value.like(result), _letters(op)
        given, whole = letters[1 - place], letters[2]
        down, up = ("".join(kept(letters[place], self._roles(weight), x)) + RANK for x in LACKS)
        low = "".join(x for x in whole if x in given + down) + RANK
        einsum = functools.partial(jnp.einsum, precision=op.params["precision"])

        def added(y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array) -> list[jax.Array]:
            narrow = einsum(f"{given},{down}->{low}", x, a.astype(weight.dtype))
            narrow = narrow if self.adapters.scale == 1 else narrow * self.adapters.scale
            change = einsum(f"{low},{up}->{whole}", narrow, b.astype(weight.dtype))
            return [y + change.astype(y.dtype)]

        *others, last = _beside(op, added, [plain, op.inputs[1 - place], *self.factors[weight]]).ops
        return [op.replace(outputs=(plain,)), *others, last.replace(outputs=(result,))]

    def _entered(self, op: Op) -> Op:
        """A scan slices the factors as it does their weight, or takes them as constants."""
        places = [i for i, value in enumerate(op.inputs) if value in self.factors]
        first_stacked = len(op.inputs) - len(bodies.stacked(op)) if op.name == "scan" else 0
        ends = [i for i in places if i < first_stacked], [i for i in places if i >= first_stacked]
        rewritten = []
        for body in op.bodies:
            inner = {i: value for value, i in bodies.arguments(op, body).items()}
            for i in places:
                dropped = op.inputs[i].ndim - inner[i].ndim
                outer = self.factors[op.inputs[i]]
                self.factors[inner[i]] = [Value(x.shape[dropped:], x.dtype) for x in outer]
            front, back = ([x for i in each for x in self.factors[inner[i]]] for each in ends)
            graph = Graph((*front, *body.inputs, *back), self.ops(body), body.outputs)
            rewritten.append(prune(graph, effects=True))
        front, back = ([x for i in each for x in self.factors[op.inputs[i]]] for each in ends)
        params = {**op.params, "consts": op.params["consts"] + len(front)} if front else op.params
        return op.replace(
            inputs=(*front, *op.inputs, *back), params=params, bodies=tuple(rewritten)
        )


def _beside(op: Op, fn: Flat, inputs: Sequence[Value]) -> Graph:
    """Operations that count as written where `op` was."""
    graph = splice(fn, inputs, differentiable=True)
    ops = tuple(x.replace(scopes=op.scopes, source=op.source, calls=op.calls) for x in graph.ops)
    return Graph(graph.inputs, ops, graph.outputs)


def _letters(op: Op) -> tuple[str, str, str]:
    """The subscripts of a `dot_general`'s operands and result."""
    summed, batch = op.params["dimension_numbers"]
    ranks = [value.ndim for value in op.inputs]
    left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_uppercase[: ranks[1]])
    for i, j in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        right[j] = left[i]
    free = [x for x in (*left, *right) if (x in left) != (x in right)]
    return left, "".join(right), "".join([*(left[i] for i in batch[0]), *free])


def _view(
    op: Op, factor: jax.Array, starts: Sequence[jax.Array], old: str, new: str, lacks: str
) -> Sequence[jax.Array]:
    """What `op` does to a weight whose dims have the roles `old` and then `new`, for one factor."""
    dims, params, rank = kept(range(len(old)), old, lacks), op.params, factor.shape[-1]
    shape = [*kept(op.outputs[0].shape, new, lacks), rank]
    if op.name in RESHAPES:
        return [factor.reshape(shape)]
    if op.name == "transpose":
        order = [dims.index(dim) for dim in params["permutation"] if dim in dims]
        return [factor.transpose(*order, len(dims))]
    if op.name == "split":
        if params["axis"] not in dims:
            return [factor] * len(op.outputs)
        return lax.split(factor, params["sizes"], dims.index(params["axis"]))
    if op.name == "dynamic_slice":
        return [lax.dynamic_slice(factor, [*kept(starts, old, lacks), 0], shape)]
    bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(old)
    first, stop, step = (kept(each, old, lacks) for each in bounds)
    return [lax.slice(factor, [*first, 0], [*stop, rank], [*step, 1])]
