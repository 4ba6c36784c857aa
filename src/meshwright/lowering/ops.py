"""Lowering rules for single operations: sharding constraints, padding masks and XLA workarounds.

Each gives the same result as the operation that was traced.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import is_inexact, wide
from meshwright.hardware.targets import Target
from meshwright.ir.graph import Graph, Op
from meshwright.ir.interpreter import Interpreter, apply
from meshwright.ir.ops.table import is_unknown
from meshwright.ir.trace import bind
from meshwright.lowering.experts import run_experts
from meshwright.lowering.kernels import run_kernel
from meshwright.parallel.context.draws import own_bits
from meshwright.parallel.data.gathers import GATHER, traced_gather
from meshwright.parallel.data.partial_sums import lengthened
from meshwright.parallel.data.reduction import manual_axes
from meshwright.parallel.data.row_slices import RowSlice
from meshwright.parallel.spmd.collectives import BLOCK_OPS, Place
from meshwright.parallel.tensor.collectives import COLLECTIVES, TensorAxis
from meshwright.sharding.axes import CONTEXT, EXPERT, ROWS, TENSOR, Role

# The operations that meet weights, where XLA might otherwise follow a weight's layout.
_MEETS_WEIGHTS = ("dot_general", "conv_general_dilated", "gather")
_NEED_MESH = ("shard_map", "custom_partitioning", "sharding_constraint", "reshard")


@dataclasses.dataclass(frozen=True)
class Lowering:
    """An `apply` for the interpreter."""

    mesh: Mesh
    target: Target
    window: RowSlice | None = None
    """The rows that the graph is running, if it is a micro-batch's."""
    manual: bool = False
    """Whether it runs under `shard_map`. Otherwise XLA is asked to split its rows."""

    device: Any = 0
    """Its number in the pool."""

    def on(self, device: Any) -> "Lowering":
        assert self.window is not None
        index = ROWS.index(self.mesh, device) if self.manual else 0
        window = dataclasses.replace(self.window, index=index)
        return dataclasses.replace(self, window=window, device=device)

    def interpreter(self, constants: Mapping[int, Any]) -> Interpreter:
        if (window := self.window) is None:
            return Interpreter(self, constants)
        if not isinstance(self.device, jax.Array):
            return Interpreter(self, constants, window.real_gradient)

        def at(device: Any) -> Interpreter:
            return self.on(device).interpreter(constants)

        return Interpreter(self, constants, window.real_gradient, self.device, at)

    def _place(self, role: Role) -> Place:
        index = role.index(self.mesh, self.device) if role.size(self.mesh) > 1 else 0
        widens = self.target.platform == "cpu" and TENSOR.size(self.mesh) > 1
        return Place(role.on(self.mesh).names, index, widens)

    def __call__(self, op: Op, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if op.name == GATHER.name:
            return [traced_gather(op.params["gather"], args[0])]
        if "kernel" in op.params and self.window:
            return run_kernel(op, args, self.mesh, self.manual, self.window, self._place(CONTEXT))
        if "dispatch" in op.params:
            expert = Interpreter(dataclasses.replace(self, window=None, device=0))
            return [run_experts(op, args, expert, self._place(EXPERT))]
        if op.name in BLOCK_OPS:
            return [BLOCK_OPS[op.name](self._place(op.params["role"]), op, jnp.asarray(args[0]))]
        if op.name == "own_bits" and self.window:
            return [own_bits(op, args[0], self.window, self._place(CONTEXT))]
        if op.name in COLLECTIVES:
            return TensorAxis(self.mesh, self.manual, self._apply).run(op, args)
        if self.manual and TENSOR.size(self.mesh) > 1 and (op.effect or is_unknown(op)):
            return _on_whole_arrays(op, self.mesh, args)
        if self.window is None:
            return self._apply(op, args)
        if self.window.draws(op):
            return [self.window.draw(op, args[0])]
        args = self.window.without_padding(op, args)
        if self.manual or ROWS.size(self.mesh) == 1:
            return self._apply(op, args)
        if self.window.size % ROWS.size(self.mesh) and op.name.startswith(_INDEXING):
            return self._whole(self._apply(op, self._whole(args)))
        results = self._apply(op, args)
        out = op.outputs[0] if op.name in _MEETS_WEIGHTS else None
        if out is not None and self.window.is_contiguous(out):
            return [split_rows(results[0], out.row_dim, self.mesh)]
        return results

    def _apply(self, op: Op, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if _has_leading_dims(op) and self.target.platform == "cpu":
            return [_flat_matmul(op, *args)]
        if op.name == "conv_general_dilated" and self._may_be_partly_replicated(op):
            return [_manual_convolution(op, self.mesh, *args)]
        if _is_narrow_lookup(op):
            # A GPU adds up a scatter in the table's type, where 16 bits stop counting at 256.
            table = jnp.asarray(args[0], wide(op.inputs[0].dtype))
            return [x.astype(op.outputs[0].dtype) for x in apply(op, [table, *args[1:]])]
        if op.name == "cumsum":
            # In JAX 0.10.2, XLA merges the gradient of a slice into that of a short cumulative sum
            # wrongly, for some row counts. The barrier keeps them apart.
            return list(lax.optimization_barrier(apply(op, args)))
        return apply(op, args)

    def _may_be_partly_replicated(self, op: Op) -> bool:
        """Whether XLA might split a convolution over some devices, and repeat it on the others."""
        if self.manual or ROWS.size(self.mesh) == 1:
            return False
        groups = op.params["feature_group_count"] * op.params["batch_group_count"]
        return bool(TENSOR.size(self.mesh) > 1 or groups > 1)

    def _whole(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return list(lax.with_sharding_constraint(list(arrays), NamedSharding(self.mesh, P())))


# The gradient of each of these is a scatter. Over rows that the devices do not divide, XLA's
# partitioner (in JAX 0.10.2) aborts on some scatters, so they run whole.
_INDEXING = ("gather", "scatter", "sort", "top_k")


def split_rows(array: jax.Array, dim: int | None, mesh: Mesh) -> Any:
    """Ask for rows to be split over the data axis, leaving the other dims to XLA."""
    if dim is None or ROWS.size(mesh) == 1:
        return array
    spec = P(*(ROWS.on(mesh).names if i == dim else P.UNCONSTRAINED for i in range(array.ndim)))
    return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def can_be_manual(graph: Graph) -> bool:
    """Whether a graph holds nothing that must see the whole mesh, such as its own `shard_map`."""

    def needs_mesh(name: str, params: Mapping[str, Any]) -> bool:
        inner = (eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
        return name in _NEED_MESH or any(needs_mesh(e.primitive.name, e.params) for e in inner)

    unknown = (op for op in graph.walk() if op.effect or is_unknown(op))
    return not any(op.effect == "other" or needs_mesh(op.name, op.params) for op in unknown)


def _on_whole_arrays(op: Op, mesh: Mesh, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Run an opaque operation in a replica with every axis manual, as callbacks and kernels need.

    Each device of the tensor axis runs all of it, and only the first one prints.
    """

    def run(numbers: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        own = [
            x.astype(v.dtype) if is_inexact(v) else x
            for x, v in zip(arrays, op.inputs, strict=True)
        ]
        own = [v.data if v.constant else x for x, v in zip(own, op.inputs, strict=True)]
        if op.outputs:
            return list(apply(op, own))
        return list(lax.cond(numbers[0] == 0, lambda: apply(op, own), list))

    axis = TensorAxis(mesh, manual=True)
    each = axis.each(run, [0, *[None] * len(args)], None)
    # What is whole gets its gradient by a sum, and XLA's CPU backend aborts on one in bfloat16.
    args = [
        jnp.asarray(x, wide(v.dtype)) if is_inexact(v) else x
        for x, v in zip(args, op.inputs, strict=True)
    ]
    numbers = jnp.arange(axis.size)
    with axis.context():
        if op.outputs:
            return list(each(numbers, *args))
        # Differentiating a scan drops a `shard_map` that only prints, but not a loop around one.
        shown = lax.stop_gradient(args)
        lax.while_loop(lambda again: again, lambda _: bool(each(numbers, *shown)), True)
        return []


def _manual_convolution(op: Op, mesh: Mesh, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A convolution that each replica runs on its own images, under `shard_map`.

    In JAX 0.10.2, XLA's partitioner adds up the terms of a grouped or spatially split convolution
    over every device, even those that hold copies. That multiplies a result or a kernel's gradient
    by the size of the other mesh axis. Left with one axis, it has no copies to count.
    """
    numbers = op.params["dimension_numbers"]
    rows, made = numbers.lhs_spec[0], numbers.out_spec[0]
    grouped = op.params["batch_group_count"] > 1  # Its images belong to groups, so they stay whole.

    def convolve(*parts: jax.Array) -> jax.Array:
        (result,) = apply(op, [x.astype(v.dtype) for x, v in zip(parts, op.inputs, strict=True)])
        return jnp.asarray(result)

    # What is whole gets its gradient by a sum, and XLA's CPU backend aborts on one in bfloat16.
    kernel = kernel.astype(wide(kernel.dtype))
    if grouped:
        images = images.astype(wide(images.dtype))
    else:
        count = images.shape[rows]
        images = lengthened(images, rows, count + -count % ROWS.size(mesh))
    result = jax.shard_map(
        convolve,
        mesh=mesh,
        in_specs=(ROWS.on(mesh).spec(None if grouped else rows), P()),
        out_specs=ROWS.on(mesh).spec(None if grouped else made),
        axis_names=manual_axes(mesh),
        check_vma=False,
    )(images, kernel)
    return lax.slice_in_dim(result, 0, op.outputs[0].shape[made], axis=made)


def _is_narrow_lookup(op: Op) -> bool:
    """Whether it reads a 16-bit table, such as an embedding, whose entries it may read often."""
    if op.name != "gather" or op.params["unique_indices"] or not is_inexact(table := op.inputs[0]):
        return False
    shared = table.row_dim is None and not op.params["dimension_numbers"].operand_batching_dims
    return shared and wide(table.dtype) != table.dtype


def _has_leading_dims(op: Op) -> bool:
    """Whether this is a matmul of `[b, s, ..., d]` by a weight."""
    if op.name != "dot_general":
        return False
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    free = op.inputs[0].ndim - len(summed)
    return not batch and free > 1 and min(summed, default=0) == free


def _flat_matmul(op: Op, left: jax.Array, right: jax.Array) -> Any:
    """XLA's CPU backend is much faster at the weight's gradient if the leading dims are one."""
    (summed, right_summed), batch = op.params["dimension_numbers"]
    free = min(summed)
    flat = jnp.reshape(left, (math.prod(left.shape[:free]), *left.shape[free:]))
    numbers = ((tuple(dim - free + 1 for dim in summed), right_summed), batch)
    (result,) = bind(op.primitive, {**op.params, "dimension_numbers": numbers}, [flat, right])
    return result.reshape(*left.shape[:free], *result.shape[1:])
