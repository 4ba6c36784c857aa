"""The axes of a stage's mesh, by role. No other module spells their names.

A role is a job that some of the axes do together, and an axis may have several: the replicas that
split a batch's rows also share out the state.
"""

import dataclasses
import math

from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from meshwright.sharding.layouts import AxisSizes, Shape, axes_of, spec_of, with_axis

_DATA, _TENSOR = AXIS_NAMES = ("data", "tensor")


def axis_sizes(data: int = 1, tensor: int = 1) -> dict[str, int]:
    """A stage's mesh for a plan's degrees, from the outermost axis to the innermost."""
    return {_DATA: data, _TENSOR: tensor}


@dataclasses.dataclass(frozen=True)
class Role:
    """Mesh axes that split one dim of an array together.

    >>> TENSOR.dim(P("data", "tensor")), ROWS.without(P("data", "tensor")) == TENSOR.spec(1)
    (1, True)
    """

    names: tuple[str, ...]

    def size(self, mesh: Mesh | AbstractMesh | AxisSizes) -> int:
        """The number of devices along these axes."""
        sizes = mesh.shape if isinstance(mesh, Mesh | AbstractMesh) else mesh
        return math.prod(sizes[name] for name in self.names)

    def spec(self, dim: int | None = 0) -> P:
        """The layout that splits one dim, if any, over these axes alone."""
        return P() if dim is None else spec_of([()] * dim + [self.names])

    def dim(self, spec: P) -> int | None:
        """The dim that `spec` splits over these axes, perhaps with others."""
        split = enumerate(axes_of(spec, 0))
        return next((i for i, entry in split if not set(entry).isdisjoint(self.names)), None)

    def own_dim(self, spec: P) -> int | None:
        """The dim that `spec` splits over these axes and no others, as a `shard_map` needs."""
        return next((i for i, entry in enumerate(axes_of(spec, 0)) if entry == self.names), None)

    def splits(self, spec: P) -> bool:
        return self.dim(spec) is not None

    def without(self, spec: P) -> P:
        """`spec`, gathered over these axes."""
        return spec_of([tuple(n for n in e if n not in self.names) for e in axes_of(spec, 0)])

    def added(self, spec: P, shape: Shape, sizes: AxisSizes, keep: int | None = None) -> P:
        """`spec`, also split over these axes wherever a dim other than `keep` divides."""
        for name in self.names:
            spec = with_axis(spec, shape, sizes, name, keep)
        return spec


ROWS = Role((_DATA,))
"""Data parallelism: these split a batch's rows. A *replica* is one place along them."""
STATE = Role((_DATA,))
"""ZeRO: these share out optimizer state, gradients and weights."""
TENSOR = Role((_TENSOR,))
"""Tensor parallelism: these split each layer's matmuls."""
