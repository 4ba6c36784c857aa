"""Flax Linen: `params` are trained, and the collections that the loss returns are state.

A Linen model is a plain pytree, so its type says nothing. What the loss passes to `apply` does.
"""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.linen.spmd import logical_to_mesh_axes
from jax.sharding import PartitionSpec as P

from meshwright.errors import Error, listing
from meshwright.frontends import pytree
from meshwright.frontends.base import Arrays, Parts, T, is_array, path_of
from meshwright.frontends.linen_usage import PARAMS, Usage, rehearse

_STATISTICS = "batch_stats"
# The customary collections for `sow`. They are results of one call, and are never fed back.
_SOWN = frozenset({"intermediates", "losses"})
_DIFFERENTIATED = frozenset({PARAMS, OVERWRITE_WITH_GRADIENT})


class Place(NamedTuple):
    """Where a collection lies in a pytree."""

    parent: str
    name: str

    def __str__(self) -> str:
        return f"{self.parent}/{self.name}".removeprefix("/")


Collections = dict[Place, dict[str, str]]
"""For each collection, the paths of its arrays in the pytree, by their paths in the collection."""


@dataclasses.dataclass(frozen=True)
class LinenFrame:
    whole: pytree.PytreeFrame
    state: Collections

    def build(self, arrays: Arrays) -> Any:
        return self.whole.build(arrays)

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        with (usage := Usage(arrays)).watching():
            result, replaced = self.whole.call(arrays, fn, training, trained)
        _check_names(usage, set(trained))
        state = {path for own in self.state.values() for path in own.values()}
        parameters = {p: x for p, x in usage.latest.items() if usage.passed_in.get(p) == PARAMS}
        after = {p: x for p, x in {**replaced, **parameters}.items() if p not in state}
        if not state:
            return result, after

        flat = jax.tree.leaves_with_path(result)
        leaves, names = [leaf for _, leaf in flat], {place.name for place in self.state}
        found: dict[Place, dict[str, int]] = collections.defaultdict(dict)
        for i, (keys, _) in enumerate(flat):
            for place, rest in _places(path_of(keys), names):
                found[place][rest] = i
        for place, indices in found.items():
            returned = {rest: flat[i][1] for rest, i in indices.items()}
            own = self._owner(place, returned, arrays, usage, trained)
            for rest in returned.keys() & own.keys():
                if after.setdefault(own[rest], returned[rest]) is not returned[rest]:
                    raise Error(
                        f"The loss returns two new values of '{own[rest]}'.\nGive each apply the "
                        "collections that the one before it returned, and return only the last."
                    )
                leaves[indices[rest]] = None
        return jax.tree.unflatten(jax.tree.structure(result), leaves), after

    def tree(self, trained: Arrays) -> Any:
        return self.whole.tree(trained)

    def _owner(
        self, found: Place, returned: Arrays, arrays: Arrays, usage: Usage, trained: Collection[str]
    ) -> Mapping[str, str]:
        """The model's collection whose new value the loss returned at `found`, if there is one."""
        shapes = {name: jnp.shape(leaf) for name, leaf in returned.items()}
        origins = {usage.origin(leaf) for leaf in returned.values()}

        def evidence(place: Place) -> tuple[bool, ...]:
            """A transformation around `apply` hides the origins, and then the rest decides."""
            own, key = self.state[place], place.parent.rpartition("/")[2]
            return (
                not origins.isdisjoint(own.values()),
                shapes == {name: arrays[path].shape for name, path in own.items()},
                not key.isdigit() and key in found.parent.split("/"),
                any(path.startswith(f"{place.parent}/") for path in trained),
            )

        candidates = {
            place: evidence(place)
            for place, own in self.state.items()
            if place.name == found.name and own.keys() & returned.keys()
        }
        best = [place for place, score in candidates.items() if score == max(candidates.values())]
        if len(best) > 1:
            raise Error(
                f"The '{found.name}' that the loss returns fit {listing([*map(str, best)])} "
                "alike.\nKeep the networks in a dictionary, and return each one's collections "
                "under its key, as in aux = {'generator': updates}."
            )
        return self.state[best[0]] if best else {}


def accepts(model: Any) -> bool:
    """Any pytree may hold Linen's variables. One that holds none trains as a plain pytree."""
    return True


def split(model: Any, exercise: Callable[[Any], Any] | None) -> Parts:
    """Take a pytree apart. `exercise(model)` shows which of its entries are Linen's state."""
    parts = pytree.split(model)
    whole, paths = parts.frame, list(parts.arrays)
    assert isinstance(whole, pytree.PytreeFrame)
    parameters = _paths(_in_model(paths, ()), {PARAMS})
    usage = Usage({})
    if exercise is not None and 0 < len(parameters) < len(paths):
        usage = rehearse(lambda arrays: exercise(whole.build(arrays)), parts.arrays)
    found = _in_model(paths, usage.given | {_STATISTICS, OVERWRITE_WITH_GRADIENT})
    untrained = (usage.mutable | _SOWN | {_STATISTICS}) - _DIFFERENTIATED
    state = {place: own for place, own in found.items() if place.name in untrained - _SOWN}
    changing = _paths(state, usage.written | {_STATISTICS})
    others = _paths(found, usage.given - untrained - _DIFFERENTIATED) & parts.trainable
    return dataclasses.replace(
        parts,
        frame=LinenFrame(whole, state),
        trainable=parts.trainable - _paths(found, untrained),
        overwritten=parts.trainable & _paths(found, {OVERWRITE_WITH_GRADIENT}),
        annotations=_annotations(model),
        review=functools.partial(_review, changing, others, parameters),
    )


def _places(path: str, names: Collection[str]) -> Iterator[tuple[Place, str]]:
    """Each collection of these names in which `path` may lie, with the rest of the path."""
    keys = path.split("/")
    for i, key in enumerate(keys[:-1]):
        if key in names:
            yield Place("/".join(keys[:i]), key), "/".join(keys[i + 1 :])


def _in_model(paths: Sequence[str], names: Collection[str]) -> Collections:
    """A model's `params` and its collections of these names. What lies inside one is a layer."""
    places = {path: list(_places(path, {PARAMS, *names})) for path in paths}
    # What holds `params` is no collection, whatever its name, as in {"params": net.init(...)}.
    wrappers = {p.parent for each in places.values() for p, _ in each if p.name == PARAMS}
    found: Collections = collections.defaultdict(dict)
    for path, each in places.items():
        for place, rest in [pair for pair in each if str(pair[0]) not in wrappers][:1]:
            found[place][rest] = path
    return found


def _paths(found: Collections, names: Collection[str]) -> set[str]:
    return {path for place, own in found.items() if place.name in names for path in own.values()}


def _annotations(model: Any) -> dict[str, P]:
    """The spec of each `nn.Partitioned` box, after the logical axis rules if there are any."""
    specs = {}
    for keys, box in jax.tree.leaves_with_path(model, lambda x: isinstance(x, linen.Partitioned)):
        if isinstance(box, linen.Partitioned) and is_array(box.value):
            logical = isinstance(box, linen.LogicallyPartitioned)
            rules = logical and (getattr(box, "rules", None) or linen.get_logical_axis_rules())
            spec = logical_to_mesh_axes(box.names, rules) if rules else None
            specs[path_of((*keys, "value"))] = box.get_partition_spec() if spec is None else spec
    return specs


def _check_names(usage: Usage, trained: Collection[str]) -> None:
    """Raise if the model keeps state under another name than Linen's, where it looks trainable."""
    changing = (usage.written | {_STATISTICS}) - _DIFFERENTIATED
    for path, name in usage.passed_in.items():
        if name in changing and path in trained:
            raise Error(
                f"The loss gives '{path}' to Linen as part of the collection '{name}', so it is "
                "state, but it would be trained.\nReturn the whole dictionary of Linen's init from "
                f"init, with its keys '{PARAMS}' and '{name}', or list the path in frozen."
            )


def _review(
    changing: set[str],
    others: set[str],
    parameters: set[str],
    written: Collection[str],
    frozen: Collection[str],
) -> None:
    if lost := sorted(changing.difference(written, frozen)):
        raise Error(
            f"The loss returns no new value of {listing(lost)}, so that state would never change."
            "\nCall `out, updates = net.apply(variables, ..., mutable=[...])`, and put `updates`, "
            "as it is, anywhere in aux. To keep the state fixed, list its paths in frozen."
        )
    if parameters.difference(frozen) and (trained := sorted(others.difference(frozen))):
        warnings.warn(
            f"{listing(trained)} will be trained beside '{PARAMS}', since the loss never makes "
            "that collection mutable. If it holds constants, list its paths in frozen.",
            stacklevel=2,
        )
