"""The two forms of `run`: once on global arrays, or on each replica's part under `shard_map`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error, listing
from meshwright.frontends.base import is_array, path_of
from meshwright.sharding.placement import bits, from_bits, is_key, replicated, to_host
from meshwright.sharding.written import lay_out
from meshwright.strategy.compiling import retrace_and_run
from meshwright.strategy.context import GLOBAL_PROGRAM, ReplicaContext, entered
from meshwright.strategy.values import (
    AXIS,
    DistributedValue,
    holds_scalars,
    is_distributed,
    known_rows,
    rows_of,
)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its arguments, flattened down to distributed values and NNX objects."""

    fn: Callable[..., Any]
    structure: Any
    leaves: list[Any]

    def __call__(self, replaced: dict[int, Any], context: ReplicaContext) -> Any:
        leaves = [replaced.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        arguments = self.structure.unflatten(leaves)
        with entered(context):
            result = self.fn(*arguments["args"], **arguments["kwargs"])
        return result.get_value() if isinstance(result, nnx.Variable) else result

    def where(self, test: Callable[[Any], bool]) -> dict[int, Any]:
        return {i: leaf for i, leaf in enumerate(self.leaves) if test(leaf)}


def is_unit(node: Any) -> bool:
    """Whether `run` hands this argument on whole. NNX objects are updated in place."""
    return is_distributed(node) or _is_nnx(node)


def run_globally(call: Call, mesh: Mesh) -> Any:
    """Call the function once. XLA splits each operation as its operands are split."""
    values = call.where(is_distributed)
    try:
        result = call({i: v.array for i, v in values.items()}, ReplicaContext(mesh.size, False))
    except NameError as error:
        if f"unbound axis name: {AXIS}" not in str(error):
            raise
        raise Error(f"A collective over '{AXIS}' {GLOBAL_PROGRAM}") from error
    divided = [value for value in values.values() if known_rows(value)]
    scalars = bool(divided) and all(map(holds_scalars, divided))
    # A layout cannot show unequal parts, nor a single one, so there the arguments' rows decide.
    counts = filter(None, map(known_rows, divided))
    hidden = [rows for rows in counts if len(set(rows)) > 1 or mesh.size == 1]

    def distribute(leaf: Any) -> Any:
        if not _is_number(leaf):
            return leaf
        array = jnp.asarray(leaf)
        value = DistributedValue(array)
        if isinstance(array, jax.core.Tracer):
            return value
        split = array.sharding.device_set == set(mesh.devices.flat) and rows_of(value)
        array = lay_out(array, NamedSharding(mesh, P(AXIS) if split else P()), "the result")
        rows = split or next((r for r in hidden if array.shape[:1] == (sum(r),)), None)
        one_each = scalars and rows is not None and array.shape == (mesh.size,)
        return DistributedValue(array, _rows=rows, _scalars=one_each)

    return jax.tree.map(
        distribute, result, is_leaf=lambda x: is_distributed(x) or isinstance(x, nnx.Pytree)
    )


def run_per_replica(call: Call, mesh: Mesh) -> Any:
    """Call the function on each replica's part, under `shard_map`."""
    # A bare array under jit shows no layout, and is taken for a replicated weight.
    traced = call.where(lambda leaf: isinstance(leaf, jax.core.Tracer))
    arrays = call.where(lambda leaf: isinstance(leaf, jax.Array))
    values = {i: DistributedValue(x) for i, x in arrays.items()} | call.where(is_distributed)
    specs = {i: P() if i in traced else _spec(value) for i, value in values.items()}
    objects = call.where(_is_nnx)
    graphdef, state = nnx.split(objects)
    structure = jax.tree.structure(state)
    outlines: list[tuple[Any, list[Any]]] = []

    def body(inputs: dict[int, jax.Array], before: list[jax.Array]) -> Any:
        parts = {i: x[0] if holds_scalars(values[i]) else x for i, x in inputs.items()}
        copies = nnx.merge(graphdef, jax.tree.unflatten(structure, before))
        leaves, tree = jax.tree.flatten(call(parts | copies, ReplicaContext(mesh.size, True)))
        numbers = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_number(leaf)}
        outlines.append((tree, leaves))
        after = zip(jax.tree.leaves(nnx.state(copies)), before, strict=True)
        changed = {
            i: _of_first_replica(new) for i, (new, old) in enumerate(after) if new is not old
        }
        return {i: x if x.ndim else x[None] for i, x in numbers.items()}, changed

    # Without `check_vma`, a gradient is the replica's own, as it would be on one device. With it,
    # JAX would sum the gradient of a replicated weight over the replicas unasked.
    mapped = jax.shard_map(
        body, mesh=mesh, in_specs=(specs, P()), out_specs=(P(AXIS), P()), check_vma=False
    )
    whole = replicated(mesh)
    before = [lay_out(jnp.asarray(leaf), whole, "the state") for leaf in jax.tree.leaves(state)]
    try:
        rows, changed = retrace_and_run(mapped, {i: v.array for i, v in values.items()}, before)
    except errors.TraceContextError as error:
        raise Error(
            "With per_replica=True the function cannot change a variable that it closes over. "
            "Pass the variable, or the model that holds it, in args."
        ) from error
    _update(objects, state, changed)
    tree, leaves = outlines[-1]
    for i, array in rows.items():
        counts = (len(array) // mesh.size,) * mesh.size
        leaves[i] = DistributedValue(array, _rows=counts, _scalars=not jnp.ndim(leaves[i]))
    return tree.unflatten(leaves)


def _update(objects: Any, state: Any, changed: dict[int, tuple[jax.Array, jax.Array]]) -> None:
    """Write back the state that changed, if the replicas agree on it."""
    flat, structure = jax.tree.flatten_with_path(state)
    diverged = [
        path_of(flat[i][0][1:-1]) or "a variable"
        for i, (_, differs) in changed.items()
        if not isinstance(differs, jax.core.Tracer) and to_host(differs)
    ]
    if diverged:
        raise Error(
            f"The replicas gave {listing(diverged)} different values, and nothing was changed.\n"
            "Pass what is assigned through all_reduce, or run without per_replica."
        )
    if changed:
        leaves = [changed[i][0] if i in changed else leaf for i, (_, leaf) in enumerate(flat)]
        nnx.update(objects, jax.tree.unflatten(structure, leaves))


def _spec(value: DistributedValue) -> P:
    rows = rows_of(value)
    if rows and len(set(rows)) > 1:
        raise Error(
            f"per_replica=True needs equal parts, and the replicas hold {', '.join(map(str, rows))}"
            " rows.\nRun this batch without per_replica, or pad it and mask the added rows."
        )
    return P(AXIS) if rows else P()


@jax.jit
def _of_first_replica(own: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first replica's array on every replica, and how many replicas had another."""
    if is_key(own):
        data, differs = _of_first_replica(bits(own))
        return from_bits(data, own), differs
    mine = jnp.where(jax.lax.axis_index(AXIS) == 0, own, jnp.zeros_like(own))
    first = jax.lax.psum(mine, AXIS).astype(own.dtype)
    return first, jax.lax.psum(1 - jnp.array_equal(own, first, equal_nan=True), AXIS)


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_number(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float)
