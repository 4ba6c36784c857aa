"""`Estimate`: the predicted step time, peak memory, MFU and pipeline bubble, as plain data."""

import dataclasses
from collections.abc import Mapping

MEMORY_KINDS = {
    "weights": "the variables, in their layouts",
    "gradients": "the sums of the gradients",
    "slots": "the optimizer's state",
    "activations": "what micro-batches in flight keep for their backward pass",
    "gathered": "sharded weights made whole, and copies in the compute type",
    "working": "the temporary values of one layer",
}
TIME_CAUSES = {
    "products": "matmuls and convolutions",
    "other operations": "the rest of both passes, which waits for memory",
    "recomputation": "forward work that is done again",
    "tensor traffic": "collectives on the tensor axis",
    "context traffic": "collectives around attention, where the sequence is split",
    "expert traffic": "tokens on their way to their experts and back",
    "data traffic": "collectives on the data axis that no work hides",
    "pipeline": "waiting for other stages, and for transfers between them",
    "optimizer": "adding up gradients, and the update",
    "dispatch": "the host starting programs",
}
# The keys are fixed by the plan's file. Two of them are shown in the field's words.
_LABELS = {"slots": "optimizer state", "products": "matmuls"}


def label(key: str) -> str:
    """How a kind of memory or a cause of time is shown."""
    return _LABELS.get(key, key)


@dataclasses.dataclass(frozen=True)
class PieceTime:
    """The seconds of one micro-batch in one piece, as `mw.schedules.simulate` takes them."""

    forward: float
    backward: float
    """The inputs' gradient, with any recomputation."""
    weights: float
    """The weights' gradient."""
    transfer: float = 0.0
    """To the next piece."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """One step of the example batch.

    Attributes:
        step_seconds: The time of the step.
        peak_bytes: The most that any one device holds.
        mfu: The model's matmuls, without recomputation, as a share of the devices' peak rate.
        bubble: The share of the stages' time in which the schedule leaves them idle.
        memory: For each stage, the bytes on one device by each of `MEMORY_KINDS`.
        time: The seconds of the average device by each of `TIME_CAUSES`. They add up to the step.
        pieces: The times of each piece, in order.
        tokens_per_second: For the whole cluster. `None` if the batch has no table of token ids.
        parts: The largest parts of the fullest stage's "working" bytes, and of the seconds of
            "other operations".
        links: For each degree above 1, where its devices lie: "within a host", "across hosts",
            or the same of slices.
    """

    step_seconds: float
    peak_bytes: int
    mfu: float
    bubble: float
    memory: tuple[Mapping[str, int], ...] = dataclasses.field(repr=False, hash=False)
    time: Mapping[str, float] = dataclasses.field(repr=False, hash=False)
    pieces: tuple[PieceTime, ...] = dataclasses.field(repr=False)
    tokens_per_second: float | None = None
    parts: Mapping[str, Mapping[str, float]] = dataclasses.field(
        default_factory=dict, repr=False, hash=False
    )
    links: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False, hash=False)
