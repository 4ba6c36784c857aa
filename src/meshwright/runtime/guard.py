"""Skipping non-finite updates inside the compiled step, and loss scaling for float16.

The step decides by two scalars, the loss and the gradient's norm, and picks each new array or the
old one element by element, so the weights are still updated in place. Everything rarer is left to
the host (`training/stepping.py`), which can run the same batch again in another `Mode`. A branch
on the device would make a GPU's host wait for the backward pass in every step.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.frontends.base import is_inexact, wide
from meshwright.ir.graph import Graph
from meshwright.ir.loss import LossGraph
from meshwright.ir.trace import trace
from meshwright.runtime.update import initial_slots, update
from meshwright.task import TracedTask


class Mode(enum.IntEnum):
    """When a program keeps what it computes."""

    IF_FINITE = 0
    """If the loss and the gradient's norm are finite. An evaluation keeps nothing."""
    AFTER_LAST = 1
    """The same, but only if the step before was kept: the host has not yet seen that one."""
    ALWAYS = 2
    """Whatever the values. An evaluation keeps the advance of its random streams."""
    PROBE = 3
    """Never. The only result is that of `probe`."""


class Controls(NamedTuple):
    """What the host tells a program. It travels as one array, as each transfer has its price."""

    step: int
    mode: Mode = Mode.IF_FINITE
    log2_scale: int = 0
    """The loss's cotangent is 2 to this power, if `scales_loss`."""

    def packed(self) -> np.ndarray:
        return np.array(self, np.uint32)


class Arrays(NamedTuple):
    """All that a step replaces."""

    weights: Sequence[jax.Array]
    slots: Sequence[jax.Array]
    state: Sequence[jax.Array]


@functools.lru_cache(maxsize=32)
def scales_loss(loss: LossGraph) -> bool:
    """Whether a gradient passes through float16, in which small ones would vanish.

    Loss scaling is from Micikevicius et al. 2018, "Mixed Precision Training".
    """
    reached = loss.graph.reached(loss.variables[path] for path in loss.trained)
    ops = [op for op in loss.graph.ops if not reached.isdisjoint(op.inputs)]
    inner = (each for op in ops for body in op.bodies for each in body.walk())
    return any(value.dtype == np.float16 for op in (*ops, *inner) for value in op.outputs)


def loss_scale(loss: LossGraph, controls: jax.Array) -> jax.Array | None:
    """The factor on the loss's cotangent, or `None` where there is none."""
    if not scales_loss(loss):
        return None
    return jnp.left_shift(np.uint32(1), controls[2]).astype(jnp.float32)


def unscaled(
    task: TracedTask, gradients: Sequence[jax.Array], scale: jax.Array | None
) -> list[jax.Array]:
    """The gradients without the loss scale. One that is a variable's next value never had it."""
    if scale is None or not gradients:
        return list(gradients)
    pairs = zip(task.trained, gradients, strict=True)
    return [g if path in task.abstract_model.overwritten else g * (1 / scale) for path, g in pairs]


def streams(loss: LossGraph) -> tuple[str, ...]:
    """The paths of the state that advances whatever the batch holds, such as random streams."""
    from_batch = loss.graph.reached(loss.leaves) if loss.changed else set()
    pairs = zip(loss.changed, loss.state, strict=True)
    return tuple(path for path, value in pairs if value not in from_batch)


def guarded(
    old: Arrays,
    new: Arrays,
    loss: jax.Array,
    norm: jax.Array,
    controls: jax.Array,
    last_kept: jax.Array,
) -> tuple[Arrays, jax.Array]:
    """The arrays after the step, and whether they are the new ones."""
    mode = controls[1]
    kept = jnp.isfinite(loss) & jnp.isfinite(norm) & (last_kept | (mode != int(Mode.AFTER_LAST)))
    kept |= mode == int(Mode.ALWAYS)

    def pick(new: jax.Array, old: jax.Array) -> jax.Array:
        return old if new is old else jax.lax.select(kept, _typed(new, old), old)

    picked = (list(map(pick, *pair)) for pair in zip(new, old, strict=True))
    return Arrays(*picked), kept


def probe(
    task: TracedTask, old: Arrays, gradients: Sequence[jax.Array], loss: jax.Array, norm: jax.Array
) -> jax.Array:
    """Flags: whether the optimizer makes a finite update all the same, as `apply_if_finite` does,
    then whether each gradient is finite, then whether each weight was finite before.

    Where only the loss is not finite, the optimizer is asked about a gradient that is not either.
    """
    poison = jnp.where(jnp.isfinite(loss) | ~jnp.isfinite(norm), 0.0, jnp.nan)
    weights, slots = update(task, old.weights, old.slots, [g + poison for g in gradients], loss)
    # A scalar may rightly be infinite, such as the best loss so far.
    moments = (i for i, slot in enumerate(task.slots) if slot.owner is not None or slot.shape)
    pairs = [*zip(weights, old.weights, strict=True), *((slots[i], old.slots[i]) for i in moments)]
    fine = (jnp.all(jnp.isfinite(a) | (a == b)) for a, b in pairs if is_inexact(a))
    handled = functools.reduce(jnp.logical_and, fine)
    return jnp.stack([handled, *(jnp.isfinite(x).all() for x in (*gradients, *old.weights))])


def optimizer_graph(task: TracedTask) -> Graph:
    """From `(*slots, *weights, *gradients, loss)` to `(*slots, *weights, *initial slots)`."""
    weights = [task.abstract_model.shapes[path] for path in task.trained]
    first, second = len(task.slots), len(task.slots) + len(weights)

    def flat(*x: jax.Array) -> list[jax.Array]:
        new, slots = update(task, x[first:second], x[:first], x[second:-1], x[-1])
        return [*slots, *new, *initial_slots(task, x[first:second])]

    return trace(flat, [*task.slots, *weights, *weights, task.loss_graph(task.example, True).loss])


def reported(task: TracedTask, slots: Sequence[jax.Array]) -> list[jax.Array]:
    """The first learning rate that `optax.inject_hyperparams` exposes, if there is one."""
    return [slots[i].astype(wide(slots[i].dtype)) for i in rate_slots(task)]


def rate_slots(task: TracedTask) -> list[int]:
    return [
        i
        for i, slot in enumerate(task.slots)
        if slot.path.endswith("hyperparams/learning_rate") and not slot.shape
    ][:1]


def _typed(array: jax.Array, like: jax.Array) -> jax.Array:
    return array if getattr(array, "dtype", None) == like.dtype else jnp.asarray(array, like.dtype)
