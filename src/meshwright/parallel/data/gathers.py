"""FSDP's all-gathers, written into a graph: each layer's weights are gathered where they are used.

A gather casts a shard to the compute type first. Its derivative widens the gradient to float32, and
reduce-scatters it. A stack of layers stays sharded until a step of its scan has taken its slice.
Experts stay split over the expert axes. `prefetch.py` then decides when each gather starts.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import wide
from meshwright.ir import interpreter
from meshwright.ir.experts import stacks_of_experts
from meshwright.ir.graph import Graph, Op, Scope, Value
from meshwright.ir.layers import Backbone
from meshwright.ir.ops.table import dims_of, resized
from meshwright.parallel.tensor.collectives import TensorAxis
from meshwright.sharding.axes import EXPERT, POOL, TENSOR, Role
from meshwright.sharding.layouts import AxisSizes, axes_of, spec_of

# These only pick or rearrange elements, so they can run on a shard.
_LAYOUT_OPS = frozenset({"transpose", "reshape", "squeeze", "slice", "dynamic_slice", "split"})


class Gather(NamedTuple):
    """What a gather and its reduce-scatter both know."""

    spec: P
    """The shard's layout."""
    target: P
    shard: Value
    whole: Value
    layer: int
    manual: bool
    """Whether it runs under `shard_map`. Otherwise XLA moves the data."""


class Shard(NamedTuple):
    """A value of the graph that exists only in shards, and perhaps in a wider type."""

    value: Value
    spec: P
    layer_dim: int | None
    """The dim that stacks layers, until one of them is taken."""


def with_gathers(
    backbone: Backbone, shards: Mapping[Value, Shard], axes: AxisSizes | None
) -> Graph:
    """The graph, taking each of `shards` in place of the whole input. Without `axes`, XLA does."""
    starts = {backbone.ops[each.index] for each in backbone.boundaries if not each.inside}
    numbers = itertools.accumulate(op in starts for op in backbone.ops)
    layers = dict(zip(backbone.ops, numbers, strict=True))
    writer = _Writer(dict(shards), axes)

    def write(op: Op, floating: list[Op]) -> list[Op]:
        writer.enter(layers[op])
        for each in (*floating, op):
            writer.write(each.replace(scopes=op.scopes) if each.effect != "other" else each)
        return []

    for op in backbone.arranged(backbone.ops, write).ops:  # What no layer needs is left.
        writer.write(op)
    return writer.graph(backbone.graph)


@dataclasses.dataclass
class _Writer:
    """Writes one graph again. A gather serves one layer, so a tied weight is gathered twice."""

    shards: dict[Value, Shard]
    axes: AxisSizes | None
    in_loop: bool = False
    _layer: int = 0
    _ops: list[Op] = dataclasses.field(default_factory=list)
    _scoped: list[Op] = dataclasses.field(default_factory=list)
    """The operations of the scope that is still open."""
    _gathered: dict[tuple[Value, tuple[Scope, ...], bool], Value] = dataclasses.field(
        default_factory=dict
    )

    def enter(self, layer: int) -> None:
        if layer != self._layer:
            self._layer, self._gathered = layer, {}

    def graph(self, graph: Graph) -> Graph:
        self._close()
        outputs = tuple(self._whole(value, ()) for value in graph.outputs)
        inputs = tuple(self.shards[v].value if v in self.shards else v for v in graph.inputs)
        return Graph(inputs, tuple(self._ops), outputs)

    def write(self, op: Op) -> None:
        if self._scoped and self._scoped[0].scopes[:1] != op.scopes[:1]:
            self._close()
        if op.inputs and op.inputs[0] in self.shards and self._stays_sharded(op):
            return
        inner = self._for_body(op) if op.name == "scan" else {}
        own = stacks_of_experts(op)
        inputs = tuple(
            self.shards[value].value if i in inner else self._whole(value, op.scopes, i in own)
            for i, value in enumerate(op.inputs)
        )
        if inner:
            (body,) = op.bodies
            shards = {body.inputs[i]: shard for i, shard in inner.items()}
            writer = _Writer(shards, self.axes, in_loop=True)
            for each in body.ops:
                writer.write(each)
            op = op.replace(bodies=(writer.graph(body),))
        (self._scoped if op.scopes else self._ops).append(op.replace(inputs=inputs))

    def _close(self) -> None:
        self._ops, self._scoped = [*self._ops, *self._scoped], []

    def _add(self, op: Op) -> None:
        """Outside a loop it goes before the scope, where the backward pass can start it early.

        In a loop, whatever is outside the scope is stacked for the backward pass.
        """
        if self.in_loop and op.scopes:
            self._scoped.append(op)
        else:
            self._ops.append(op.replace(scopes=()))

    def _whole(self, value: Value, scopes: tuple[Scope, ...], experts: bool = False) -> Value:
        """Of a stack of `experts`, a device needs only its own."""
        if (shard := self.shards.get(value)) is None:
            return value
        if (key := (value, scopes if self.in_loop else (), experts)) not in self._gathered:
            whole, target = Value.like(value), POOL.without(shard.spec)
            if experts and self.axes and _has_own_experts(shard.spec, EXPERT.on(self.axes)):
                whole.shape = (value.shape[0] // EXPERT.size(self.axes), *value.shape[1:])
                target = spec_of([EXPERT.on(self.axes).names, *axes_of(target, 1)[1:]])
            gather = Gather(shard.spec, target, shard.value, whole, self._layer, bool(self.axes))
            self._add(Op(GATHER.name, (shard.value,), (whole,), {"gather": gather}, scopes=scopes))
            self._gathered[key] = whole
        return self._gathered[key]

    def _stacked(self, op: Op) -> bool:
        """Write `op` for shards, if it joins equal ones along a dim that none of them splits."""
        shards, rule, (out,) = [self.shards.get(v) for v in op.inputs], dims_of(op), op.outputs
        if not rule or not shards[0] or not all(x and x.spec == shards[0].spec for x in shards):
            return False
        made = _followed(shards[0], op.inputs[0], rule.inputs[0], out, rule.outputs[0])
        inputs = [x.value for x in shards if x and x.value.dtype == shards[0].value.dtype]
        if made is None or len(inputs) < len(shards):
            return False
        self._add(op.replace(inputs=tuple(inputs), outputs=(made.value,)))
        self.shards[out] = made
        return True

    def _stays_sharded(self, op: Op) -> bool:
        """Write `op` for a shard, if that is all that it needs."""
        (source, *indices), shard = op.inputs, self.shards[op.inputs[0]]
        if op.name == "convert_element_type":
            (out,) = op.outputs
            floats = all(jnp.issubdtype(value.dtype, jnp.floating) for value in (source, out))
            if floats and source.dtype == shard.value.dtype and out.nbytes < source.nbytes:
                self.shards[out] = shard
            return out in self.shards
        if op.name == "stack":
            return self._stacked(op)
        rule = dims_of(op) if op.name in _LAYOUT_OPS else None
        if rule is None or not (self.in_loop or not op.scopes or all(v.constant for v in indices)):
            return False
        found = [
            _followed(shard, source, rule.inputs[0], out, labels)
            for out, labels in zip(op.outputs, rule.outputs, strict=True)
        ]
        if not all(found):
            return False
        made = dict(zip(op.outputs, filter(None, found), strict=True))
        self._add(resized(op, [shard.value, *indices], [each.value for each in made.values()]))
        self.shards |= made
        return True

    def _for_body(self, op: Op) -> dict[int, Shard]:
        """By position, the inputs of a scan that its body takes in shards."""
        found, first = {}, op.params["consts"] + op.params["carry"]
        for i, value in enumerate(op.inputs):
            if (shard := self.shards.get(value)) is None:
                continue
            first_dim, *rest = axes_of(shard.spec, value.ndim)
            if i >= first and not first_dim:
                layer = Value(shard.value.shape[1:], shard.value.dtype)
                found[i] = Shard(layer, spec_of(rest), None)
            elif i < op.params["consts"] and shard.layer_dim is not None:
                found[i] = shard._replace(value=Value.like(shard.value))
        return found


def _has_own_experts(spec: P, expert: Role) -> bool:
    """Whether those axes lead some dim, and the tensor axis leaves the experts' dim alone."""
    leads = any(entry[: len(expert.names)] == expert.names for entry in axes_of(spec, 0))
    return bool(expert.names) and leads and TENSOR.dim(spec) != 0


def _followed(
    shard: Shard, source: Value, before: Sequence[Any], out: Value, after: Sequence[Any]
) -> Shard | None:
    """The shard of `out`, if it has each split dim of `source` whole. Equal labels are one dim."""
    kept = {
        dim: after.index(label)
        for dim, label in enumerate(before)
        if label is not None
        and label in after
        and out.shape[after.index(label)] == source.shape[dim]
    }
    split: list[tuple[str, ...]] = [()] * out.ndim
    shape = list(out.shape)
    for dim, entry in enumerate(axes_of(shard.spec, source.ndim)):
        if entry and dim not in kept:
            return None
        if entry:
            split[kept[dim]], shape[kept[dim]] = entry, shard.value.shape[dim]
    layer_dim = None if shard.layer_dim is None else kept.get(shard.layer_dim)
    return Shard(Value(tuple(shape), shard.value.dtype), spec_of(split), layer_dim)


# Differentiation leaves these two in a graph as they are, and `apply` runs them.
GATHER, SCATTER = Primitive("gather_weight"), Primitive("scatter_gradient")
GATHER.def_abstract_eval(
    lambda x, gather: x.update(shape=gather.whole.shape, dtype=gather.whole.dtype)
)
SCATTER.def_abstract_eval(
    lambda x, gather: x.update(shape=gather.shard.shape, dtype=gather.shard.dtype)
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def traced_gather(gather: Gather, shard: jax.Array) -> Any:
    """A gather in a function that is being traced to a graph."""
    return GATHER.bind(shard, gather=gather)


traced_gather.defvjp(
    lambda gather, shard: (GATHER.bind(shard, gather=gather), None),
    lambda gather, _, gradient: (SCATTER.bind(gradient, gather=gather),),
)


def apply(mesh: Mesh, op: Op, args: Sequence[Any]) -> Sequence[jax.Array]:
    """An `apply` for the interpreter, for graphs that may hold gathers and reduce-scatters."""
    if op.primitive not in (GATHER, SCATTER):
        return interpreter.apply(op, args)
    gather, (array,) = op.params["gather"], args
    forward = op.primitive is GATHER
    array = array.astype(gather.whole.dtype if forward else wide(gather.shard.dtype))
    if not gather.manual:
        for spec in (gather.spec, gather.target)[: 1 + forward]:
            array = lax.with_sharding_constraint(array, NamedSharding(mesh, spec))
    elif gather.shard.shape != gather.whole.shape:
        move: Callable[..., Any] = functools.partial(_gathered if forward else _scattered, gather)
        if TENSOR.size(mesh) > 1:
            split = TENSOR.dim(gather.spec)
            move = TensorAxis(mesh, manual=True).each(move, [split], split)
        array = move(array)
    return [array if forward else array.astype(gather.shard.dtype)]


def _gathered(gather: Gather, array: jax.Array) -> Any:
    """Experts that are variables of their own lie cut evenly, so each goes to its device."""
    dims, source, experts = _moves(gather)
    for dim, axes in dims.items():
        array = lax.all_gather(array, axes, axis=dim, tiled=True)
    return lax.all_to_all(array, experts, 0, source, tiled=True) if source else array


def _scattered(gather: Gather, array: jax.Array) -> Any:
    dims, source, experts = _moves(gather)
    array = lax.all_to_all(array, experts, source, 0, tiled=True) if source else array
    for dim, axes in dims.items():
        array = lax.psum_scatter(array, axes, scatter_dimension=dim, tiled=True)
    return array


def _moves(gather: Gather) -> tuple[dict[int, tuple[str, ...]], int | None, tuple[str, ...]]:
    """The axes to gather in each dim. Then the dim that the expert axes split, if they stay."""
    kept = axes_of(TENSOR.without(gather.target), 1)[0]
    entries = enumerate(axes_of(Role(kept).without(TENSOR.without(gather.spec)), 0))
    return {dim: axes for dim, axes in entries if axes}, Role(kept).dim(gather.spec), kept
