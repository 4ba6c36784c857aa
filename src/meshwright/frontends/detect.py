"""Choosing the front end. A framework that the user has not imported is never loaded."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

from meshwright.errors import Error
from meshwright.frontends import pytree
from meshwright.frontends.attention import plain_attention
from meshwright.frontends.base import Parts
from meshwright.sharding.written import deferred


@plain_attention()
def take_apart(
    init: Callable[[], Any], exercise: Callable[[Any], Any] | None = None, seed: int = 0
) -> Parts:
    """Build a model and take it apart. Call this while tracing, so that nothing is allocated.

    `exercise(model)` runs the model once, for a framework that only then makes its variables, or
    shows which are state.
    `seed` is for a framework that draws from a global generator.
    """
    keras = _adapter("keras")
    with deferred(), keras.fresh_process(seed) if keras else contextlib.nullcontext():
        nnx = _adapter("flax.nnx")
        with nnx.building() if nnx else contextlib.nullcontext():
            model = keras.build(init) if keras else init()
        if model is None:
            raise Error("init returned None. Make it return the model, or a pytree of its weights.")
        adapters = filter(None, map(_adapter, ("keras", "flax.nnx", "equinox", "flax.linen")))
        chosen = next((adapter for adapter in adapters if adapter.accepts(model)), pytree)
        parts: Parts
        if chosen in (keras, _adapter("flax.linen")):
            parts = chosen.split(model, exercise)
        elif chosen is _adapter("keras"):  # `init` itself imported Keras, too late to seed it.
            parts = take_apart(init, exercise, seed)
        else:
            parts = chosen.split(model)
    return parts


def _adapter(module: str) -> Any:
    """Our adapter for the framework with this module, if the user has imported it."""
    if module not in sys.modules:
        return None
    return importlib.import_module(f"meshwright.frontends.{module.rpartition('.')[2]}")
