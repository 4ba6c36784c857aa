"""`fit`: its arguments, and finding the run and the place in the data from which to go on."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterable, Sized
from typing import Any

from meshwright.distributed import watchdog
from meshwright.distributed.agreement import from_first, require_same
from meshwright.errors import Error
from meshwright.sharding.batches import is_iterable
from meshwright.training.feed import Feed
from meshwright.training.identity import differences
from meshwright.training.job import Job
from meshwright.training.loop import Loop, Options, Record
from meshwright.training.position import Reader


def fit(job: Job, batches: Iterable[Any], options: Options) -> list[Record]:
    """Train until `options.steps` steps are done or the batches end, and return each record."""
    if not is_iterable(batches):
        raise TypeError(
            f"fit takes an iterable of batches, not {type(batches).__name__}. "
            "For one batch, call step(batch)."
        )
    same = job.feed is not None and job.feed.reader.reads(batches)
    feed = job.feed if same and job.feed else Feed(Reader(batches, job.task), job.receive)
    shared = {name: getattr(options, name) for name in ("steps", "save_every", "eval_every")}
    for name in ("checkpoints", "eval_batches"):
        shared[f"whether there are {name}"] = getattr(options, name) is not None
    require_same(shared, "Call fit with the same arguments on every process.")
    job.feed = feed if feed.reader.reads(batches) else None
    with contextlib.ExitStack() as stack:
        if (folder := options.checkpoints) is not None:
            from meshwright.training.checkpoints import lock, resuming, saving

            saving.settle()
            stack.enter_context(lock.holding(job, folder))
            if resuming.resume(job, folder, feed.reader) and options.visible:
                print(f"Resumed from step {job.steps} in '{folder}'.", file=sys.stderr)
        history, stopped = _go_on(job, batches, feed, options)
        job.passes[folder] += options.steps is None and not stopped
        return history


def _go_on(
    job: Job, batches: Iterable[Any], feed: Feed, options: Options
) -> tuple[list[Record], bool]:
    """The records, and whether `on_step` ended the run."""
    passes = job.passes[options.checkpoints]
    resumed = job.restored and job.resumed is not None and job.resumed == options.checkpoints
    if resumed and options.steps is None and passes < job.position.passes:
        if options.visible:  # A loop over epochs that starts again comes by the earlier ones.
            print(f"Pass {passes + 1} over the data is done already.", file=sys.stderr)
        return [], False
    if options.steps is not None and job.steps >= options.steps:
        if options.steps and not resumed:
            warnings.warn(
                f"fit(steps={options.steps}) has nothing to do: steps is the count to reach, and "
                f"this trainer has done {job.steps}.",
                stacklevel=4,
            )
        return [], False
    if not feed.reader.position.batches:
        _seek(job, batches, feed, options, resumed)
        feed.reader.position = dataclasses.replace(feed.reader.position, passes=passes)
    skipped = feed.reader.position.batches
    job.ran_out = False
    loop = Loop(job, feed, options)
    history = loop.run(_last_step(job, batches, skipped, options.steps))
    if not history and not (skipped and job.restored):
        raise Error("fit got no batches. If they come from an iterator, it may be used up.")
    job.restored = False
    job.ran_out = not loop.stopped and (options.steps is None or job.steps < options.steps)
    if options.steps is not None and job.ran_out:
        warnings.warn(
            f"The batches ran out at step {job.steps} of {options.steps}. "
            "Repeat the data to train longer.",
            stacklevel=4,
        )
    return history, loop.stopped


@watchdog.excused()
def _seek(job: Job, batches: Iterable[Any], feed: Feed, options: Options, resumed: bool) -> None:
    """Leave the data at their start, unless they are those of a run that is to be continued."""
    reader, position = feed.reader, job.position
    continues = options.checkpoints is not None or (job.restored and position.by_fit)
    if not continues or not position.batches or (job.ran_out and not job.restored):
        return
    changed = any(differences(last, reader.facts) for last in job.run.data[-1:] if position.by_fit)
    if from_first(reader.starts_like(position) and not changed):
        reader.seek(position)
        # A loop over epochs asks for another pass.
        if not job.restored and from_first(reader.at_end()):
            feed.reader = Reader(batches, job.task)
    elif resumed or (job.restored and changed and options.checkpoints is not None):
        warnings.warn(
            "These batches do not begin as those of the checkpoint's run did, or are other data, "
            f"so they are read from their start, not after the first {position.batches}. To resume "
            "exactly, pass the same data in the same order, with any shuffling seeded.",
            stacklevel=6,
        )


def _last_step(job: Job, batches: Any, skipped: int, steps: int | None) -> int | None:
    if steps is None and isinstance(batches, Sized):
        with contextlib.suppress(TypeError):  # Some loaders have a length only if their data do.
            # Grain gives a data set that repeats for ever a length near the largest integer.
            return job.steps + len(batches) - skipped if len(batches) < 2**48 else None
    return steps
