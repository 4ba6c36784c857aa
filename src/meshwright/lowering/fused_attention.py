"""Running cuDNN's attention on each device's own rows and heads.

JAX's partitioning rule for the kernel raises unless the queries, keys and values happen to be split
alike, and always under a `shard_map` over some of the axes. So here every axis is manual.
"""

from collections.abc import Sequence

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from meshwright.ir.graph import Op
from meshwright.ir.interpreter import apply
from meshwright.ir.ops.dims import Dims
from meshwright.ir.ops.table import dims_of
from meshwright.parallel.tensor.collectives import TensorAxis
from meshwright.sharding.axes import ROWS, TENSOR

# The role that splits each label of the kernel's rule: the rows, and the heads.
_ROLES = {0: ROWS, 1: TENSOR}


def attend(op: Op, args: Sequence[jax.Array], mesh: Mesh, manual: bool) -> Sequence[jax.Array]:
    """Either pass of the kernel. With `manual`, the replicas are manual already."""
    if TENSOR.size(mesh) == 1 and (manual or ROWS.size(mesh) == 1):
        return apply(op, args)
    rule, axis = dims_of(op), TensorAxis(mesh, manual)
    assert rule is not None
    split: dict[int | None, tuple[str, ...]] = {
        label: role.names
        for label, role in _ROLES.items()
        if role.names[0] in axis.names and _divides(role.size(mesh), label, rule, args)
    }
    given, made = ([P(*map(split.get, x)) for x in side] for side in (rule.inputs, rule.outputs))
    with axis.context():
        return list(axis.shard_map(lambda *parts: list(apply(op, parts)), given, made)(*args))


def _divides(parts: int, label: int, rule: Dims, args: Sequence[jax.Array]) -> bool:
    """Whether every operand that the kernel reads has equal parts along the label."""
    return all(
        label in labels and array.shape[labels.index(label)] % parts == 0
        for array, labels in zip(args, rule.inputs, strict=True)
        if array.size
    )
