"""Trying a folder out before the first step, so that a save does not fail after hours."""

import contextlib
import math
import shutil
from pathlib import Path

import jax
import numpy as np

from meshwright import disk
from meshwright.distributed import watchdog
from meshwright.distributed.agreement import exchange, from_first, together
from meshwright.errors import Error
from meshwright.storage import places
from meshwright.storage.places import Place
from meshwright.text.figures import human_bytes
from meshwright.training.checkpoints import folders, shards, store
from meshwright.training.checkpoints.shards import Shards
from meshwright.training.job import Job

_NAME = "000000-step-0"


@watchdog.excused()
def try_out(job: Job, folder: Place) -> None:
    """Raise `Error` on every process unless all could save `job` there. Nothing stays behind."""
    first, index = jax.process_index() == 0, jax.process_index()
    trial = folder / folders.hidden_name(_NAME, from_first(folders.new_token()))
    try:
        with together(), folders.using(folder):
            if first:
                places.names(folder)  # This tells best what is wrong with the name.
                places.write(trial / _NAME, b"")
        require_shared(trial / _NAME, folder)
        with together(), folders.using(folder):
            zero = Shards((), np.dtype("float32"), (), {(): np.zeros((), np.float32)})
            store.write(trial, {("variables", "trial"): zero}, index)
        with together(), folders.using(folder):
            if first and isinstance(trial, Path):
                _require_renaming(trial)
                _require_room(job, trial.parent)
    finally:
        if first:
            with contextlib.suppress(OSError):
                folders.remove_drafts(folder, marked=False)


def require_shared(file: Place, folder: Place) -> None:
    """Raise `Error` on every process unless all see a file that the first does."""
    if jax.process_count() == 1:
        return
    with together(), folders.using(folder):
        seen = places.appears(file)
    if not all(answers := exchange(seen)):
        raise Error(
            f"The hosts do not share '{folder}': process {answers.index(False)} does not see that "
            "folder as process 0 does. Use a file system that all mount, or a bucket (gs://, s3://)."
        )


def _require_renaming(trial: Path) -> None:
    disk.flush(trial)
    try:
        trial.rename(trial.with_name(folders.hidden_name(_NAME, folders.new_token())))
    except OSError as error:
        raise Error(
            f"Cannot keep checkpoints in '{trial.parent}': a folder cannot be renamed there "
            f"({error.strerror}). If that is a mounted bucket, give its gs:// or s3:// address."
        ) from None


def _require_room(job: Job, folder: Path) -> None:
    sizes = {
        name: math.prod(x.shape) * x.dtype.itemsize
        for name, x in shards.state_shapes(job.task).items()
    }
    kept = shards.frozen_paths(job.task) if folder in job.frozen_copies else []
    needed = sum(sizes.values()) - sum(sizes["variables", path] for path in kept)
    total, _, free = shutil.disk_usage(folder)
    if total and free < needed:  # Some file systems give no sizes.
        raise Error(
            f"Cannot keep checkpoints in '{folder}': one takes {human_bytes(needed)}, and "
            f"{human_bytes(free)} are free. Make room, or name another folder."
        )
