"""Tensor-parallel collectives under `shard_map`: the operations that `partition.py` writes.

They take the place of Megatron-LM's column-parallel and row-parallel linear layers, and of its
vocabulary-parallel embedding.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Op, Value
from meshwright.ir.interpreter import Apply, apply
from meshwright.ir.remat import SUMMED
from meshwright.sharding.axes import POOL, ROWS, TENSOR


@dataclasses.dataclass(frozen=True)
class TensorAxis:
    """The tensor axis of a mesh, as a body sees it."""

    mesh: Mesh
    manual: bool
    apply: Apply = apply
    """Runs a matmul."""

    @property
    def size(self) -> int:
        return TENSOR.size(self.mesh)

    @property
    def names(self) -> tuple[str, ...]:
        """The mesh axes that `each` takes over: all that are left, so also a `data` of size 1.

        With an axis left to it, XLA's CPU backend (in JAX 0.10.2) aborts on a sum in bfloat16.
        """
        return TENSOR.names if self.manual else tuple(self.mesh.axis_names)

    def scatter(self, term: jax.Array, dim: int) -> Any:
        """Inside `each`, this device's part of the sum of all devices' terms."""
        return lax.psum_scatter(term, self.names, scatter_dimension=dim, tiled=True)

    def run(self, op: Op, args: Sequence[jax.Array]) -> list[jax.Array]:
        """Run one of `COLLECTIVES`."""
        with self.context():
            return COLLECTIVES[op.name](self, op, *args)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """A replica's work may be traced before it enters the replica's `shard_map`."""
        if not self.manual:
            return contextlib.nullcontext()
        types = dict.fromkeys(POOL.on(self.mesh).names, AxisType.Manual)
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh.update_axis_types(types))

    def lay_out(self, array: jax.Array, dim: int | None, like: Value) -> Any:
        """Split an array along `dim` alone. Where XLA splits the rows too, they are left to it."""
        entries: list[Any] = [TENSOR.names if i == dim else None for i in range(array.ndim)]
        if self.manual:
            return lax.with_sharding_constraint(array, P(*entries))
        if ROWS.size(self.mesh) > 1 and entries:
            if like.row_dim is not None and like.row_dim == dim:
                return array
            rows = like.row_dim or 0
            entries[rows] = entries[rows] or P.UNCONSTRAINED
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, P(*entries)))

    def each(
        self, fn: Callable[..., Any], inputs: Sequence[int | None], output: int | None
    ) -> Callable[..., Any]:
        """`fn` on each device's parts, given the split dims of its inputs and of its result."""
        *given, made = (P() if i is None else P(*[None] * i, self.names) for i in (*inputs, output))
        return self.shard_map(fn, given, made)

    def shard_map(
        self, fn: Callable[..., Any], given: Sequence[P], made: Any
    ) -> Callable[..., Any]:
        """`fn` with every axis manual."""
        return jax.shard_map(
            fn,
            mesh=None if self.manual else self.mesh,
            in_specs=tuple(given),
            out_specs=made,
            axis_names=frozenset(self.names),
            check_vma=False,
        )


def _relayout(axis: TensorAxis, op: Op, array: jax.Array) -> list[jax.Array]:
    # With both layouts given, XLA cannot move the collective to where the array is larger.
    for along in dict.fromkeys((op.params["source"], op.params["target"])):
        array = axis.lay_out(array, along, op.inputs[0])
    return [array]


def _gather_copies(axis: TensorAxis, op: Op, array: jax.Array) -> list[jax.Array]:
    source = op.params["source"]
    if source is None or array.shape[source] % axis.size:
        copies = jnp.broadcast_to(axis.lay_out(array, None, op.inputs[0]), op.outputs[0].shape)
        return [axis.lay_out(copies, 0, op.outputs[0])]

    def gather(part: jax.Array) -> Any:
        return lax.all_gather(part, axis.names, axis=source, tiled=True)[None]

    return [axis.each(gather, [source], 0)(array)]


def _own_copy(axis: TensorAxis, op: Op, copies: jax.Array) -> list[jax.Array]:
    return [axis.each(lambda x: x[0], [0], None)(copies)]


def _local_matmul(axis: TensorAxis, op: Op, *args: jax.Array) -> list[jax.Array]:
    work, weight, target = (op.params[key] for key in ("work", "weight", "target"))
    copied = work.inputs[1 - weight] is None

    # Taken out by an index, the device's copy would be a new residual for each of its readers.
    product, unit = _on_copies(op.params["op"], 1 - weight) if copied else (op.params["op"], ())

    def matmul(*parts: jax.Array) -> Any:
        result = lax.squeeze(axis.apply(product, parts)[0], unit)
        if work.partial:
            return axis.scatter(result, target)
        return result

    # Parts must be equal, so a vocabulary that does not divide is padded for its matmul.
    arrays = [_padded(x, i, axis.size) for x, i in zip(args, work.inputs, strict=True)]
    for along in dict.fromkeys((op.params["stored"], work.inputs[weight])):
        arrays[weight] = axis.lay_out(arrays[weight], along, op.inputs[weight])
    splits = [0 if copied and i != weight else along for i, along in enumerate(work.inputs)]
    result = axis.each(matmul, splits, target)(*arrays)
    if work.partial:
        return [checkpoint_name(result, SUMMED)]
    return [lax.slice_in_dim(result, 0, op.outputs[0].shape[target], axis=target)]


def _on_copies(matmul: Op, side: int) -> tuple[Op, tuple[int, ...]]:
    """The matmul with a first dim of 1 on one input, and where that dim is in its result."""
    summed, batch = (
        tuple(tuple(dim + (i == side) for dim in dims) for i, dims in enumerate(pair))
        for pair in matmul.params["dimension_numbers"]
    )
    inputs = list(matmul.inputs)
    inputs[side] = Value((1, *inputs[side].shape), inputs[side].dtype)
    params = {**matmul.params, "dimension_numbers": (summed, batch)}
    unit = inputs[0].ndim - len(summed[0]) if side else len(batch[0])
    return matmul.replace(inputs=tuple(inputs), params=params), (unit,)


def _local_lookup(
    axis: TensorAxis, op: Op, table: jax.Array, indices: jax.Array
) -> list[jax.Array]:
    along, target, gather = op.params["stored"], op.params["target"], op.params["op"]
    entries = table.shape[along] // axis.size

    def look_up(number: jax.Array, part: jax.Array, indices: jax.Array) -> Any:
        # An index outside the table goes to the device at that end, and is treated as before.
        mine = jnp.clip(indices // entries, 0, axis.size - 1) == number[0]
        (found,) = axis.apply(gather, [part, jnp.where(mine, indices - number[0] * entries, 0)])
        mine = jnp.expand_dims(mine[..., 0], gather.params["dimension_numbers"].offset_dims)
        return axis.scatter(jnp.where(mine, found, jnp.zeros_like(found)), target)

    # Its mask is as large as its result, and cheap to make again.
    each = axis.each(jax.checkpoint(look_up, prevent_cse=False), [0, along, None], target)
    return [each(jnp.arange(axis.size), table, indices.astype(int))]


def _padded(array: jax.Array, along: int | None, parts: int) -> Any:
    if along is None or array.shape[along] % parts == 0:
        return array
    return jnp.pad(array, [(0, -n % parts * (i == along)) for i, n in enumerate(array.shape)])


def _regroup(axis: TensorAxis, op: Op, array: jax.Array) -> list[jax.Array]:
    """Reorder while the array is split along another dim: two all-to-alls, and no gather."""
    along, like = op.params["dim"], op.inputs[0]
    fits = [i for i, n in enumerate(array.shape) if i != along and n % axis.size == 0]
    other = fits[-1] if fits else None
    array = axis.lay_out(axis.lay_out(array, along, like), other, like)
    parts = [lax.slice_in_dim(array, a, b, axis=along) for a, b in op.params["spans"]]
    array = jnp.concatenate([_by_device(part, along, axis.size) for part in parts], along + 1)
    return [axis.lay_out(axis.lay_out(array.reshape(like.shape), other, like), along, like)]


def _take_parts(axis: TensorAxis, op: Op, array: jax.Array) -> list[jax.Array]:
    along, spans = op.params["cut"].dim, op.params["cut"].spans
    shares = _by_device(array, along, axis.size)
    parts = [
        lax.slice_in_dim(shares, start // axis.size, stop // axis.size, axis=along + 1)
        for start, stop in spans
    ]
    if op.params["op"].name == "reshape":
        parts = [jnp.stack(parts, along)]
    return [part.reshape(value.shape) for part, value in zip(parts, op.outputs, strict=True)]


def _by_device(array: jax.Array, along: int, parts: int) -> Any:
    shape = array.shape
    return array.reshape(*shape[:along], parts, shape[along] // parts, *shape[along + 1 :])


COLLECTIVES: dict[str, Callable[..., list[Any]]] = {
    "relayout": _relayout,
    "gather_copies": _gather_copies,
    "own_copy": _own_copy,
    "local_matmul": _local_matmul,
    "local_lookup": _local_lookup,
    "regroup": _regroup,
    "take_parts": _take_parts,
}
