"""Equinox: floating-point arrays are trained, and an `eqx.nn.State` beside the model is state."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax

from meshwright.errors import Error, listing
from meshwright.frontends.base import Arrays, Parts, T, check_unique, is_array, is_inexact, path_of
from meshwright.frontends.pytree import PytreeFrame


@dataclasses.dataclass(frozen=True)
class EquinoxFrame:
    whole: PytreeFrame
    indices: Mapping[Any, str]
    """The path of each `StateIndex` in the model, by its key in a `State`."""
    state: frozenset[str]

    def build(self, arrays: Arrays) -> Any:
        return self.whole.build(arrays)

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        model = self.build(arrays)
        result = fn(model if training else eqx.nn.inference_mode(model))
        after = {
            path: leaf
            for state in filter(_is_state, jax.tree.leaves(result, _is_state))
            for path, leaf in _state_leaves(state, self.indices)
            if path in self.state
        }
        return jax.tree.map(lambda x: None if _is_state(x) else x, result, is_leaf=_is_state), after

    def tree(self, trained: Arrays) -> Any:
        tree = self.whole.tree(trained)
        if isinstance(tree, tuple | list) and len(tree) == 2 and _is_state(tree[1]):
            return tree[0]
        return tree


def accepts(model: Any) -> bool:
    """Whether `model` is an Equinox module, or a container of them."""
    return any(map(_is_module, jax.tree.leaves(model, _is_module)))


def split(model: Any) -> Parts:
    """Take an Equinox model apart. A Python float is a setting, as it is to `eqx.filter_grad`."""
    indices = {
        node.marker: path_of(keys)
        for keys, node in jax.tree.leaves_with_path(model, _is_index)
        if _is_index(node)
    }
    state: set[str] = set()
    leaves, trainable = [], set()
    for keys, node in jax.tree.leaves_with_path(model, lambda x: _is_index(x) or _is_state(x)):
        if _is_state(node):
            found = _state_leaves(node, indices)
            state.update(path for path, _ in found)
        else:
            found = [(path_of((*keys, *rest)), x) for rest, x in jax.tree.leaves_with_path(node)]
            if is_array(node) and is_inexact(node):
                trainable.add(path_of(keys))
        leaves += found
    paths = tuple(path for path, _ in leaves)
    check_unique(paths)
    static = {path: leaf for path, leaf in leaves if not is_array(leaf)}
    whole = PytreeFrame(jax.tree.structure(model), paths, static)
    return Parts(
        EquinoxFrame(whole, indices, frozenset(state)),
        {path: leaf for path, leaf in leaves if is_array(leaf)},
        frozenset(trainable),
        review=functools.partial(_review, list(indices.values()), state),
    )


def _state_leaves(state: Any, indices: Mapping[Any, str]) -> list[tuple[str, Any]]:
    """The arrays of a `State`, each under the path of the `StateIndex` that it belongs to."""
    values, markers = state.tree_flatten()
    if not all(marker in indices for marker in markers):
        raise Error(
            "An eqx.nn.State holds entries for another model than the one from init. "
            "Make both with eqx.nn.make_with_state."
        )
    return [
        ("/".join(filter(None, [indices[marker], path_of(keys)])), leaf)
        for marker, value in zip(markers, values, strict=True)
        for keys, leaf in jax.tree.leaves_with_path(value)
    ]


def _review(
    indices: list[str], state: Collection[str], written: Collection[str], frozen: Collection[str]
) -> None:
    if indices and not state:
        raise Error(
            f"The model keeps state at {listing(indices)}, and init returns no eqx.nn.State.\n"
            "Return the pair from eqx.nn.make_with_state(Model)(...); the loss gets that pair."
        )
    if state and not written:
        raise Error(
            "The loss does not return the new eqx.nn.State, so the state would never change.\n"
            "Return (loss, state), or put the state anywhere in aux."
        )


def _is_module(node: Any) -> bool:
    return isinstance(node, eqx.Module)


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_state(node: Any) -> bool:
    return isinstance(node, eqx.nn.State)
