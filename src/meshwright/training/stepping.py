"""Dispatching steps ahead of the devices, and dealing with those that were not finite.

The host sends a step before it has seen the result of the one before. If that one turns out to have
changed nothing (`runtime/guard.py`), neither has the later one, which is then sent again.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from meshwright.errors import Error, listing
from meshwright.runtime.engine import Placed, Program
from meshwright.runtime.guard import Controls, Mode
from meshwright.sharding.placement import is_key

# float16 holds 2**15 and no higher power of two. The interval is that of PyTorch and Keras.
_FIRST_LOG2_SCALE, _LARGEST_LOG2_SCALE, _STEPS_BEFORE_DOUBLING = 15, 31, 2000


class NotFiniteError(Error, FloatingPointError):
    """A step's loss or gradient was NaN or infinite."""


@dataclasses.dataclass(frozen=True)
class LossScale:
    """float16's dynamic loss scale, which is 2 to the power `log2`."""

    log2: int = _FIRST_LOG2_SCALE
    finite_steps: int = 0
    """Since it last changed."""
    found: bool = False
    """Whether any step has fitted. Until one does, an overflow repeats its batch."""

    def after_finite(self) -> "LossScale":
        if self.finite_steps + 1 < _STEPS_BEFORE_DOUBLING:
            return LossScale(self.log2, self.finite_steps + 1, True)
        return LossScale(min(self.log2 + 1, _LARGEST_LOG2_SCALE), 0, True)

    def halved(self) -> "LossScale":
        return LossScale(self.log2 - 1, 0, self.found)


@dataclasses.dataclass(eq=False)
class Attempt:
    """A step that has been dispatched. Once it is settled, it is `done` or has a `fault`."""

    program: Program
    batch: Placed
    norm_index: int
    scaled: bool
    """Whether its loss is scaled."""
    on_done: Callable[[], None]
    stops: bool
    """Whether a fault drops the steps that were dispatched after it."""
    outputs: Sequence[jax.Array] = ()
    number: int = 0
    """The count of steps once it is done."""
    done: bool = False
    fault: NotFiniteError | None = None
    dropped: bool = False
    """Whether it changed nothing, for coming after a fault."""


class Stepper:
    """Counts the steps that are done. Every process makes the same calls."""

    def __init__(self, trained: Sequence[str]) -> None:
        self.steps, self.scale = 0, LossScale()
        self._trained = trained
        self._pending: collections.deque[Attempt] = collections.deque()
        self._wary = False

    def start(self, attempt: Attempt) -> None:
        """Dispatch a step, and settle those before it. Its outputs do not change afterwards."""
        self._dispatch(attempt, len(self._pending))
        self._pending.append(attempt)
        # One bad step is seldom alone, and each would waste the step that follows it.
        self.settle(leave=0 if self._wary or (attempt.scaled and not self.scale.found) else 1)

    def settle(self, leave: int = 0) -> None:
        """Wait for all but the last `leave` steps, and see each done or refused."""
        while len(self._pending) > leave:
            attempt = self._pending[0]
            self._wary = not all(map(math.isfinite, _loss_and_norm(attempt)))
            if self._wary:
                self._recover(attempt)
            elif attempt.scaled:
                self.scale = self.scale.after_finite()
            self._pending.popleft()
            if attempt.fault is None:
                self.steps, attempt.done = attempt.number, True
                attempt.on_done()
            elif attempt.stops:
                while self._pending:
                    self._pending.pop().dropped = True
            for ahead, later in enumerate(self._pending if self._wary else ()):
                self._dispatch(later, ahead)

    def _dispatch(self, attempt: Attempt, ahead: int) -> None:
        """Run a step as if the `ahead` unsettled ones before it were finite."""
        scale = self.scale
        for _ in range(ahead):
            scale = scale.after_finite()
        mode = Mode.AFTER_LAST if ahead else Mode.IF_FINITE
        controls = Controls(self.steps + ahead, mode, scale.log2 * attempt.scaled)
        attempt.outputs, attempt.number = (
            attempt.program(attempt.batch, controls),
            controls.step + 1,
        )
        for scalar in (x for x in attempt.outputs if not x.ndim and not is_key(x)):
            scalar.copy_to_host_async()

    def _recover(self, attempt: Attempt) -> None:
        """Skip a step that changed nothing, or make it after all, or give it its fault."""
        loss, norm = _loss_and_norm(attempt)
        while attempt.scaled and math.isfinite(loss) and self.scale.log2:
            self.scale = self.scale.halved()
            if self.scale.found:
                return
            self._dispatch(attempt, 0)
            loss, norm = _loss_and_norm(attempt)
            if math.isfinite(norm):
                self.scale = self.scale.after_finite()
                return
        controls = Controls(self.steps, Mode.PROBE, self.scale.log2 * attempt.scaled)
        flags = np.asarray(attempt.program(attempt.batch, controls)[0])
        if flags[0]:
            rates = attempt.program(attempt.batch, controls._replace(mode=Mode.ALWAYS))
            kept = attempt.norm_index + 1
            attempt.outputs = [*attempt.outputs[:kept], *rates[kept:]]
        else:
            attempt.fault = self._fault(attempt, *flags[1:].reshape(2, -1))

    def _fault(
        self, attempt: Attempt, gradients: np.ndarray, weights: np.ndarray
    ) -> NotFiniteError:
        loss, norm = _loss_and_norm(attempt)
        what = (
            f"The loss is {loss}" if not math.isfinite(loss) else f"The gradient's norm is {norm}"
        )
        cause = "Check that step's batch, or lower the learning rate."
        if not weights.all():
            cause = (
                f"The weights {self._named(weights)} were not finite before it. Check the starting "
                "weights, and the optimizer's settings such as its schedule."
            )
        elif not gradients.all():
            cause = f"The gradient is not finite for {self._named(gradients)}. {cause}"
            if math.isfinite(loss):
                cause += (
                    " A `where` does not hide a NaN in the gradient of the branch that it drops."
                )
                cause += (
                    " float16 overflowed without any loss scale: try bfloat16." * attempt.scaled
                )
        return NotFiniteError(
            f"{what} at step {attempt.number}, so that step changed nothing and training stopped."
            f"\n{cause}"
        )

    def _named(self, finite: np.ndarray) -> str:
        return listing([self._trained[i] for i in np.flatnonzero(~finite).tolist()], limit=1)


def _loss_and_norm(attempt: Attempt) -> tuple[float, float]:
    return float(attempt.outputs[0]), float(attempt.outputs[attempt.norm_index])
