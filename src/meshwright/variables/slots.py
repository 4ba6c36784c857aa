"""Optimizer state: which variable each of its arrays (a `Slot`) follows, and so its layout."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from meshwright.frontends.base import path_of
from meshwright.sharding.layouts import Shape, axes_of, spec_of


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of an optimizer's state."""

    path: str
    shape: Shape
    dtype: np.dtype
    owner: str | None
    """The path of its variable. Counters and rates have none."""


def find_slots(state: Any, owners: Any, shapes: Mapping[str, Shape]) -> list[Slot]:
    """Describe the leaves of `state`. `owners` is the optimizer's tree with paths for leaves.

    Optax builds state by mapping over the variables' tree, so a leaf's key path contains its
    variable's. Where several do, one with the leaf's shape wins, then the longest.
    """
    by_keys = {tuple(keys): path for keys, path in jax.tree.leaves_with_path(owners)}
    slots = []
    for keys, leaf in jax.tree.leaves_with_path(state):
        shape = tuple(leaf.shape)
        spans = [keys[i:j] for j in range(len(keys), 0, -1) for i in range(j + 1)]
        found = [by_keys[span] for span in (*spans, ()) if span in by_keys]
        same = [path for path in found if shapes[path] == shape]
        owner = next(iter(same or (found if shape else ())), None)
        slots.append(Slot(path_of(keys), shape, leaf.dtype, owner))
    return slots


def slot_spec(slot: Slot, shapes: Mapping[str, Shape], specs: Mapping[str, P]) -> P:
    """The variable's layout for state of its shape, or for a history of such. Others are whole."""
    if slot.owner is None:
        return P()
    shape = shapes[slot.owner]
    extra = len(slot.shape) - len(shape)
    if extra < 0 or slot.shape[extra:] != shape:
        return P()
    split: Sequence[tuple[str, ...]] = [()] * extra + axes_of(specs[slot.owner], len(shape))
    return spec_of(split) if extra else specs[slot.owner]
