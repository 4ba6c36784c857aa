"""`Engine`: the interface between the trainer and the two runtimes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from meshwright.lowering.step import Step
from meshwright.runtime.guard import Controls
from meshwright.sharding.batches import BatchShape


@dataclasses.dataclass(frozen=True)
class Placed:
    """A checked batch that is already on the devices that need it."""

    shape: BatchShape
    arrays: Any


@dataclasses.dataclass(frozen=True)
class Portion:
    """One of the "variables" or "slots", or the piece of it that begins at `start` along `dim`."""

    kind: str
    path: str
    dim: int = 0
    start: int = 0


class Program(Protocol):
    """A step, or an evaluation, for one shape of batch."""

    def __call__(self, batch: Placed, controls: Controls, /) -> Sequence[jax.Array]:
        """Run it, and return the loss and the `aux` arrays.

        A step adds the gradient's norm and what `guard.reported` gives. Every process can read
        them. If this raises, the state is as it was.
        """


class Engine(Protocol):
    """Holds a model's variables and its optimizer state on the devices, and runs programs."""

    @property
    def variables(self) -> Mapping[str, jax.Array]:
        """The variables where they lie. The next step reuses their memory."""

    @property
    def slots(self) -> Mapping[str, jax.Array]:
        """The optimizer's arrays where they lie, by their path in its state."""

    def copy(self, kind: str, path: str) -> jax.Array:
        """The whole of one of the "variables" or "slots", on this process. All must call it."""

    def portions(self) -> dict[Portion, jax.Array]:
        """All the state, each array once and as it is kept, in the same order on every process."""

    def replace(self, portion: Portion, array: jax.Array) -> None:
        """Keep `array`, which has the old one's shape, type and layout, in its place."""

    def place(self, shape: BatchShape, leaves: Sequence[Any]) -> Placed:
        """Start moving a batch to the devices.

        Any thread may call this, unless an array spans processes: moving one launches a program.
        """

    def program(self, step: Step) -> Program:
        """Prepare to run a step of the engine's own plan. It compiles on its first call."""


def step_key(seed: int, step: Any) -> jax.Array:
    """The key from which a step's micro-batches derive theirs."""
    return jax.random.fold_in(jax.random.key(seed), step)
