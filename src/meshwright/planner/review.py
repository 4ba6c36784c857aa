"""Validating a plan against a task, and deriving its notes and its table of variables."""

import collections
import dataclasses

from meshwright.errors import listing
from meshwright.hardware.targets import Target
from meshwright.ir.rows.analysis import BatchAnalysis
from meshwright.lowering.step import Step, lower
from meshwright.parallel.pipeline.pieces import Part
from meshwright.parallel.pipeline.staging import Staging
from meshwright.parallel.state import StateSharding
from meshwright.plans.plan import Plan
from meshwright.plans.report import Holding, Parameters
from meshwright.sharding.layouts import describe
from meshwright.task import TracedTask

ORDERED = "The loss draws random numbers or changes state"
"""How the search starts its note on the count of micro-batches that it chose."""


def example_analysis(task: TracedTask) -> BatchAnalysis:
    """The training loss of the example batch. One row alone shows nothing about rows."""
    if task.example.rows == 1:
        try:
            return task.analysis(task.example.with_rows(2), True)
        except (TypeError, ValueError):  # This loss takes exactly one row.
            pass
    return task.analysis(task.example, True)


def review(step: Step, plan: Plan) -> Plan:
    """`plan`, of which `step` is the lowering, with its notes, its variables and a fingerprint."""
    holdings = _holdings(step.task, step.sharding, step.staging)
    notes = (*plan.notes, *_row_notes(step), *step.sharding.notes, *_stage_notes(step))
    model = {"fingerprint": step.task.fingerprint, "parameters": _parameters(step.task)}
    return plan.with_report(notes=notes, variables=holdings, **model)


def with_microbatches(task: TracedTask, plan: Plan, target: Target, count: int) -> Plan:
    """`plan` with another count of micro-batches, and the notes that are true of that count."""
    changed = dataclasses.replace(plan, microbatches=count)
    steps = (lower(task, each, target) for each in (plan, changed))
    old, new = ([*_row_notes(step), *_stage_notes(step)] for step in steps)
    kept = [note for note in plan.notes if note not in old and not note.startswith(ORDERED)]
    return plan.with_report(settings=changed.report.settings, notes=(*kept, *new), estimate=None)


def _parameters(task: TracedTask) -> Parameters:
    model = task.abstract_model
    each = model.trainable - task.frozen, model.trainable & task.frozen
    return Parameters(*(sum(model.shapes[path].size for path in paths) for paths in each))


def _holdings(task: TracedTask, layouts: StateSharding, placed: Staging) -> tuple[Holding, ...]:
    slot_bytes: collections.Counter[Part] = collections.Counter()
    for slot, spec in zip(task.slots, layouts.slots, strict=True):
        held = placed.slots[slot.path]
        for part, shape in zip(held.parts, held.shapes, strict=True):
            slot_bytes[Part(slot.owner or "", part.start)] += (
                layouts.nbytes(spec, shape, slot.dtype) if slot.owner is not None else 0
            )
    holdings = []
    for path, held in placed.variables.items():
        spec, dtype = layouts.variables[path], task.abstract_model.shapes[path].dtype
        for part, shape in zip(held.parts, held.shapes, strict=True):
            layers = f"[{part.start}:{part.start + shape[held.spans.dim]}]" if held.spans else ""
            sizes = layouts.nbytes(spec, shape, dtype), slot_bytes[part]
            stages = tuple(placed.readers(part))
            holdings.append(
                Holding(path + layers, shape, str(dtype), describe(spec), *sizes, stages)
            )
    return tuple(holdings)


def _stage_notes(step: Step) -> list[str]:
    plan, placed = step.plan, step.staging
    notes, trained = [], set(step.task.trained)
    tied = [p.path for p in placed.partition.parts if p.path in trained and placed.readers(p)[1:]]
    if tied:
        notes.append(
            f"Several stages read {listing(tied)}. The first keeps and updates such a weight; in "
            "each step it sends the others a copy, and they send back their gradients."
        )
    if plan.microbatches < plan.stages:
        notes.append(
            f"With microbatches={plan.microbatches}, the {plan.stages} stages never all work at "
            "once. The pipeline saves memory, but needs more micro-batches to save time."
        )
    return notes


def _outcome(analysis: BatchAnalysis, count: int) -> str:
    if count == 1:
        whole = "The" if analysis.two_pass or not analysis.exact else "So the"
        return f"{whole} batch stays whole (microbatches=1), and data parallelism sees all of it."
    if analysis.two_pass:
        return (
            f"They do so only at the end, so microbatches={count} is exact, at the price of a "
            "second forward pass. Task(exact=False) averages over the micro-batches instead."
        )
    if not analysis.exact:
        return (
            f"With exact=False, each of the {count} micro-batches computes those terms for its "
            "own rows, and they are averaged."
        )
    return (
        f"With microbatches={count} the loss is the row-weighted mean of the micro-batches' "
        "losses, which is not the whole batch's. Use microbatches=1 for that."
    )


def _row_notes(step: Step) -> list[str]:
    notes, task, plan = [], step.task, step.plan
    rows, count = task.example.rows, plan.microbatches
    if (analysis := example_analysis(task)).reason:
        notes.append(f"The rows interact: {analysis.reason}. {_outcome(analysis, count)}")
    if count > 1 and rows // count < plan.data <= rows:
        notes.append(
            f"A micro-batch has fewer rows than there are replicas (data={plan.data}), so some "
            "idle. microbatch_size counts the rows over all replicas: multiply a size for each "
            f"replica by {plan.data}, or use at most microbatches={rows // plan.data}."
        )
    elif plan.data > 1 and rows % (plan.data * min(count, rows)):
        notes.append(
            f"The example's {rows} rows do not divide evenly among data={plan.data} and "
            f"microbatches={count}. The result is exact, but some devices idle: a multiple of "
            f"{plan.data * count} rows is faster."
        )
    if plan.data > 1 and step.microbatches.count > 1 and not step.microbatches.manual:
        cause = (
            "the loss has an operation that needs the whole mesh, such as a shard_map of its own"
            if step.microbatches.split.separable
            else "the replicas must see each other's rows"
        )
        notes.append(
            f"Each micro-batch reduces its own gradient, because {cause}. Fewer microbatches "
            "send less."
        )
    return notes
