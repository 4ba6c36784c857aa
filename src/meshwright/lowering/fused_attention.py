"""Running cuDNN's attention on each device's own rows and heads.

JAX's partitioning rule for the kernel raises unless the queries, keys and values happen to be split
alike, and always under a `shard_map` over some of the axes. So here every axis is manual.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Op
from meshwright.ir.interpreter import apply
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.table import dims_of
from meshwright.parallel.state import DATA, TENSOR

# The mesh axis for each label of the kernel's rule: the rows, and the heads.
_MESH_AXES = {0: DATA, 1: TENSOR}


def attend(op: Op, args: Sequence[jax.Array], mesh: Mesh, manual: bool) -> Sequence[Any]:
    """Either pass of the kernel. With `manual`, the data axis is manual already."""
    if mesh.shape[TENSOR] == 1 and (manual or mesh.shape[DATA] == 1):
        return apply(op, args)
    rule, names = dims_of(op), (TENSOR,) if manual else mesh.axis_names
    assert rule is not None
    split: dict[int | None, str] = {
        label: name
        for label, name in _MESH_AXES.items()
        if name in names and _divides(mesh.shape[name], label, rule, args)
    }
    given, made = ([P(*map(split.get, x)) for x in side] for side in (rule.inputs, rule.outputs))
    each: Callable[..., Any] = jax.shard_map(
        lambda *parts: list(apply(op, parts)),
        mesh=None if manual else mesh,
        in_specs=tuple(given),
        out_specs=made,
        axis_names=frozenset(names),
        check_vma=False,
    )
    # A pipeline traces a replica's work before it enters the replica's `shard_map`.
    replica = mesh.abstract_mesh.update_axis_types({DATA: AxisType.Manual})
    with jax.sharding.use_abstract_mesh(replica) if manual else contextlib.nullcontext():
        return list(each(*args))


def _divides(parts: int, label: int, rule: Dims, args: Sequence[jax.Array]) -> bool:
    """Whether every operand that the kernel reads has equal parts along the label."""
    return all(
        label in labels and array.shape[labels.index(label)] % parts == 0
        for array, labels in zip(args, rule.inputs, strict=True)
        if array.size
    )
