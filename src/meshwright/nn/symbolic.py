"""Building a layer with symbolic sizes, for `mw.analyze`."""

import inspect
import re
from typing import Any

import jax
from flax import nnx

from meshwright.errors import Error, whole_number
from meshwright.formulas import names_in
from meshwright.variables.subclasses import extend

_SIZES = re.compile(r"\w*features|num_embeddings|channels|kernel_size")


def checked_size(name: str, size: Any) -> Any:
    """The setting `name`, once it is known to be a positive integer or a symbol."""
    return size if jax.export.is_symbolic_dim(size) else whole_number(name, size)


def with_symbolic_sizes(cls: Any) -> Any:
    """A subclass that skips its initializers, which need numbers, if a size is symbolic."""
    signature = inspect.signature(cls.__init__)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, arg in [
            *zip(list(signature.parameters)[1:], args, strict=False),
            *kwargs.items(),
        ]:
            _refuse_written_symbols(name, arg)
        given = (x for arg in (*args, *kwargs.values()) for x in _items(arg))
        if not any(map(jax.export.is_symbolic_dim, given)):
            cls.__init__(self, *args, **kwargs)
            return
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name.endswith("_init"):
                bound.arguments[name] = nnx.initializers.zeros
            elif name == "kernel_size" and issubclass(cls, nnx.Conv):
                bound.arguments[name] = _items(value)
        cls.__init__(*bound.args, **bound.kwargs)

    return extend(cls, (), {"__init__": __init__})


def _refuse_written_symbols(name: str, argument: Any) -> None:
    """A `Spec` takes text and SymPy expressions, so that they are easily tried here too."""
    written = (isinstance(x, str) or names_in(x) for x in _items(argument))
    if _SIZES.fullmatch(name) and any(written):
        raise Error(
            f"{name} must be an integer, not {argument!r}. For a symbol, give init a parameter: "
            "mw.analyze(lambda d: Linear(d, 4 * d, rngs=...), ...)."
        )


def _items(argument: Any) -> tuple[Any, ...]:
    return tuple(argument) if isinstance(argument, tuple | list) else (argument,)
