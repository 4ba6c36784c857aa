"""The progress bar: on a terminal it redraws itself, and in a log it is a line now and then."""

import datetime
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from meshwright.text.terminal import printable

FIGURES = ("step", "loss", "grad_norm", "rows", "tokens", "learning_rate", "seconds", "eval_loss")
"""The keys of a record that do not come from `aux`."""

_SECONDS_BETWEEN_LINES, _MOST_FROM_AUX = 10, 4


class ProgressBar:
    """Shows `fit`'s records on standard error. Use it as a context manager."""

    def __init__(self, done: int, total: int | None, *, visible: bool) -> None:
        self._total, self._visible = total, visible
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not (visible and self._console.is_terminal),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=total, completed=done)
        self._seconds: float | None = None
        self._first = done + 1
        self._printed = -float("inf")
        self._unprinted = ""

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._print()

    def show(self, record: Mapping[str, Any]) -> None:
        step, seconds = record["step"], record["seconds"]
        parts = [f"step {step}" + (f"/{self._total}" if self._total else "")]
        parts.append(f"loss {record['loss']:.4f}")
        own = [key for key in record if key not in FIGURES and not key.startswith("eval_")]
        parts += [f"{printable(key)} {record[key]:.4g}" for key in own[:_MOST_FROM_AUX]]
        if "learning_rate" in record:
            parts.append(f"lr {record['learning_rate']:.3g}")
        if "eval_loss" in record:
            parts.append(f"eval loss {record['eval_loss']:.4f}")
            shown = (f"eval_{key}" for key in own[:_MOST_FROM_AUX] if f"eval_{key}" in record)
            parts += [f"eval {printable(key[5:])} {record[key]:.4g}" for key in shown]
        if step > self._first:  # The first step also compiles.
            self._seconds = 0.8 * (self._seconds or seconds) + 0.2 * seconds
            unit = "tokens" if "tokens" in record else "rows"
            parts.append(f"{record[unit] / self._seconds:,.0f} {unit}/s")
            if self._total:
                left = round((self._total - step) * self._seconds)
                parts.append(f"{datetime.timedelta(seconds=left)} left")
        self._bar.update(self._task, completed=step, description="  ".join(parts))
        if self._visible and self._bar.disable:
            self._unprinted = "  ".join(parts)
            if time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES or "eval_loss" in record:
                self._print()

    def _print(self) -> None:
        if self._unprinted:
            self._console.print(self._unprinted)
            self._printed, self._unprinted = time.monotonic(), ""
