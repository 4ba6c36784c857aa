"""Plain pytrees: the floating-point leaves are trained, and there is no state."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from meshwright.frontends.base import Arrays, Parts, T, check_unique, is_array, is_inexact, path_of


@dataclasses.dataclass(frozen=True)
class PytreeFrame:
    structure: Any
    paths: tuple[str, ...]
    static: Arrays
    """The leaves that are not arrays, such as functions and sizes."""

    def build(self, arrays: Arrays) -> Any:
        leaves = {**self.static, **arrays}
        return self.structure.unflatten([leaves[path] for path in self.paths])

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        result = fn(model := self.build(arrays))
        # A loss can assign to an entry of a dictionary, which no more lasts than under `jax.grad`.
        leaves = {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(model)}
        replaced = {p: leaves[p] for p, old in arrays.items() if leaves.get(p, old) is not old}
        return result, {p: x for p, x in replaced.items() if is_array(x) and is_inexact(arrays[p])}

    def tree(self, trained: Arrays) -> Any:
        return self.structure.unflatten([trained.get(path) for path in self.paths])


def split(model: Any) -> Parts:
    """Take a pytree apart. A Python float is a weight, as it is to `jax.grad`."""
    flat, structure = jax.tree.flatten_with_path(model)
    paths = tuple(path_of(keys) for keys, _ in flat)
    check_unique(paths)
    leaves = [np.asarray(leaf) if isinstance(leaf, float) else leaf for _, leaf in flat]
    arrays = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if is_array(leaf)}
    static = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if path not in arrays}
    trainable = frozenset(path for path, array in arrays.items() if is_inexact(array))
    return Parts(PytreeFrame(structure, paths, static), arrays, trainable)
