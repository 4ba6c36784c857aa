"""What loading and saving both need to know about a model in memory."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx

from meshwright.errors import Error
from meshwright.models.hub.formats import Format

_FLOATS = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model was loaded from, so that its export has the same tokenizer and token ids."""

    folder: Path
    #: Its `config.json`, as text because a module's static attributes must be hashable.
    settings: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Source:
    """The folder that a model was loaded from, which its export may replace."""

    folder: Path
    #: Of the weights that were there, or `None` if they were not loaded.
    digest: str | None


def outline(form: Format, config: Any) -> Any:
    """A model that holds shapes in place of arrays."""
    return nnx.eval_shape(lambda: form.model(config, rngs=nnx.Rngs(0)))


def stored_variables(model: Any) -> dict[str, nnx.Variable[Any]]:
    """A model's own variables by path, but for its random streams, which files do not keep."""
    state = nnx.state(model, nnx.Not(nnx.RngState))
    return {"/".join(map(str, keys)): variable for keys, variable in nnx.to_flat_state(state)}


def weight_type(dtype: Any) -> Any:
    """The floating-point type that `dtype` names. `None` stays as it is."""
    try:
        if dtype is None or jnp.dtype(dtype).name in _FLOATS:
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        if not isinstance(dtype, str):
            raise
    raise Error(f"dtype={dtype!r} is not a type for weights. Use one of {', '.join(_FLOATS)}.")
