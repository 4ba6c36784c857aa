"""What a step or an evaluation returns."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Result:
    """Arrays that every process can read. Reading one waits for the devices.

    Attributes:
        loss: The loss, before the update.
        aux: The second thing that the loss returned, for the whole batch, or `None`.
        grad_norm: The gradient's global norm, before the optimizer sees it. `None` in evaluation.
        rows: The number of rows that were counted.
    """

    loss: jax.Array
    aux: Any
    grad_norm: jax.Array | None
    rows: int
