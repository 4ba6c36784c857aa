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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.distributed.agreement import from_first, together
from meshwright.errors import Error, listing
from meshwright.task import TracedTask
from meshwright.training.checkpoints import folders, lock, shards, store, sums
from meshwright.training.checkpoints.matching import match
from meshwright.training.checkpoints.record import ARRAYS, FILE, Record
from meshwright.training.checkpoints.shards import Name, Shards
from meshwright.training.identity import Run
from meshwright.training.job import Job

# These releases start no thread once the main one has ended, so a save could not outlive it.
ENDS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_writer = concurrent.futures.thread.ThreadPoolExecutor(1, "meshwright-checkpoint")
_in_flight: list[concurrent.futures.Future[None]] = []


def start(job: Job, folder: Path, keep: int | None) -> None:
    """Start saving. The job may take its next step at once."""
    settle()
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock.holding(job, folder))
        name = None
        with together():
            if jax.process_index() == 0:
                if folder not in job.folders:
                    _check_earlier_run(job, folder)
                name = folders.new_draft(folder, job.steps).name
        draft = folder / from_first(name)
        job.folders.add(folder)
        fixed = {("variables", path) for path in shards.frozen_paths(job.task)}
        arrays = shards.snapshot(job.task, job.engine, shards.state_shapes(job.task).keys() - fixed)
        job.run = job.run.with_sources(shards.weight_digests(job.task, job.run, arrays))
        copy, frozen = job.frozen_copies.get(folder), {}
        if fixed and not from_first(copy is not None and (folder / copy).is_dir()):
            copy = job.frozen_copies[folder] = from_first(folders.new_frozen_name())
            frozen = shards.snapshot(job.task, job.engine, fixed)
        record = Record.of(job, copy)
        job.checkpoint = record.name
        _in_flight.append(
            _writer.submit(_save, job.task, draft, record, arrays, frozen, keep, stack.pop_all())
        )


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


def _check_earlier_run(job: Job, folder: Path) -> None:
    """A resume takes the newest checkpoint, so it matters whose that was."""
    for newest in folders.checkpoints(folder)[:1]:
        with contextlib.suppress(sums.DamagedError):
            match(Record.read(newest), job.task, newest, "Save into another folder.")
        if folders.step_of(newest) > job.steps:
            warnings.warn(
                f"'{folder}' holds step {folders.step_of(newest)} of an earlier run, and step "
                f"{job.steps} now takes its place as the newest. To go on with it, restore first.",
                stacklevel=4,
            )


def _is_of(run: Run, checkpoint: Path) -> bool:
    try:
        return Record.read(checkpoint).run.id == run.id
    except Error:  # What does not say whose it is may be anyone's.
        return False


def _save(
    task: TracedTask,
    draft: Path,
    record: Record,
    arrays: dict[Name, Shards],
    frozen: dict[Name, Shards],
    keep: int | None,
    locked: contextlib.ExitStack,
) -> None:
    first = jax.process_index() == 0
    try:
        with _explained(draft.parent, record.step):
            try:
                if frozen and record.frozen:
                    copy = draft / record.frozen["name"]
                    _write(
                        task,
                        copy,
                        frozen,
                        lambda: (copy / FILE).write_text(json.dumps(record.frozen)),
                    )
                    if first:
                        folders.commit_frozen(copy)
            except BaseException:  # The others wait for this process's arrays too.
                store.barrier(_barrier(draft))
                raise
            _write(task, draft, arrays, lambda: record.write(draft))
            if first:
                folders.commit(draft, keep, functools.partial(_is_of, record.run))
                folders.prune_frozen(draft.parent, _frozen_name)
    finally:
        if first:
            folders.discard(draft)
        locked.close()
        # When one process ends, the launcher ends all, so none may finish before the commit.
        store.barrier(f"{draft.name} ended")


def _write(
    task: TracedTask, folder: Path, arrays: dict[Name, Shards], describe: Callable[[], object]
) -> None:
    """Every process writes its blocks. The first then indexes, describes and seals them."""
    names = list(arrays)
    try:
        _write_own(task, folder, arrays)
    finally:  # A process that failed must not leave the others waiting.
        arrays.clear()
        store.barrier(_barrier(folder))
    if jax.process_index() == 0:
        if not sums.all_noted(folder, jax.process_count()):
            raise Error("another process did not write its part")
        store.merge(folder / ARRAYS, names)
        describe()
        sums.seal(folder, FILE)


def _barrier(folder: Path) -> str:
    return f"{folder.name} written"


def _write_own(task: TracedTask, folder: Path, arrays: Mapping[Name, Shards]) -> None:
    if spoilt := _spoilt(task, arrays):
        raise Error(f"there are values that are not finite in {listing(spoilt)}")
    if folders.is_frozen_name(folder.name) and folder.parent.is_dir():
        folder.mkdir(exist_ok=True)
    if not folder.is_dir():
        raise Error(
            f"process {jax.process_index()} does not see that folder, and all must share it"
        )
    sums.note(folder, store.write(folder / ARRAYS, arrays), jax.process_index())


def _frozen_name(checkpoint: Path) -> str | None:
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
        and any(map(tests[name], array.blocks.values()))
    ]


@contextlib.contextmanager
def _explained(folder: Path, step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = str(error).partition(" [")[0]
        raise Error(
            f"Step {step} was not saved in '{folder}': {cause}.\nEarlier checkpoints are as they "
            "were. Remove the cause, then save or run again."
        ) from error


def _finish_at_exit() -> None:
    for save in _in_flight:
        if (error := save.exception()) is not None:
            print(f"Error: {error}", file=sys.stderr)


# Orbax hands work to thread pools, and those refuse it before `atexit` functions run. This hook,
# which `concurrent.futures` uses too, is the only one that runs earlier.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
