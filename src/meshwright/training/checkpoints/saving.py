"""Saving: a copy to the host, then a thread that writes, seals and commits it.

A process has one save in flight at most, so that it holds one such copy. Every process makes the
same calls here in the same order.
"""

import concurrent.futures.thread
import contextlib
import functools
import json
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.distributed import watchdog
from meshwright.distributed.agreement import barrier, from_first, together
from meshwright.errors import Error, listing
from meshwright.storage import places
from meshwright.storage.places import Place
from meshwright.storage.retries import kind_of
from meshwright.task import TracedTask
from meshwright.training.checkpoints import folders, lock, shards, store, sums
from meshwright.training.checkpoints.folders import Draft
from meshwright.training.checkpoints.matching import match
from meshwright.training.checkpoints.record import ARRAYS, FILE, Record
from meshwright.training.checkpoints.shards import Name, Shards
from meshwright.training.identity import Run
from meshwright.training.job import Job

# These releases start no thread once the main one has ended, so a save could not outlive it.
ENDS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_TESTED_AT_ONCE = 2**20

_writer = concurrent.futures.thread.ThreadPoolExecutor(1, "meshwright-checkpoint")
_in_flight: list[concurrent.futures.Future[None]] = []


@watchdog.excused()
def start(job: Job, folder: Place, keep: int | None) -> None:
    """Start saving. The job may take its next step at once."""
    settle()
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock.holding(job, folder))
        fixed = {("variables", path) for path in shards.frozen_paths(job.task)}
        begun = None
        with together():
            if jax.process_index() == 0:
                begun = _begin(job, folder, bool(fixed))
        token, name, copy, is_new = from_first(begun)
        job.folders.add(folder)
        arrays = shards.snapshot(job.task, job.engine, shards.state_shapes(job.task).keys() - fixed)
        job.run = job.run.with_sources(shards.weight_digests(job.task, job.run, arrays))
        drafts = {Draft(folder, name, token): arrays}
        if is_new:
            job.frozen_copies[folder] = copy
            frozen = shards.snapshot(job.task, job.engine, fixed)
            drafts = {Draft(folder, copy, token): frozen, **drafts}
        record = Record.of(job, copy)
        job.checkpoint = record.name
        _in_flight.append(_writer.submit(_save, job.task, drafts, record, keep, stack.pop_all()))


def note_export(job: Job) -> None:
    """Let the weights as they are now count as the run's source in its later checkpoints."""
    weights = shards.snapshot(job.task, job.engine, set(shards.telling(job.task, job.run)))
    job.run = job.run.with_sources(shards.weight_digests(job.task, job.run, weights))


def check() -> None:
    """Raise if this process already knows that `finish` will."""
    for save in _in_flight:
        if save.done():
            save.result()


def wait_alone() -> None:
    """Wait for this process's part of the save in flight, when the others may not call."""
    concurrent.futures.wait(_in_flight)


def finish() -> None:
    """Wait for the save in flight. If it failed on any process, raise `Error` on all."""
    if _in_flight:
        wait_alone()
        with together():
            _in_flight.pop().result()


def settle() -> None:
    """Wait for the save in flight, whose failure is no reason to refuse what comes next."""
    try:
        finish()
    except Error as error:
        warnings.warn(str(error), stacklevel=4)


def _begin(job: Job, folder: Place, has_frozen: bool) -> tuple[str, str, str | None, bool]:
    """The save's token, the names of the checkpoint and its frozen copy, and if that is new."""
    if folder not in job.folders:
        _check_earlier_run(job, folder)
    copy = job.frozen_copies.get(folder)
    is_new = has_frozen and not (copy and folders.is_committed(folder / copy))
    copy = folders.new_frozen_name() if is_new else copy
    with _explained(folder, job.steps):
        lock.confirm(folder)
        token, name = folders.new_token(), folders.next_name(folder, job.steps)
        folders.remove_drafts(folder)
        for each in filter(None, [name, copy if is_new else None]):
            Draft(folder, each, token).begin()
    return token, name, copy, is_new


def _check_earlier_run(job: Job, folder: Place) -> None:
    """A resume takes the newest checkpoint, so it matters whose that was."""
    for newest in folders.checkpoints(folder)[:1]:
        with contextlib.suppress(sums.DamagedError):
            match(Record.read(newest), job.task, newest, "Save into another folder.")
        if folders.step_of(newest) > job.steps:
            warnings.warn(
                f"'{folder}' holds step {folders.step_of(newest)} of an earlier run, and step "
                f"{job.steps} now takes its place as the newest. To go on with it, restore first.",
                stacklevel=6,
            )


def _is_of(run: Run, checkpoint: Place) -> bool:
    try:
        return Record.read(checkpoint).run.id == run.id
    except Error:  # What does not say whose it is may be anyone's.
        return False


def _save(
    task: TracedTask,
    drafts: Mapping[Draft, dict[Name, Shards]],
    record: Record,
    keep: int | None,
    locked: contextlib.ExitStack,
) -> None:
    """Every process writes its blocks. The first then commits the drafts, in their order."""
    first, (*_, last) = jax.process_index() == 0, drafts
    names = {draft: list(arrays) for draft, arrays in drafts.items()}
    try:
        with _explained(last.folder, record.step):
            try:
                for draft, arrays in drafts.items():
                    _write_own(task, draft.place, arrays)
            finally:  # A process that failed must not leave the others waiting.
                for arrays in drafts.values():
                    arrays.clear()
                barrier(f"{last.token} written")
            for draft in drafts if first else ():
                _commit(draft, names[draft], record)
        if first:
            _prune(last.folder, keep, record.run)
    finally:
        with watchdog.excused():  # Waiting for the other processes is not.
            for draft in drafts if first else ():
                draft.abandon()
            locked.close()
        # When one process ends, the launcher ends all, so none may finish before the commit.
        barrier(f"{last.token} ended")


@watchdog.excused()
def _write_own(task: TracedTask, folder: Place, arrays: dict[Name, Shards]) -> None:
    if spoilt := _spoilt(task, arrays):
        raise Error(f"there are values that are not finite in {listing(spoilt)}")
    if not folder.exists():
        raise Error(
            f"process {jax.process_index()} does not see that folder, and all must share it"
        )
    own = store.write(folder / ARRAYS, arrays, jax.process_index())
    arrays.clear()  # Reading the files back for their sums takes memory too.
    sums.note(folder, own and f"{ARRAYS}/{own}", jax.process_index())


@watchdog.excused()
def _commit(draft: Draft, names: Sequence[Name], record: Record) -> None:
    if not sums.all_noted(draft.place, jax.process_count()):
        raise Error("another process did not write its part")
    store.merge(draft.place / ARRAYS, names)
    if folders.is_frozen_name(draft.name):
        places.write(draft.place / FILE, json.dumps(record.frozen).encode())
    else:
        record.write(draft.place)
    listed = sums.seal(draft.place, FILE)
    lock.confirm(draft.folder)
    draft.commit(listed)


@watchdog.excused()
def _prune(folder: Place, keep: int | None, run: Run) -> None:
    """The step is saved by now, and the next save removes what this one could not."""
    try:
        with folders.using(folder):
            folders.prune(folder, keep, functools.partial(_is_of, run))
            folders.prune_frozen(folder, _frozen_name)
    except Error as error:
        cause = error.__context__ or error
        warnings.warn(f"Old checkpoints in '{folder}' were not removed: {cause}", stacklevel=1)


def _frozen_name(checkpoint: Place) -> str | None:
    frozen = Record.read(checkpoint).frozen
    return frozen["name"] if frozen else None


def _spoilt(task: TracedTask, arrays: Mapping[Name, Shards]) -> list[str]:
    """The paths from which training could not go on. Other state may rightly be infinite."""
    tests = {("variables", path): lambda x: not np.isfinite(x).all() for path in task.trained}
    tests |= {("slots", s.path): lambda x: np.isnan(x).any() for s in task.slots if s.owner}
    return [
        name[1]
        for name, array in arrays.items()
        if name in tests
        and jnp.issubdtype(array.dtype, jnp.inexact)
        and any(tests[name](run) for block in array.blocks.values() for run in _runs(block))
    ]


def _runs(block: np.ndarray) -> Iterator[np.ndarray]:
    """A test of a whole block would take a quarter of its memory again."""
    flat = block.ravel("K")
    return (flat[at : at + _TESTED_AT_ONCE] for at in range(0, flat.size, _TESTED_AT_ONCE))


@contextlib.contextmanager
def _explained(folder: Place, step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise kind_of(error)(
            f"Step {step} was not saved in '{folder}': {cause}.\nEarlier checkpoints are as they "
            "were. Remove the cause, then save or run again."
        ) from error


def _finish_at_exit() -> None:
    for save in _in_flight:
        if (error := save.exception()) is not None:
            print(f"Error: {error}", file=sys.stderr)


# A save hands work to thread pools, and those refuse it before `atexit` functions run. This hook,
# which `concurrent.futures` uses too, is the only one that runs earlier.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
