"""Restoring: the newest checkpoint that is whole, read in full before anything is replaced."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax
import numpy as np

from meshwright.collector import collector_paused
from meshwright.distributed.agreement import from_first, together
from meshwright.errors import Error
from meshwright.planner.review import with_microbatches
from meshwright.plans.plan import Plan
from meshwright.sharding.digests import summary
from meshwright.training.checkpoints import folders, saving, shards, store, sums
from meshwright.training.checkpoints.matching import Match, constant_slots, match
from meshwright.training.checkpoints.record import ARRAYS, FILE, Record
from meshwright.training.checkpoints.shards import Blocks, Box, Name
from meshwright.training.checkpoints.sums import DamagedError
from meshwright.training.identity import Run
from meshwright.training.job import Job

_UPDATES = "gradient_step"


def candidates(folder: Path) -> list[Path]:
    """What `restore` would try, in order. Every process gets the first one's answer."""
    saving.settle()
    with together():
        found = folders.checkpoints(folder) + ([folder] if (folder / FILE).is_file() else [])
    return [folder / name for name in from_first([str(p.relative_to(folder)) for p in found])]


def restore(
    job: Job, folder: Path, check: Callable[[Record, Path], None] = lambda *_: None
) -> None:
    """Put the job where a checkpoint was, if it passes `check`. If this raises, nothing changes."""
    faults = []
    for checkpoint in candidates(folder):
        try:
            with collector_paused():
                record, blocks = _read(job, checkpoint, check)
        except DamagedError as error:
            faults.append(f"The checkpoint '{checkpoint}' is damaged: {error}.")
            continue
        for fault in faults:
            warnings.warn(f"{fault} Restoring step {record.step} instead.", stacklevel=3)
        job.go_on_from(record.seed, _plan(job, record), record.data.own())
        shards.install(job.engine, blocks)
        job.stepper.steps, job.stepper.scale = record.step, record.loss_scale
        job.run, job.checkpoint = _run(job, record), record.name
        job.folders.add(checkpoint.parent)
        return
    if not faults:
        raise Error(f"There is no checkpoint in '{folder}'. Name the folder that was saved into.")
    advice = "None is whole. Bring back a copy, or start again in another folder."
    raise Error("\n".join([*faults, advice]))


def _read(
    job: Job, checkpoint: Path, check: Callable[[Record, Path], None]
) -> tuple[Record, dict[Name, Blocks]]:
    with together(DamagedError):
        sums.check(checkpoint, FILE, jax.process_index(), jax.process_count())
    record = Record.read(checkpoint)
    found = match(record, job.task, checkpoint, "Use the task that saved it, or another folder.")
    check(record, checkpoint)
    wanted = shards.wanted(job.engine)
    boxes: dict[Name, Collection[Box]] = {
        (kind, path): [()] if path.endswith(_UPDATES) and text.endswith("[]") else ()
        for kind, arrays in record.arrays.items()
        for path, text in arrays.items()
        if not re.search(r"[\[ ]0[,\]]", text)  # An empty array is not stored.
    }
    boxes |= {found.saved[name]: each for name, each in wanted.items() if name in found.saved}
    with together(DamagedError):
        try:
            stored = store.read(checkpoint / ARRAYS, boxes)
        except (OSError, ValueError) as error:
            raise DamagedError(f"its arrays cannot be read ({error})") from error
    blocks = {name: stored[found.saved[name]] for name in wanted if name in found.saved}
    blocks |= {name: {(): _count(name[1], record, stored)} for name in found.counters}
    return record, blocks | _from_code(job, record, found, blocks)


def _count(path: str, record: Record, stored: Mapping[Name, Blocks]) -> np.ndarray:
    """Where a new counter starts: at the step, or inside `optax.MultiSteps` at its updates."""
    outer, inside, _ = path.rpartition("inner_opt_state/")
    updates = stored.get(("slots", outer + _UPDATES)) if inside else None
    return updates[()] if updates else np.asarray(record.step)


def _from_code(
    job: Job, record: Record, found: Match, blocks: Mapping[Name, Blocks]
) -> dict[Name, Blocks]:
    """The hyperparameters that take the code's value: all but those that training has changed."""
    constant = constant_slots(job.task) if job.hyperparameters else set()

    def changed(name: Name) -> bool:
        if name not in found.saved or name[1] in constant:
            return False
        first = record.run.hyperparameters.get(found.saved[name][1])
        return any(float(block) != first for block in blocks[name].values())

    values = {("slots", path): np.asarray(value) for path, value in job.hyperparameters.items()}
    return {name: {(): value} for name, value in values.items() if not changed(name)}


def _run(job: Job, record: Record) -> Run:
    """The checkpoint's run, of which this job's own start is now a source too."""
    run = record.run.resumed_from(record.name).with_sources([summary(job.start)])
    start = job.start if run.start is None else run.start
    return dataclasses.replace(run, start=start, hyperparameters=job.hyperparameters)


def _plan(job: Job, record: Record) -> Plan:
    """Random streams and other state depend on the micro-batches, so the run keeps its own."""
    plan = job.plan
    if "microbatches" in plan.report.pinned or plan.microbatches == record.microbatches:
        return plan
    note = (
        f"The run keeps its checkpoint's microbatches={record.microbatches}, where the planner "
        f"chose {plan.microbatches}. Pin microbatches to change it."
    )
    kept = with_microbatches(job.task, plan, job.engine.stages.target, record.microbatches)
    return kept.with_report(notes=(*kept.notes, note))
