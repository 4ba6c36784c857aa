"""Training and inference mode for NNX modules that leave the choice to the task."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
from flax import nnx

M = TypeVar("M", bound=nnx.Module)

# The attributes that Flax's `train()` and `eval()` set.
_FLAGS = ("deterministic", "use_running_average")


class _Mode(enum.Enum):
    # A layer reads this as true, and infers. `train()` and `eval()` replace it with a boolean.
    AUTO = "auto"


def auto_mode(module: M) -> M:
    """Make `module` infer when it is called directly, and train in a training step. Returns it.

    A step leaves it in inference mode if all its parameters are frozen. Calling `train()` or
    `eval()` afterwards, on it, a part of it or a module that holds it, fixes that part's mode.

    >>> model = auto_mode(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    >>> model(jax.numpy.ones(3)).tolist()
    [1.0, 1.0, 1.0]
    """
    if not isinstance(module, nnx.Module):
        raise TypeError(f"auto_mode takes an nnx.Module, not {type(module).__name__}.")
    flags: dict[str, Any] = dict.fromkeys(_FLAGS, _Mode.AUTO)
    module.set_attributes(raise_if_not_found=False, **flags)
    setattr(module, "has_auto_mode", True)  # noqa: B010
    return module


def start_training(modules: list[nnx.Module], trained: Iterable[Any]) -> None:
    """Put the layers of each `auto_mode` module that holds a `trained` array in training mode."""
    nodes = dict(nnx.iter_graph(modules))
    trained_ids = set(map(id, trained))
    learns: dict[int, bool] = {}
    for path, node in nodes.items():
        attributes = vars(node) if isinstance(node, nnx.Module) else {}
        if flags := [name for name in _FLAGS if attributes.get(name) is _Mode.AUTO]:
            owner = _owner([nodes[path[:end]] for end in range(len(path), -1, -1)])
            if id(owner) not in learns:
                held = set(map(id, _parameters(owner)))
                learns[id(owner)] = not held or not held.isdisjoint(trained_ids)
            for name in flags:
                setattr(node, name, not learns[id(owner)])


def _owner(ancestors: list[Any]) -> Any:
    """The module whose parameters decide the mode of a layer, given the layer and those above it.

    A layer that was taken out of its `auto_mode` module follows the parameters nearest to it.
    """
    for node in ancestors:
        if getattr(node, "has_auto_mode", False):
            return node
    return next((node for node in ancestors if any(True for _ in _parameters(node))), ancestors[-1])


def _parameters(node: Any) -> Iterator[Any]:
    for _, each in nnx.iter_graph(node):
        if isinstance(each, nnx.Param):
            yield from jax.tree.leaves(each)
