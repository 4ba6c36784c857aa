"""Restoring: the newest checkpoint that is whole, read in full before anything is replaced."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from meshwright.adapters.factors import Adapters
from meshwright.errors import Error, listing
from meshwright.planner.review import with_microbatches
from meshwright.plans.plan import Plan
from meshwright.sharding.digests import summary
from meshwright.sharding.patterns import select
from meshwright.storage.places import Place
from meshwright.training.checkpoints import shards
from meshwright.training.checkpoints.matching import Match, constant_slots, match, require_alpha
from meshwright.training.checkpoints.reading import Opened, newest
from meshwright.training.checkpoints.record import Record, describe_arrays
from meshwright.training.checkpoints.shards import Blocks, Box, Name
from meshwright.training.identity import Run
from meshwright.training.job import Job

_UPDATES = "gradient_step"


def restore(
    job: Job, folder: Place, check: Callable[[Record, Place], None] = lambda *_: None
) -> None:
    """Put the job where a checkpoint was, if it passes `check`. If this raises, nothing changes."""
    checkpoint, blocks = newest(folder, functools.partial(_read, job, check))
    record, home = checkpoint.record, checkpoint.path.parent
    job.go_on_from(record.seed, _plan(job, record), record.data.own())
    shards.install(job.engine, blocks)
    job.stepper.steps, job.stepper.scale = record.step, record.loss_scale
    job.run, job.checkpoint = _run(job, record), record.name
    job.folders.add(home)
    own, saved = describe_arrays(job.task)["variables"], record.arrays["variables"]
    paths, frozen = shards.frozen_paths(job.task), record.frozen or {}
    alike = frozen.get("paths") == paths and all(own[path] == saved[path] for path in paths)
    job.frozen_copies = {home: frozen["name"]} if alike else {}


def warm_start(job: Job, folder: Place, patterns: Sequence[str]) -> None:
    """Take the variables that the patterns match, and nothing else."""
    if not patterns:
        raise Error("only is empty. Give patterns for the variables to take, such as 'body/.*'.")
    own = describe_arrays(job.task)["variables"]
    paths = sorted(select(patterns, own, "only"))

    def read(checkpoint: Opened) -> dict[Name, Blocks]:
        saved = checkpoint.record.arrays["variables"]
        kind = functools.partial(re.sub, r"^b?float\d+", "float")
        if odd := [path for path in paths if kind(saved.get(path, "")) != kind(own[path])]:
            raise Error(
                f"The checkpoint '{checkpoint.path}' cannot give {listing(odd)}: '{odd[0]}' is "
                f"{saved.get(odd[0], 'missing')} there, and {own[odd[0]]} here. Narrow `only`."
            )
        names = {("variables", path) for path in paths}
        wanted = {name: x for name, x in shards.wanted(job.engine).items() if name in names}
        found = {name: x for name, x in checkpoint.blocks(wanted).items() if name in wanted}
        return found | _merged(job, checkpoint, paths, wanted)

    checkpoint, blocks = newest(folder, read)
    shards.install(job.engine, blocks)
    job.with_start(dict.fromkeys(paths, checkpoint.record.name))


def _merged(
    job: Job, checkpoint: Opened, paths: Sequence[str], wanted: Mapping[Name, Collection[Box]]
) -> dict[Name, Blocks]:
    """Those weights that have an adapter in the checkpoint and none here, with it added."""
    if checkpoint.record.adapters is None:
        return {}
    saved, own = Adapters.from_json(checkpoint.record.adapters), job.task.task.adapters
    if own and not set(own.paths).isdisjoint(paths):
        require_alpha(checkpoint.record, job.task, checkpoint.path, "Give mw.lora that alpha.")
    found = {}
    for (kind, path), boxes in wanted.items():
        if path in saved.roles and not (own and path in own.roles):
            whole = np.asarray(saved.merged(path, checkpoint.variable))
            found[kind, path] = {box: whole[tuple(slice(*x) for x in box)] for box in boxes}
    return found


def _read(
    job: Job, check: Callable[[Record, Place], None], checkpoint: Opened
) -> dict[Name, Blocks]:
    record, advice = checkpoint.record, "Use the task that saved it, or another folder."
    found = match(record, job.task, checkpoint.path, advice)
    check(record, checkpoint.path)
    wanted = shards.wanted(job.engine)
    counters = (x for x, text in record.arrays["slots"].items() if text.endswith("[]"))
    boxes: dict[Name, Collection[Box]] = {
        ("slots", x): [()] for x in counters if x.endswith(_UPDATES)
    }
    boxes |= {found.saved[name]: each for name, each in wanted.items() if name in found.saved}
    stored = checkpoint.blocks(boxes)
    blocks = {name: stored[found.saved[name]] for name in wanted if name in found.saved}
    blocks |= {name: {(): _count(name[1], record, stored)} for name in found.counters}
    return blocks | _from_code(job, record, found, blocks)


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
