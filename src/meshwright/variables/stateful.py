"""`with_mesh`: metrics and optimizers whose state lies on a mesh."""

import functools
import importlib
from typing import Any

from jax.sharding import Mesh

from meshwright.variables.creation import check_mesh
from meshwright.variables.subclasses import extend, is_subclass

# A framework's module and base class, then our module and the function there that adapts it.
_KINDS = (
    ("keras", "Metric", "keras_state", "metric"),
    ("keras", "Optimizer", "keras_state", "optimizer"),
    ("flax.nnx", "Metric", "nnx_state", "metric"),
    ("flax.nnx", "Optimizer", "nnx_state", "optimizer"),
)


def with_mesh(cls: type) -> Any:
    """A subclass of an NNX or Keras metric or optimizer that takes `mesh=`.

    Its state is replicated on that mesh, except that an optimizer's arrays are laid out like their
    variables. Without a mesh it behaves as `cls` does.

    >>> from flax import nnx
    >>> import meshwright as mw
    >>> len(with_mesh(nnx.metrics.Average)(mesh=mw.mesh(2)).total[...].devices())
    2
    """
    for module, base, ours, kind in _KINDS:
        if is_subclass(cls, module, base):
            return _subclass(cls, ours, kind)
    raise TypeError(f"with_mesh takes a class of NNX or Keras metric or optimizer, not {cls!r}.")


@functools.cache
def _subclass(cls: Any, ours: str, kind: str) -> Any:
    if "_settle" in vars(cls):
        return cls

    def __init__(self: Any, *args: Any, mesh: Mesh | None = None, **kwargs: Any) -> None:
        if mesh is not None:
            check_mesh(mesh)
        cls.__init__(self, *args, **kwargs)
        if mesh is not None:
            self.mesh = mesh
            self._settle(*args, **kwargs)

    members = getattr(importlib.import_module(f"meshwright.variables.{ours}"), kind)(cls)
    return extend(cls, ["mesh"], {**members, "mesh": None, "__init__": __init__})
