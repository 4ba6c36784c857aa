"""What `mw.check` found, as data and as text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from meshwright.text.figures import human_bytes
from meshwright.text.terminal import Table, wrapped

SEND = "send"


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The collectives of one kind in a part of the step, and their results' bytes on a device."""

    part: str
    kind: str
    """XLA's name, such as "all-gather", or "send" for a transfer between stages."""
    axis: str
    dtype: str
    calls: int
    nbytes: int
    exposed_bytes: int | None
    """The bytes of the calls that nothing overlaps. `None` where the compiler does not decide."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """A step as the compiler made it. Printing it shows what `meshwright plan --check` does.

    Attributes:
        platform: Whose compiler it was: "cuda" or "cpu", or that of other devices at hand.
        device: The kind of device that it compiled for.
        programs: Every program of a step.
        stage_bytes: For each stage, the most that one of its devices holds, by the compiler.
        estimated_bytes: The same by the plan's estimate, if it has one.
        memory: The bytes that a device has, if they are known.
        collectives: Those of one step, on one device of each stage.
        kernels: How often each kind of kernel runs in a step, on one device of each stage.
        notes: What this check cannot show.
    """

    platform: str
    device: str
    programs: list[jax.stages.Compiled] = dataclasses.field(repr=False)
    stage_bytes: tuple[int, ...]
    estimated_bytes: tuple[int, ...] | None
    memory: int | None
    collectives: tuple[Traffic, ...] = dataclasses.field(repr=False)
    kernels: Mapping[str, int] = dataclasses.field(repr=False)
    notes: tuple[str, ...] = dataclasses.field(repr=False)

    @property
    def peak_bytes(self) -> int:
        """The most that the fullest device holds, by the compiler."""
        return max(self.stage_bytes)

    @property
    def fits(self) -> bool | None:
        """Whether the peak is within a device's memory. `None` if that is not known."""
        return None if self.memory is None else self.peak_bytes <= self.memory

    @property
    def exposed_share(self) -> float:
        """The share of the collectives' bytes that nothing overlaps."""
        known = [
            (x.exposed_bytes, x.nbytes) for x in self.collectives if x.exposed_bytes is not None
        ]
        return sum(exposed for exposed, _ in known) / (sum(nbytes for _, nbytes in known) or 1)

    def __str__(self) -> str:
        notes = ["\n".join(["Notes", *(wrapped(f"- {x}") for x in self.notes)])] * bool(self.notes)
        return "\n\n".join([*map(str, tables(self)), *notes, wrapped(verdict(self))])


def verdict(check: Check) -> str:
    """That the step compiles, and whether it fits."""
    compiles, peak = f"The step compiles for {check.device}.", human_bytes(check.peak_bytes)
    if check.memory is None:
        return f"{compiles} The fullest device needs {peak}."
    by = "by the CPU's compiler" if check.platform == "cpu" else "by the compiler"
    needs = f"{by}, the fullest device needs {peak} and has {human_bytes(check.memory)}."
    if check.fits and check.platform == "cpu":
        return f"{compiles} Counted {needs}"
    if check.fits:
        return f"{compiles} The plan fits: {needs}"
    return (
        f"{compiles} The plan does not fit: {needs} Plan again for less memory than there is, or "
        "pin more recomputation, micro-batches or sharding."
    )


def tables(check: Check) -> list[Table]:
    """The memory, the collectives and the kernels."""
    found = [_memory_table(check), _collectives_table(check), _kernels_table(check)]
    return [table for table in found if len(table.rows) > 1]


def findings_table(check: Check) -> Table:
    """The verdict and the notes, for a page."""
    return Table(
        "The compiler's check", [[text] for text in ("finding", verdict(check), *check.notes)]
    )


def to_json(check: Check) -> dict[str, Any]:
    """What `--check` adds to `--json`."""
    names = ["platform", "device", "peak_bytes", "stage_bytes", "memory", "fits", "exposed_share"]
    return {
        "collectives": [dataclasses.asdict(each) for each in check.collectives],
        "check": {name: getattr(check, name) for name in (*names, "kernels", "notes")},
    }


def _memory_table(check: Check) -> Table:
    rows = [
        ["stage", "compiler"],
        *([str(i), human_bytes(n)] for i, n in enumerate(check.stage_bytes)),
    ]
    if check.estimated_bytes is not None:
        rows[0] += ["estimate", "estimate / compiler"]
        pairs = zip(check.stage_bytes, check.estimated_bytes, strict=True)
        for row, (compiled, estimated) in zip(rows[1:], pairs, strict=True):
            row += [human_bytes(estimated), f"{estimated / (compiled or 1):.2f}"]
    return Table("Peak memory on each device", rows, len(rows[0]) - 1)


def _collectives_table(check: Check) -> Table:
    rows = [["part of the step", "collective", "axis", "type", "calls", "bytes", "exposed"]]
    for x in check.collectives:
        exposed = "" if x.exposed_bytes is None else f"{x.exposed_bytes / (x.nbytes or 1):.0%}"
        rows.append(
            [x.part, x.kind, x.axis, x.dtype, f"{x.calls:,}", human_bytes(x.nbytes), exposed]
        )
    title = "Collectives in each step, on one device"
    if any(x.kind != SEND for x in check.collectives):
        title += f": nothing overlaps {check.exposed_share:.0%} of their bytes"
    return Table(title, rows, 3)


def _kernels_table(check: Check) -> Table:
    rows = [[name, f"{calls:,}"] for name, calls in sorted(check.kernels.items())]
    return Table("Kernels in each step", [["kernel", "calls"], *rows], 1)
