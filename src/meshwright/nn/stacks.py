"""Scan over layers: equal layers with stacked variables, traced and compiled once."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from meshwright.errors import Error
from meshwright.nn.combinators import Layer, as_layers, as_tuple, from_tuple
from meshwright.nn.symbolic import checked_size
from meshwright.variables.abstract_model import parameters_of, takes


class _Stack(nnx.Module):
    def __init__(self, make: Callable[..., Layer], n: int, *, rngs: nnx.Rngs) -> None:
        if isinstance(make, nnx.Module) or not callable(make) or not parameters_of(make):
            raise TypeError(
                f"{type(self).__name__} takes a function that makes one layer from its own rngs, "
                f"such as `lambda rngs: Linear(8, 8, rngs=rngs)`, not {type(make).__name__}."
            )

        def one(keys: dict[str, jax.Array]) -> Any:
            own = nnx.Rngs(**keys)
            return as_layers([make(rngs=own) if takes(make, "rngs") else make(own)])[0]

        self.n = checked_size("n", n)
        keys = {name: jax.random.split(stream(), (self.n,)) for name, stream in rngs.items()}
        self.layers = nnx.vmap(one)(keys)


class Repeat(_Stack):
    """Applies `n` layers in turn with a scan. `make(rngs)` builds one.

    A layer's results replace its first inputs, and must have their shapes. Its other inputs, such
    as a mask, and keywords go to every layer unchanged.

    >>> stack = Repeat(lambda rngs: nnx.Linear(4, 4, rngs=rngs), 3, rngs=nnx.Rngs(0))
    >>> stack.layers.kernel.shape
    (3, 4, 4)
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        counts = []

        def step(carry: tuple[Any, ...], layer: Any) -> tuple[Any, ...]:
            results = as_tuple(layer(*carry, **kwargs))
            counts.append(len(results))
            carried = (*results, *carry[len(results) :])
            before, after = (jax.tree.map(jax.numpy.shape, x) for x in (carry, carried))
            if before != after:
                raise Error(
                    f"The layer in Repeat turns inputs of the shapes {before} into {after}. "
                    "Make it keep their shapes, or use Sequential."
                )
            return carried

        length = self.n if isinstance(self.n, int) else None  # A scan finds a symbolic one itself.
        scanned = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, length=length)
        return from_tuple(scanned(args, self.layers)[: counts[-1]])


class ParallelRepeat(_Stack):
    """Applies each of `n` layers to its own slice of the inputs' leading axis.

    `make(rngs)` builds one. The results are stacked, and keywords go to every layer unchanged.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for shape in map(jax.numpy.shape, jax.tree.leaves(args)):
            if shape[:1] != (self.n,):
                raise Error(
                    f"ParallelRepeat has {self.n} layers, and an input has the shape {shape}. "
                    "Give it one slice for each layer on its leading axis, or pass it by keyword."
                )
        mapped: Any = nnx.vmap(lambda layer, args: layer(*args, **kwargs), axis_size=self.n)
        return mapped(self.layers, args)
