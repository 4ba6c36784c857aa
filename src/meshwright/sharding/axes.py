"""The axes of a stage's mesh, by role. No other module spells their names.

A role is a job that some of the axes do together, and an axis may have several: the replicas that
split a batch's rows also share out the state. The `data * context` devices of a stage, its *pool*,
are divided twice, once for the batch and once for the state, so each part has an axis:

| | splits rows | splits the sequence |
| --- | --- | --- |
| across shard groups | `replica` | `replica_context` |
| within a shard group | `data` | `context` |
| within an expert group | `expert` | `expert_context` |

A mesh has `data` and `tensor`, and those of the others that have more than one device.
"""

import dataclasses
import functools
import math
from typing import Any

from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error
from meshwright.sharding.layouts import AxisSizes, Shape, axes_of, spec_of, with_axes

_DATA, _TENSOR = AXIS_NAMES = ("data", "tensor")
"""The axes that a user's layouts may name."""

_POOL = ("replica", "replica_context", _DATA, "context", "expert", "expert_context")

Axes = Mesh | AbstractMesh | AxisSizes


@functools.cache
def axis_sizes(
    data: int = 1, tensor: int = 1, context: int = 1, group: int | None = None, expert: int = 1
) -> AxisSizes:
    """A stage's mesh for a plan's degrees, from the outermost axis to the innermost.

    >>> axis_sizes(data=8, context=2, group=4)
    {'replica': 4, 'data': 2, 'context': 2, 'tensor': 1}
    """
    pool = data * context
    group = group or pool
    _check_divides("shard_group", group, f"data * context = {pool}", pool)
    whole = f"data * context = {pool}" if group == pool else f"shard_group={group}"
    _check_divides("expert", expert, whole, group)
    sizes: list[int] = []
    for devices in (expert, group // expert, pool // group):
        sequence = math.gcd(context, devices)
        context, sizes = context // sequence, [devices // sequence, sequence, *sizes]
    pairs = zip(_POOL, sizes, strict=True)
    return {**{name: n for name, n in pairs if n > 1 or name == _DATA}, _TENSOR: tensor}


def _check_divides(name: str, size: int, what: str, devices: int) -> None:
    if devices % size:
        fits = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise Error(f"{name}={size} does not divide {what}. Use one of {fits}.")


@dataclasses.dataclass(frozen=True)
class Role:
    """Mesh axes that split one dim of an array together.

    >>> TENSOR.dim(P("data", "tensor")), ROWS.without(P("data", "tensor")) == TENSOR.spec(1)
    (1, True)
    """

    names: tuple[str, ...]

    def on(self, mesh: Axes) -> "Role":
        """With only the axes that a mesh has, as a layout or a collective must name them."""
        return Role(tuple(name for name in self.names if name in _sizes(mesh)))

    def __sub__(self, other: "Role") -> "Role":
        return Role(tuple(name for name in self.names if name not in other.names))

    def size(self, mesh: Axes) -> int:
        """The number of devices along these axes."""
        return math.prod(_sizes(mesh).get(name, 1) for name in self.names)

    def stride(self, mesh: Axes) -> int:
        """How far apart the nearest two of those devices are in the mesh."""
        sizes = list(_sizes(mesh).items())
        last = max((i for i, (a, n) in enumerate(sizes) if a in self.names and n > 1), default=0)
        return math.prod(n for _, n in sizes[last + 1 :])

    def span(self, mesh: Axes) -> int:
        """The size of the blocks of neighbours in which each group of those devices lies."""
        sizes = list(_sizes(mesh).items())
        first = min(
            (i for i, (a, n) in enumerate(sizes) if a in self.names and n > 1), default=None
        )
        return 1 if first is None else math.prod(n for _, n in sizes[first:])

    def index(self, mesh: Axes, device: Any) -> Any:
        """The place along these axes of the device that has this number in the pool."""
        if self.size(mesh) == POOL.size(mesh):
            return device
        found, stride = 0, 1
        for name in reversed(POOL.on(mesh).names):
            device, place = divmod(device, _sizes(mesh)[name])
            if name in self.names:
                found, stride = found + place * stride, stride * _sizes(mesh)[name]
        return found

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
        """`spec`, also split over these axes if a dim other than `keep` divides."""
        return with_axes(spec, shape, sizes, self.on(sizes).names, keep)


def _sizes(mesh: Axes) -> AxisSizes:
    return mesh.shape if isinstance(mesh, Mesh | AbstractMesh) else mesh


def on_mesh(spec: P, mesh: Axes) -> P:
    """A user's layout, in which "data" stands for all the axes that shard state."""
    state = STATE.on(mesh).names
    if state == (_DATA,):
        return spec
    entries = axes_of(spec, 0)
    return spec_of([tuple(x for n in e for x in (state if n == _DATA else (n,))) for e in entries])


POOL = Role(_POOL)
"""Every axis but the tensor axis. Each of these devices has its own part of a gradient."""
ROWS = Role(_POOL[0::2])
"""Data parallelism: these split a batch's rows. A *replica* is one place along them."""
CONTEXT = Role(_POOL[1::2])
"""Context parallelism: these split each row's sequence."""
STATE = Role(_POOL[2:])
"""ZeRO: these share out optimizer state, gradients and weights."""
EXPERT = Role(_POOL[4:])
"""Expert parallelism: these share out the experts."""
TENSOR = Role((_TENSOR,))
"""Tensor parallelism: these split each layer's matmuls."""
