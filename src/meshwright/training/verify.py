"""Checking a plan against a plain loop on one device."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from meshwright.frontends.base import Arrays, is_inexact
from meshwright.ir.extract import narrowed_inputs
from meshwright.ir.loss import LossGraph
from meshwright.ir.ops.record import Kind
from meshwright.ir.ops.table import record_of
from meshwright.planner import search
from meshwright.plans.plan import Plan
from meshwright.task import Task, traced
from meshwright.text.terminal import table
from meshwright.training.job import Job
from meshwright.training.oracle import Oracle

Step = tuple[float, Arrays]
"""A loss and its gradients."""

# The relative difference that rounding explains, by the bytes of the narrowest type computed in.
_TOLERANCES = {2: 5e-2, 4: 1e-4, 8: 1e-9}

# A gradient that cancels to nothing, like that of a bias before a normalisation, is all rounding.
# So a difference is measured against at least this share of the model's largest gradient.
_FLOOR = 1e-2

# In 16 bits, rounding may also explain what is small beside this share of the largest gradient,
# and this many times what nudging the weights by their last digit changes.
_COARSE_FLOOR, _NUDGES = 0.25, 4

_WHOLE_BATCH = "one device"


@dataclasses.dataclass(frozen=True)
class Report:
    """How far a plan is from one device. It is truthy when rounding explains the differences.

    Attributes:
        loss: The difference in the loss, relative to the loss.
        gradients: By path, the worst difference in a gradient, relative to its largest element.
        tolerance: The largest difference that counts as rounding.
        notes: Why the comparison was not simply with the whole batch, or why the plan differs.
        reference: What the plan was compared with. The first line of the report says it too.
    """

    loss: float
    gradients: Mapping[str, float]
    tolerance: float
    notes: Sequence[str] = ()
    reference: str = _WHOLE_BATCH

    def __bool__(self) -> bool:
        return all(x <= self.tolerance for x in (self.loss, *self.gradients.values()))

    def __str__(self) -> str:
        worst = sorted(self.gradients.items(), key=lambda item: -item[1])
        rows = [("loss", self.loss), *((f"gradient of {path}", x) for path, x in worst)]
        cells = [[name, f"{x:.1e}", "" if x <= self.tolerance else "differs"] for name, x in rows]
        if self.reference == _WHOLE_BATCH:
            head = f"The plan {'agrees with' if self else 'DIFFERS from'} {self.reference}"
        else:
            head = f"Compared with {self.reference}: the plan {'agrees' if self else 'DIFFERS'}"
        head += f" (relative tolerance {self.tolerance:.0e})."
        return "\n".join([head, *table(cells), *self.notes])

    def _explained(self, reference: str, note: str) -> "Report":
        """The report of a comparison that was narrower than it says so far."""
        longer = (
            reference if self.reference == _WHOLE_BATCH else f"{reference}, and {self.reference}"
        )
        return dataclasses.replace(self, reference=longer, notes=(note, *self.notes))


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
    analysis = found.under(plan.fuse).analysis(shape, True)
    advice = "microbatches=1" if task.exact else "exact=True or microbatches=1"
    count = min(plan.microbatches, shape.rows)
    if count == 1 or not analysis.whole.ordered:
        report = _compare(task, plan, batch, 1)
        if count > 1 and analysis.inexact:
            note = f"The rows interact: {analysis.inexact}. Use {advice} for the same result."
            return dataclasses.replace(report, notes=(note, *report.notes))
        return report
    if analysis.inexact:
        return _compare(task, plan, batch, count)._explained(
            f"the row-weighted mean of {count} micro-batches on one device, not the whole batch",
            f"The rows interact: {analysis.inexact}. Use {advice} for the whole batch's.",
        )
    return _compare_in_two_parts(task, plan, batch)


def _compare_in_two_parts(task: Task, plan: Plan, batch: Any) -> Report:
    """No plain loop both draws for each micro-batch and adds up the sums inside a loss."""
    schedule = plan.schedule if isinstance(plan.schedule, str) else plan.schedule.first(1)
    report = _compare(task, dataclasses.replace(plan, microbatches=1, schedule=schedule), batch, 1)
    count = plan.microbatches
    reference = f"one device at microbatches=1, not the plan's {count}, in training"
    note = (
        f"The loss draws random numbers or changes state, so a step of {count} micro-batches gives "
        "other numbers than the whole batch."
    )
    quiet = traced(task).under(plan.fuse).analysis(traced(task).read(batch)[0], False)
    if quiet.whole.ordered or quiet.inexact:
        note += " Inference mode does not remove that, so the accumulation was not checked."
        return report._explained(reference, note)
    second = _compare(task, plan, batch, 1, training=False)
    # Either may have been repeated in float32, so each counts in proportion to its own tolerance.
    worse = max(report, second, key=lambda each: _worst(each) / each.tolerance)
    return worse._explained(f"{reference}, and at {count} in inference mode", note)


def _compare(
    task: Task, plan: Plan, batch: Any, microbatches: int, training: bool = True
) -> Report:
    found = traced(task).with_changes(optimizer=_RECORDER)
    model = found.abstract_model
    # Accelerators otherwise round the inputs of float32 matmuls, and each plan in its own way.
    # A matmul takes its precision when it is traced, which starting the job does.
    with jax.default_matmul_precision("highest"):
        job = Job(found, plan)
        arrays = {path: job.engine.copy("variables", path) for path in model.shapes}
        loss = float(job.step(job.receive(batch).placed(), training=training).outputs[0])
        job.stepper.settle()
        pairs = zip(found.trained, found.slots, strict=True)
        gradients = {path: job.engine.copy("slots", slot.path) for path, slot in pairs}
        overwritten = model.overwritten.intersection(gradients)  # The optimizer never sees theirs.
        gradients |= {path: job.engine.copy("variables", path) for path in overwritten}
        del job  # The devices may have no room for a second.

        shape, leaves = found.read(batch)
        cast = model.trainable - model.overwritten
        oracle = Oracle(task, model.frame, cast, found.trained, training, model.overwritten)
        expected = oracle(arrays, shape, leaves, microbatches)
        tolerance = _tolerance(found.loss_graph(shape, training))
        report = _report((loss, gradients), expected, tolerance, overwritten)
        dtype = task.compute_dtype
        if report or dtype is None or dtype.itemsize > 2:
            return report
        nudged = (oracle(x, shape, leaves, microbatches) for x in _nudged(arrays, cast, dtype))
        gap, *noise = (
            _worst(_report(each, expected, tolerance, overwritten, _COARSE_FLOOR))
            for each in ((loss, gradients), *nudged)
        )
    if not gap <= max(tolerance, _NUDGES * max(noise)) < np.inf:
        return report
    wide = dataclasses.replace(task, compute_dtype="float32")
    return _compare(wide, plan, batch, microbatches, training)._explained(
        f"one device in float32, not {dtype}",
        f"In {dtype} they differ by {_worst(report):.1e}. That shows nothing, because rounding "
        "moves this model's gradients as much, as where it tips a ReLU or a gradient cancels.",
    )


def _report(
    found: Step,
    expected: Step,
    tolerance: float,
    overwritten: frozenset[str],
    share: float = _FLOOR,
) -> Report:
    (loss, gradients), (true_loss, true) = found, expected
    floor = share * max(
        (_largest(x) for path, x in true.items() if path not in overwritten), default=0
    )
    differences = {path: _difference(gradients[path], true[path], floor) for path in true}
    return Report(_difference(loss, true_loss, floor), differences, tolerance)


def _worst(report: Report) -> float:
    return max(report.loss, *report.gradients.values())


def _tolerance(loss: LossGraph) -> float:
    """That of the narrowest type among the trained weights and the results of the matmuls."""
    values = [loss.variables[path] for path in loss.trained]
    values += [op.outputs[0] for op in loss.graph.walk() if record_of(op).kind is Kind.MATMUL]
    values += narrowed_inputs(loss.graph).values()
    narrowest = min(
        np.zeros((), value.dtype).real.itemsize for value in values if is_inexact(value)
    )
    return _TOLERANCES[max(narrowest, 2)]


def _nudged(arrays: Arrays, paths: Collection[str], dtype: np.dtype[Any]) -> Iterator[Arrays]:
    """The arrays, with those at `paths` off by their last digit in `dtype`, in either direction."""
    rng, digit = np.random.default_rng(0), float(jnp.spacing(jnp.ones((), dtype)))
    for _ in range(2):
        steps = {
            p: rng.choice(np.array([-digit, digit], "float32"), np.shape(arrays[p]))
            for p in sorted(paths)
        }
        for sign in (1, -1):
            moved = {
                p: (arrays[p] * (1 + sign * x)).astype(arrays[p].dtype) for p, x in steps.items()
            }
            yield {**arrays, **moved}


def _largest(array: ArrayLike) -> float:
    return float(np.abs(_wide(array)).max(initial=0, where=np.isfinite(_wide(array))))


def _wide(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _difference(found: ArrayLike, expected: ArrayLike, floor: float) -> float:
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
