"""The variables of a model with adapters: its own, in 16 bits if exact, and the factors."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.adapters.factors import IN, LACKS, Adapters, factor_paths, kept
from meshwright.errors import Error, listing
from meshwright.frontends.base import Arrays, Frame, T, wide
from meshwright.ir.graph import Graph
from meshwright.ir.trace import trace
from meshwright.variables.abstract_model import AbstractModel

# Apart from the keys that `init` and the steps fold out of the seed.
_STREAM = 0x10AA


def narrowed(model: AbstractModel, frozen: Collection[str], dtype: Any) -> AbstractModel:
    """With the frozen matrices in `dtype` if `init` only widens them from it, as loading does."""
    makers, values = (
        model.graph.producers(),
        dict(zip(model.shapes, model.graph.outputs, strict=True)),
    )
    for path in frozen:
        if (op := makers.get(values[path])) is not None and op.name == "convert_element_type":
            (source,), widens = op.inputs, values[path].dtype == wide(op.inputs[0].dtype)
            if dtype is not None and source.dtype == dtype and widens and source.ndim > 1:
                values[path] = source
    return _with_values(model, model.graph.ops, values)


def adapted(
    base: AbstractModel, held: AbstractModel, adapters: Adapters, seed: int
) -> AbstractModel:
    """`held`, which is `base` with some weights narrowed, and the factors as PEFT starts them."""
    if strangers := [p for p, x in adapters.roles.items() if len(x) != _rank(base, p)]:
        raise Error(
            f"The adapters for {listing(strangers)} are for another model. Call mw.lora last."
        )
    if taken := base.shapes.keys() & adapters.paths:
        raise Error(f"The model has a variable {listing(sorted(taken))} already. Rename it.")
    alike = collections.defaultdict(list)
    for path, roles in adapters.roles.items():
        alike[base.shapes[path].shape, roles, wide(base.shapes[path].dtype)].append(path)

    def factors() -> list[jax.Array]:
        found, key = dict[str, jax.Array](), jax.random.fold_in(jax.random.key(seed), _STREAM)
        for number, ((shape, roles, dtype), paths) in enumerate(alike.items()):
            down, up = ((*kept(shape, roles, lacks), adapters.rank) for lacks in LACKS)
            bound = math.prod(n for n, role in zip(shape, roles, strict=True) if role == IN) ** -0.5
            own = jax.random.fold_in(key, number)
            drawn = jax.random.uniform(own, (len(paths), *down), dtype, -bound, bound)
            for path, first in zip(paths, drawn, strict=True):
                found.update(zip(factor_paths(path), (first, jnp.zeros(up, dtype)), strict=True))
        return [found[path] for path in adapters.paths]

    new = trace(factors, [])
    paths, outputs = (*held.shapes, *adapters.paths), (*held.graph.outputs, *new.outputs)
    return dataclasses.replace(
        _with_values(held, (*held.graph.ops, *new.ops), dict(zip(paths, outputs, strict=True))),
        frame=AdaptedFrame(base.frame, base.shapes, adapters),
        trainable=base.trainable.union(adapters.paths),
    )


def _rank(model: AbstractModel, path: str) -> int | None:
    return model.shapes[path].ndim if path in model.shapes else None


def _with_values(model: AbstractModel, ops: Any, values: Mapping[str, Any]) -> AbstractModel:
    shapes = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in values.items()}
    return dataclasses.replace(model, shapes=shapes, graph=Graph((), ops, tuple(values.values())))


@dataclasses.dataclass(frozen=True)
class AdaptedFrame:
    """Builds the user's own model, with the adapters merged in. A step never does."""

    base: Frame
    shapes: Mapping[str, jax.ShapeDtypeStruct]
    adapters: Adapters

    def variable(self, path: str, read: Callable[[str], Any]) -> Any:
        """One of the user's variables, in its own type. `read` gives those that are held."""
        array, dtype = self.adapters.merged(path, read), self.shapes[path].dtype
        return array if array.dtype == dtype else array.astype(dtype)

    def build(self, arrays: Arrays) -> Any:
        return self.base.build({p: self.variable(p, arrays.__getitem__) for p in self.shapes})

    def call(
        self, arrays: Arrays, fn: Callable[[Any], T], training: bool, trained: Collection[str]
    ) -> tuple[T, Arrays]:
        merged = {p: self.adapters.merged(p, arrays.__getitem__) for p in self.shapes}
        typed = {
            p: x.astype(arrays[p].dtype) if p in self.adapters.roles else x
            for p, x in merged.items()
        }
        moved = [*self.adapters.roles, *(path for path in trained if path in self.shapes)]
        return self.base.call(typed, fn, training, moved)

    def tree(self, trained: Arrays) -> Any:
        return dict(trained)
