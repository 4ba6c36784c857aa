"""Checking a plan against a plain loop on one device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshwright.planner import search
from meshwright.planner.plan import Plan
from meshwright.planner.printing import table
from meshwright.task import Task, traced
from meshwright.training.job import Job
from meshwright.training.oracle import Oracle

# The relative difference that rounding explains, by the bytes of the narrowest type computed in.
_TOLERANCES = {2: 5e-2, 4: 1e-4, 8: 1e-9}

# A gradient that cancels to nothing, like that of a bias before a normalisation, is all rounding.
# So a difference is measured against at least this share of the model's largest gradient.
_FLOOR = 1e-2


@dataclasses.dataclass(frozen=True)
class Report:
    """How far a plan is from one device. It is truthy when rounding explains the differences.

    Attributes:
        loss: The difference in the loss, relative to the loss.
        gradients: By path, the worst difference in a gradient, relative to its largest element.
        tolerance: The largest difference that counts as rounding.
        notes: What was compared, where that is not simply the whole batch.
    """

    loss: float
    gradients: Mapping[str, float]
    tolerance: float
    notes: Sequence[str] = ()

    def __bool__(self) -> bool:
        return all(x <= self.tolerance for x in (self.loss, *self.gradients.values()))

    def __str__(self) -> str:
        verdict = "agrees with" if self else "DIFFERS from"
        worst = sorted(self.gradients.items(), key=lambda item: -item[1])
        rows = [("loss", self.loss), *((f"gradient of {path}", x) for path, x in worst)]
        cells = [[name, f"{x:.1e}", "" if x <= self.tolerance else "differs"] for name, x in rows]
        head = f"The plan {verdict} one device (relative tolerance {self.tolerance:.0e})."
        return "\n".join([head, *table(cells), *self.notes])


def verify(task: Task, plan: Plan | None = None, batch: Any = None) -> Report:
    """Run one step of `plan` beside a plain one-device loop, and compare losses and gradients.

    The model and `batch` must fit on one device. `batch` defaults to the task's example.
    """
    found = traced(task)
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan must be an mw.Plan from mw.plan, not {type(plan).__name__}.")
    plan = plan or search.plan(task)
    batch = task.batch if batch is None else batch
    shape, _ = found.read(batch)
    study = found.study(shape, True)
    count = min(plan.microbatches, shape.rows)
    if count == 1 or not study.whole.ordered:
        report = _compare(task, plan, batch, 1)
        if count > 1 and study.reason:
            note = f"The rows interact: {study.reason}. Use microbatches=1 for the same result."
            return dataclasses.replace(report, notes=(note,))
        return report
    if study.reason:
        note = f"Compared with the row-weighted mean of {count} micro-batches: the rows interact."
        return dataclasses.replace(_compare(task, plan, batch, count), notes=(note,))
    return _compare_in_two_parts(task, plan, batch)


def _compare_in_two_parts(task: Task, plan: Plan, batch: Any) -> Report:
    """No plain loop both draws for each micro-batch and adds up the sums inside a loss."""
    schedule = plan.schedule if isinstance(plan.schedule, str) else plan.schedule.first(1)
    report = _compare(task, dataclasses.replace(plan, microbatches=1, schedule=schedule), batch, 1)
    note = "The loss draws random numbers or changes state, so it was compared with microbatches=1"
    quiet = traced(task).study(traced(task).read(batch)[0], False)
    if quiet.whole.ordered or quiet.reason:
        note += ". Inference mode does not remove that, so the accumulation was not checked."
        return dataclasses.replace(report, notes=(note,))
    second = _compare(task, plan, batch, 1, training=False)
    return Report(
        max(report.loss, second.loss),
        {path: max(x, second.gradients[path]) for path, x in report.gradients.items()},
        report.tolerance,
        (f"{note}, and again in inference mode with microbatches={plan.microbatches}.",),
    )


def _compare(
    task: Task, plan: Plan, batch: Any, microbatches: int, training: bool = True
) -> Report:
    found = traced(task).with_optimizer(_RECORDER)
    job = Job(found, plan)
    model = found.blueprint
    arrays = {path: job.engine.copy("variables", path) for path in model.shapes}
    # Accelerators otherwise round the inputs of float32 products, and each plan in its own way.
    with jax.default_matmul_precision("highest"):
        loss = float(job.step(job.receive(batch).placed(), training=training).outputs[0])
        job.stepper.settle()
        oracle = Oracle(task, model.frame, arrays, model.trainable, found.trained, training)
        expected_loss, expected = oracle(*found.read(batch), microbatches)
    pairs = zip(found.trained, found.slots, strict=True)
    gradients = {path: job.engine.copy("slots", slot.path) for path, slot in pairs}

    floor = _FLOOR * max(map(_largest, expected.values()))
    types = {jnp.dtype(task.compute_dtype or model.shapes[path].dtype) for path in found.trained}
    narrowest = min(np.zeros((), dtype).real.itemsize for dtype in types)
    return Report(
        _difference(loss, expected_loss, floor),
        {path: _difference(gradients[path], expected[path], floor) for path in expected},
        _TOLERANCES[max(narrowest, 2)],
    )


def _largest(array: Any) -> float:
    return float(np.abs(_wide(array)).max(initial=0, where=np.isfinite(_wide(array))))


def _wide(array: Any) -> np.ndarray:
    return np.asarray(array, np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _difference(found: Any, expected: Any, floor: float) -> float:
    """The relative difference. It is infinite where either is not finite, as nothing was shown."""
    with np.errstate(invalid="ignore"):
        gap = float(np.abs(_wide(found) - _wide(expected)).max(initial=0))
    if not np.isfinite(gap):
        return np.inf
    return gap and gap / max(_largest(expected), floor, float(np.finfo(np.float32).tiny))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


# An optimizer that changes nothing, and keeps the last gradient as its state.
_RECORDER = optax.GradientTransformation(_zeros, lambda found, *_: (_zeros(found), found))
