"""What `with_mesh` adds to NNX's metrics and optimizers."""

import functools
from typing import Any

import jax
import optax
from flax import nnx

from meshwright.sharding.placement import replicated
from meshwright.sharding.written import in_effect, lay_out
from meshwright.variables.creation import state_layouts


def metric(cls: Any) -> dict[str, Any]:
    """The members of a metric's subclass."""

    def settle(self: Any, *args: Any, **kwargs: Any) -> None:
        _move(self, [replicated(self.mesh)] * len(jax.tree.leaves(nnx.state(self))))

    return {"_settle": settle, **{n: _then(getattr(cls, n), settle) for n in ("update", "reset")}}


def optimizer(cls: Any) -> dict[str, Any]:
    """The members of an optimizer's subclass."""

    def settle(self: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        params = nnx.as_pure(nnx.state(model, self.wrt))
        state = nnx.as_pure(nnx.state(self))
        self._layouts = tuple(state_layouts(state, params, self.mesh))
        keep(self)

    def keep(self: Any) -> None:
        _move(self, self._layouts)

    def learning_rate(self: Any) -> Any:
        """The rate that `optax.inject_hyperparams` last used, or `None` if it is not exposed."""
        found = optax.tree.get_all_with_path(nnx.as_pure(self.opt_state), "learning_rate")
        return next((rate for _, rate in found if isinstance(rate, jax.Array)), None)

    rate = {} if hasattr(cls, "learning_rate") else {"learning_rate": property(learning_rate)}
    return {"_settle": settle, "update": _then(cls.update, keep), **rate}


def _then(method: Any, settle: Any) -> Any:
    @functools.wraps(method)
    def settled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if self.mesh is not None:
            settle(self)
        return result

    return settled


def _move(node: Any, layouts: Any) -> None:
    leaves, structure = jax.tree.flatten(nnx.state(node))
    pairs = zip(map(jax.numpy.asarray, leaves), map(in_effect, layouts), strict=True)
    moved = [lay_out(leaf, layout, "the state") if layout else leaf for leaf, layout in pairs]
    nnx.update(node, jax.tree.unflatten(structure, moved))
