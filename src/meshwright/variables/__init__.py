"""Sharded initialisation: variables and optimizer state that are created in their layout."""

import importlib
from typing import TYPE_CHECKING, Any

from meshwright.variables.creation import create, init_optimizer
from meshwright.variables.layers import with_layouts
from meshwright.variables.stateful import with_mesh

if TYPE_CHECKING:
    from meshwright.variables.variable import ReplicatedVariable, Variable

__all__ = [
    "ReplicatedVariable",
    "Variable",
    "create",
    "init_optimizer",
    "with_layouts",
    "with_mesh",
]


def __getattr__(name: str) -> Any:
    # The two classes derive from Flax's, which a user of another framework need not load.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.variable"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
