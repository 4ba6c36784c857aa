"""Tracing a few of `fit`'s steps, and holding the measured speed against the plan's estimate."""

import dataclasses
import os
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from meshwright.errors import Error
from meshwright.plans.plan import Plan
from meshwright.storage.places import on_disk
from meshwright.text.figures import human_seconds
from meshwright.training.fit import fit
from meshwright.training.job import Job
from meshwright.training.loop import Options, Record
from meshwright.training.result import Result

_TRACED_STEPS = 3


def fit_profiled(
    job: Job, batches: Iterable[Any], options: Options, folder: object
) -> list[Record]:
    """`fit`, with a trace written to `folder` and a summary on standard error."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"profile must be a folder's path, not {type(folder).__name__}.")
    if not str(folder):
        raise Error("profile is empty. Name a folder for the trace.")

    def on_step(step: int, result: Result) -> object:
        profiler.after_step()
        return options.on_step and options.on_step(step, result)

    with _Profiler(on_disk(folder, "A profile")) as profiler:
        history = fit(job, batches, dataclasses.replace(options, on_step=on_step))
    if jax.process_index() == 0:
        print(_speed(job.plan, job.task.example.rows, history), file=sys.stderr)
        if len(history) > 1 and (trace := profiler.trace()):
            print(f"Open '{trace}' in Perfetto.", file=sys.stderr)
    return history


class _Profiler:
    """Traces the steps after the first, which compiles. Use it as a context manager."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(
                f"The profile cannot be written to '{folder}': {error.strerror}. Name a folder."
            ) from None
        # Traces are named by host and second, so the processes of one host would collide.
        self._own = folder / (f"process-{jax.process_index()}" if jax.process_count() > 1 else "")
        self._steps, self._tracing = 0, False

    def __enter__(self) -> "_Profiler":
        return self

    def __exit__(self, *error: object) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == 1:
            jax.profiler.start_trace(self._own, create_perfetto_trace=True)
            self._tracing = True
        elif self._steps > _TRACED_STEPS:
            self.__exit__()

    def trace(self) -> Path | None:
        """The file that this run wrote. The folder may hold those of other runs."""
        traces = self._own.glob("plugins/profile/*/perfetto_trace.json.gz")
        return max(traces, key=os.path.getmtime, default=None)


def _speed(plan: Plan, rows: int, history: Sequence[Record]) -> str:
    """The median step with the example's `rows` beside the estimate, which is for those."""
    if len(history) < 2:
        return "No speed was measured, as the first step compiles. Train for more steps."
    like = [record for record in history[1:] if record["rows"] == rows]
    if not like:
        return (
            f"No speed was measured, as no step after the first had the example's {rows} rows. "
            "Give the task an example of the size that it trains on."
        )
    # Tracing slows a step down, so those count only if there are no others.
    timed = [r for r in like if r["step"] > history[0]["step"] + _TRACED_STEPS] or like
    seconds, estimate = statistics.median(r["seconds"] for r in timed), plan.estimate
    text = f"Measured: step time {human_seconds(seconds)}"
    if estimate is not None:
        text += (
            f", MFU {estimate.mfu * estimate.step_seconds / seconds:.1%}. Estimated: step time "
            f"{human_seconds(estimate.step_seconds)}, MFU {estimate.mfu:.1%}"
        )
    return f"{text}."
