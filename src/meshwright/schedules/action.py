"""`Action`: the forward, backward or weight-gradient pass of one micro-batch through one piece."""

import dataclasses

from meshwright.errors import Error, listing, whole_number

KINDS = ("forward", "backward", "weights")


@dataclasses.dataclass(frozen=True, slots=True)
class Action:
    """A "forward" pass, a "backward" pass, or the "weights" gradient left over from one.

    "backward" is the whole backward pass, unless the schedule also holds a "weights" action for
    the same micro-batch and piece: then it computes only the gradient of the piece's inputs.
    """

    kind: str
    microbatch: int
    piece: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise Error(f"Unknown kind of action {self.kind!r}. Use one of {listing(KINDS)}.")
        # Large schedules hold 100,000 actions, so plain integers skip the slower check.
        if not (
            type(self.microbatch) is type(self.piece) is int and self.microbatch >= 0 <= self.piece
        ):
            for name in ("microbatch", "piece"):
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least=0))

    def __str__(self) -> str:
        return f"the {self.kind} pass of micro-batch {self.microbatch} through piece {self.piece}"
