"""`StateSharding`: the layouts of weights, gradients and optimizer state within a stage.

`shard="optimizer"` is ZeRO-1, and `shard="weights"` with `regather` is ZeRO-3 or FSDP (Rajbhandari
et al. 2020, "ZeRO").
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec as P

from meshwright.errors import listing
from meshwright.plans.plan import Plan
from meshwright.sharding.layouts import (
    Shape,
    axes_of,
    check_fit,
    resolve,
    shard_shape,
    spec_of,
    uses,
    with_axis,
)
from meshwright.task import TracedTask
from meshwright.variables.slots import slot_spec

DATA, TENSOR = "data", "tensor"


@dataclasses.dataclass(frozen=True)
class StateSharding:
    axes: Mapping[str, int]
    """The sizes of a stage's mesh axes."""
    variables: Mapping[str, P]
    """Where each variable lies between steps."""
    gradients: Mapping[str, P]
    """Where each trained variable's gradient is reduced to, and its update is computed."""
    slots: Sequence[P]
    notes: Sequence[str]

    def nbytes(self, spec: P, shape: Shape, dtype: Any) -> int:
        """The bytes of an array on one device."""
        return math.prod(shard_shape(spec, shape, self.axes)) * int(dtype.itemsize)


def state_sharding(
    task: TracedTask, plan: Plan, stacked: Mapping[str, int] | None = None
) -> StateSharding:
    """Work out and check the layouts. `stacked` gives the dim along which a variable is scanned.

    `shard` leaves that dim whole, so that a step of the scan gathers only its own layer.
    """
    axes, stacked = {DATA: plan.data, TENSOR: plan.tensor}, stacked or {}
    shapes = {path: array.shape for path, array in task.abstract_model.shapes.items()}
    pinned = resolve(plan.layouts, shapes, axes)
    written = {
        path: spec for path, spec in task.abstract_model.layouts.items() if path not in pinned
    }
    for path, spec in written.items():
        check_fit(spec, shapes[path], axes, path)
    given = dict.fromkeys(shapes, P()) | written | pinned

    def sharded(path: str | None, spec: P, shape: Shape) -> P:
        if path is None or plan.shard == "none":
            return spec
        return with_axis(
            spec, shape, axes, DATA, stacked.get(path) if shape == shapes[path] else None
        )

    split = {path: sharded(path, spec, shapes[path]) for path, spec in given.items()}
    weights = task.abstract_model.trainable if plan.shard == "weights" else frozenset()
    variables = {path: (split if path in weights else given)[path] for path in shapes}
    gradients = {path: split[path] for path in task.trained}
    slots = [sharded(s.owner, slot_spec(s, shapes, split), s.shape) for s in task.slots]

    notes = []
    wanted = [p for p in shapes if p in weights or (p in gradients and plan.shard != "none")]
    whole = [path for path in wanted if math.prod(shapes[path]) > 1 and not uses(split[path], DATA)]
    if whole and plan.data > 1:
        notes.append(
            f"shard='{plan.shard}' leaves {listing(whole)} whole on every replica: data="
            f"{plan.data} divides none of their axes. Pad an axis, or choose a data that does."
        )
    if plan.tensor > 1 and not any(uses(spec, TENSOR) for spec in variables.values()):
        notes.append(
            f"No layout uses the 'tensor' axis, so its {plan.tensor} devices repeat each other's "
            "work. Pin layouts that do, or tensor=1."
        )
    return StateSharding(axes, variables, gradients, slots, notes)


def without_data(spec: P) -> P:
    """`spec` as one replica sees it."""
    return spec_of([tuple(name for name in entry if name != DATA) for entry in axes_of(spec, 0)])
