"""What the flags say about a target, and what a command gets for it."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import meshwright as mw
from meshwright.cli.flags import Flag, Given, group
from meshwright.cli.pins import Pins
from meshwright.errors import Error
from meshwright.limits import LARGEST_IMAGE, LONGEST_SEQUENCE, MOST_ROWS, within

MAX = "max"


def _rows_or_max(text: str) -> int | str:
    if text.strip().lower() == MAX:
        return MAX
    if not text.strip().isdecimal():
        raise Error(f"--batch cannot read '{text}'. Give a number of rows, or `max`.")
    return int(text)


_ROWS = "Rows in each step's batch, over all devices."
_SHAPE = (
    Flag("rows", "--batch", int, "N", _ROWS, least=1),
    Flag("sequence", "--sequence", int, "N", "Tokens in each row.", least=1),
    Flag("image_size", "--image-size", int, "N", "Pixels along each side of an image.", least=1),
    Flag("compute_dtype", "--compute-dtype", str, "TYPE", "float32, bfloat16 or float16."),
    Flag("tokenizer", "--tokenizer", str, "NAME", "A Hugging Face name or folder, or `bytes`."),
    Flag("field", "--field", str, "KEY", "Where records have their text. Default: text."),
    Flag("lora", "--lora", int, "RANK", "Train only adapters of this rank.", least=1),
    Flag(
        "lora_alpha", "--lora-alpha", float, "ALPHA", "Scales them by ALPHA / RANK. Default: RANK."
    ),
    Flag("lora_targets", "--lora-targets", list[str], "PATTERN", "The matrices that get them."),
)
_LEARNING = (
    Flag("learning_rate", "--learning-rate", float, "RATE", "The rate after warming up."),
    Flag("warmup_steps", "--warmup", int, "N", "Steps over which the rate rises.", least=0),
    Flag("decay", "--decay", str, "HOW", "cosine or linear: the rate then falls to 0 at the end."),
    Flag(
        "steps",
        "--steps",
        int,
        "N",
        "The step to stop at. Default: one pass, or a preset's 100.",
        least=1,
    ),
    Flag("epochs", "--epochs", float, "N", "Or the passes over the data."),
    Flag("held_out", "--held-out", float, "SHARE", "Evaluate on this share, such as 0.05."),
    Flag("seed", "--seed", int, "N", "Seeds the order, new weights and dropout.", least=0),
)
_SPELLINGS = {"files": "--data"} | {flag.name: flag.spelling for flag in (*_SHAPE, *_LEARNING)}
_MOST_EPOCHS = 10**6
_LIMITS = {"rows": MOST_ROWS, "sequence": LONGEST_SEQUENCE, "image_size": LARGEST_IMAGE}

with_shape = group("shape", _SHAPE)
_ANY_ROWS = Flag(
    "rows", "--batch", str, "N|max", f"{_ROWS} `max`: the most that fit.", _rows_or_max
)
with_shape_or_max = group("shape", (_ANY_ROWS, *_SHAPE[1:]))
with_learning = group("learning", _LEARNING)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The flags that describe a task and its data. `None` leaves the target's own choice."""

    files: Sequence[Path] | None = None
    rows: int | None = None
    sequence: int | None = None
    image_size: int | None = None
    compute_dtype: str | None = None
    tokenizer: str | None = None
    field: str | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    decay: str | None = None
    steps: int | None = None
    epochs: float | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    held_out: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 <= self.learning_rate < math.inf:
            raise Error(f"--learning-rate {self.learning_rate} is out of range. Try 1e-4.")
        if self.decay not in (None, "cosine", "linear"):
            raise Error(f"--decay {self.decay} is unknown. Use cosine or linear, or leave it out.")
        if self.epochs is not None and not 0 < self.epochs <= _MOST_EPOCHS:
            raise Error(
                f"--epochs {self.epochs} is out of range. Use more than 0, up to a million."
            )
        if self.steps is not None:
            self.refuse(["epochs"], "--steps says how long to train")
        if self.lora is None:
            self.refuse(["lora_alpha", "lora_targets"], "there is no --lora RANK")
        for name, size in self.given(*_LIMITS).items():
            within(_SPELLINGS[name], size, _LIMITS[name])

    def adapted(self, task: "mw.Task", targets: str | None = None) -> "mw.Task":
        """The task with the adapters that the flags ask for. `targets` is the default for those."""
        if self.lora is None:
            return task
        return mw.lora(task, self.lora, self.lora_targets or targets, self.lora_alpha)

    def given(self, *names: str) -> Given:
        """Those of the named settings that a flag has set."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def allow(self, names: Collection[str], reason: str) -> None:
        """Refuse every other flag, so that none is ignored."""
        self.refuse([name for name in _SPELLINGS if name not in names], reason)

    def refuse(self, names: Collection[str], reason: str) -> None:
        """Refuse the flags for these settings."""
        if flags := [_SPELLINGS[name] for name in self.given(*names)]:
            hint = " The number of replicas is --data-parallel." * ("--data" in flags)
            raise Error(f"Leave out {' and '.join(flags)}: {reason}.{hint}")


@dataclasses.dataclass(frozen=True)
class Data:
    """The batches to train on and to evaluate, the step to stop at, and a summary."""

    batches: Iterable[Any]
    held_out: Iterable[Any] | None = None
    steps: int | None = None
    summary: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A task, and what the commands need around it."""

    task: "mw.Task"
    data: Callable[[], Data] | None = None
    """Opens the data, so that a command that needs none reads none."""
    pins: Pins = dataclasses.field(default_factory=dict)
    predicts_tokens: bool = False
    sample: Callable[[Any], str] | None = None
    """Writes text with the trained model."""
    describe_export: Callable[[Path], None] | None = None
    """Adds to an exported folder what only the data knows."""

    def plan(self, pins: Pins, cluster: "mw.Cluster | None" = None) -> "mw.Plan":
        """The plan for the target's own pins and the command line's."""
        from meshwright.planner.shortage import ShortageError

        try:
            return mw.plan(self.task, cluster, **(self.pins | pins))
        except ShortageError as error:
            hint = "As flags, data=N is --data-parallel N, and the others have their own names."
            raise Error(f"{error}\n{hint}") from None
