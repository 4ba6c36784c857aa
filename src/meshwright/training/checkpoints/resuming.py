"""`fit`'s resume, which is automatic, and so must tell its own run from another."""

import dataclasses

from meshwright.distributed.agreement import from_first
from meshwright.errors import listing
from meshwright.sharding.digests import summary
from meshwright.storage.places import Place
from meshwright.task import traced
from meshwright.training.checkpoints import reading, restoring, shards
from meshwright.training.checkpoints.record import Record
from meshwright.training.identity import AnotherRunError, Facts, differences
from meshwright.training.job import Job
from meshwright.training.position import Reader
from meshwright.variables.sources import loaded_weights


def resume(job: Job, folder: Place, reader: Reader) -> bool:
    """Restore from `folder`, unless it has no checkpoint or the job has used it before."""

    def check(record: Record, checkpoint: Place) -> None:
        causes = [_other_start(job, record), from_first(_other_data(record, reader.facts))]
        if found := [cause for cause in causes if cause]:
            heading = f"The checkpoint '{checkpoint}' is of another run."
            raise AnotherRunError("\n".join([heading, *found]))

    if folder in job.folders:
        return False
    if reading.candidates(folder):
        restoring.restore(job, folder, check)
        job.resumed = folder
        return True
    if job.checkpoint is not None:
        job.run = job.run.resumed_from(job.checkpoint)
    return False


def _other_start(job: Job, record: Record) -> str | None:
    run = record.run
    if record.step < job.steps:
        return f"It is at step {record.step}, and this trainer is at step {job.steps} already."
    if run.start is None:
        return None
    if job.has_restored:  # That, and not `init`, is where this job's weights are from.
        if job.checkpoint in (*run.resumed, record.name):
            return None
        return f"It did not go on from step {job.steps}, which this trainer has restored."
    if job.start == run.start or summary(job.start) in run.sources:
        return None
    weights = shards.snapshot(job.task, job.engine, set(shards.telling(job.task, run)))
    if not set(run.sources).isdisjoint(shards.weight_digests(job.task, run, weights)):
        return None
    paths = [
        path for path in {**run.start, **job.start} if run.start.get(path) != job.start.get(path)
    ]
    # What NumPy draws unseeded differs from one call of `init` to the next, and identifies nothing.
    tasks = job.task, traced(dataclasses.replace(job.task.task))
    first, again = (loaded_weights(task.abstract_model) for task in tasks)
    paths = [path for path in paths if again.get(path) == first.get(path)]
    if not from_first(paths):
        return None
    return f"It started from other weights: init gives other values for {listing(paths)}."


def _other_data(record: Record, own: Facts) -> str | None:
    """A program may call `fit` on several data sets in turn, and starts again with the first."""
    found = [differences(facts, own) for facts in record.run.data]
    return "\n".join(["It read other data:", *found[-1]]) if found and all(found) else None
