"""The optimizer step: Optax's `init` and `update` on flat lists of arrays."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.errors import Error
from meshwright.task import TracedTask
from meshwright.variables.abstract_model import first_line

# How Python, and those of Optax's optimizers that check for themselves, ask for an argument.
_MISSING = re.compile(r"missing \d+ required (keyword-only|positional) arg|_fn must be provided")


def initial_slots(task: TracedTask, weights: Sequence[Any]) -> list[Any]:
    """The optimizer's first state. Each leaf is a strongly typed array of its own."""
    leaves = jax.tree.leaves(task.optimizer.init(task.tree(weights)))
    return [jnp.array(leaf, slot.dtype) for leaf, slot in zip(leaves, task.slots, strict=True)]


def update(
    task: TracedTask,
    weights: Sequence[Any],
    slots: Sequence[Any],
    gradients: Sequence[Any],
    loss: Any,
) -> tuple[list[Any], list[Any]]:
    """The new weights and optimizer state."""
    tree = task.tree(weights)
    typed = [g.astype(w.dtype) for g, w in zip(gradients, weights, strict=True)]
    state = jax.tree.unflatten(jax.tree.structure(task.optimizer_state), slots)
    updates, state = _optimize(task, task.tree(true_gradients(task, typed)), state, tree, loss)
    stepped = jax.tree.leaves(optax.apply_updates(tree, updates))

    def settled(path: str, old: Any, new: Any, gradient: Any) -> Any:
        if path in task.abstract_model.overwritten:
            # Neither the norm nor the optimizer has seen it, so neither could reject it.
            return jnp.where(jnp.isfinite(gradient), gradient, old)
        constraint = task.abstract_model.constraints.get(path)
        return new if constraint is None else constraint(new).astype(new.dtype)

    each = zip(task.trained, weights, stepped, typed, strict=True)
    return [settled(*variable) for variable in each], jax.tree.leaves(state)


def true_gradients(task: TracedTask, gradients: Sequence[Any]) -> list[Any]:
    """The gradients, with zeros for those that are a variable's next value and no derivative."""
    pairs = zip(task.trained, gradients, strict=True)
    return [
        jnp.zeros_like(g) if path in task.abstract_model.overwritten else g for path, g in pairs
    ]


def check_optimizer(task: TracedTask) -> None:
    """Raise unless the optimizer can run on what a step gives it. Nothing is allocated."""
    weights = [task.abstract_model.shapes[path] for path in task.trained]
    slots, loss = jax.tree.leaves(task.optimizer_state), jax.ShapeDtypeStruct((), jnp.float32)
    jax.eval_shape(lambda *arrays: update(task, *arrays), weights, slots, weights, loss)


def _optimize(task: TracedTask, gradients: Any, state: Any, weights: Any, loss: Any) -> Any:
    """A chain takes any keyword, so only calling it shows what its members need."""
    optimizer = task.optimizer
    extras = {"value": loss} if _takes_value(optimizer.update) else {}
    try:
        return optimizer.update(gradients, state, weights, **extras)
    except (TypeError, ValueError) as error:
        if not _MISSING.search(str(error)):
            raise
        raise Error(
            f"The optimizer needs more than the gradients and the loss's value: {first_line(error)}"
            "\nA step computes the loss once, so it has no value_fn or the like to pass. Use an "
            "optimizer that needs none, such as optax.adamw or optax.lbfgs(rate, linesearch=None)."
        ) from error


def _takes_value(fn: Any) -> bool:
    parameters = inspect.signature(fn).parameters.values()
    return any(p.name == "value" or p.kind is p.VAR_KEYWORD for p in parameters)
