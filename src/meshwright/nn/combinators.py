"""Layer combinators such as `Sequential` and `Residual`. A tuple is the next layer's inputs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import nnx

from meshwright.cost.declared import call_declared
from meshwright.cost.symbols import is_analysing
from meshwright.errors import Error

Layer = Callable[..., Any]


def as_tuple(result: Any) -> tuple[Any, ...]:
    """A layer's results. A named tuple is one nested value."""
    return result if type(result) is tuple else (result,)


def from_tuple(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def as_layers(layers: Iterable[Layer]) -> nnx.List[Any]:
    """These layers, with each plain function as an `Fn`, so that it has a cost of its own."""
    return nnx.List([layer if isinstance(layer, nnx.Module) else Fn(layer) for layer in layers])


def _listed(layers: tuple[Any, ...]) -> Iterable[Layer]:
    """Layers given one by one, or in one list as Keras and Equinox take them."""
    return layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers


class Fn(nnx.Module):
    """A function as a layer.

    Under `analyze`, `flops` and `outputs` get the inputs' `Spec`s. What they return replaces the
    traced forward FLOPs and the traced shapes.

    >>> from meshwright import Spec, analyze
    >>> add = lambda: Fn(lambda x, y: x + y, flops=lambda x, y: x.size + y.size)
    >>> analyze(add, Spec(("b", 6)), Spec(("b", 6))).flops
    12*b
    """

    def __init__(self, fn: Layer, flops: Layer | None = None, outputs: Layer | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"A layer must be a module or a function, not {type(fn).__name__}.")
        for name, value in (("flops", flops), ("outputs", outputs)):
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a function of the inputs' Specs, not {value!r}.")
        self.fn = fn
        self.flops = flops
        self.outputs = outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (self.flops or self.outputs) and is_analysing():
            return call_declared(lambda *x: self.fn(*x, **kwargs), args, self.flops, self.outputs)
        return self.fn(*args, **kwargs)


class Sequential(nnx.Module):
    """Applies layers in turn. With none it is the identity. Keywords go to the first."""

    def __init__(self, *layers: Layer | Sequence[Layer]) -> None:
        self.layers = as_layers(_listed(layers))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = from_tuple(args)
        for layer in self.layers:
            result = layer(*args, **kwargs)
            args, kwargs = as_tuple(result), {}
        return result


class Residual(Sequential):
    """Applies layers in turn, and adds the first input to the first result."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        change, *rest = as_tuple(super().__call__(*args, **kwargs))
        before, after = (jax.tree.map(jax.numpy.shape, tree) for tree in (args[0], change))
        if before != after:
            raise Error(
                f"Residual cannot add its input, of the shape {before}, to a result of the shape "
                f"{after}. End it with a layer that restores the shape, or use Parallel."
            )
        return from_tuple((jax.tree.map(jax.numpy.add, args[0], change), *rest))


class Parallel(nnx.Module):
    """Applies every layer to the same inputs. Gives a tuple of results, or `merge(*results)`."""

    def __init__(self, *layers: Layer | Sequence[Layer], merge: Layer | None = None) -> None:
        self.layers = as_layers(_listed(layers))
        self.merge = None if merge is None else as_layers([merge])[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = tuple(layer(*args, **kwargs) for layer in self.layers)
        return results if self.merge is None else self.merge(*results)


class Remat(nnx.Module):
    """Computes a layer again in the backward pass, in place of keeping its activations.

    `policy` is one of `jax.checkpoint_policies`, and says what is kept all the same.
    """

    def __init__(self, layer: Layer, *, policy: Callable[..., Any] | None = None) -> None:
        (self.layer,) = as_layers([layer])
        self.policy = policy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The inputs are closed over, so that those that are no arrays stay as they are.
        return nnx.remat(lambda layer: layer(*args, **kwargs), policy=self.policy)(self.layer)
