"""A plan's printed report: settings, estimate, variables and the next best plans."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from meshwright.plans.estimate import MEMORY_KINDS, Estimate, label
from meshwright.plans.report import Holding, Report
from meshwright.plans.settings import Settings


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under their headings, for a terminal or a page. See `table` for the counts."""

    title: str
    rows: Sequence[Sequence[str]]
    right: int = 0
    remarks: int = 0

    def __str__(self) -> str:
        lines = table(self.rows, self.right, self.remarks)
        return "\n".join([self.title, *(f"  {line}" for line in lines)])


# A plan with more variables than this shows layers that are alike as one.
_LISTED_SINGLY = 72


def describe(report: Report) -> str:
    """The settings, what is predicted, the variables, the next best plans, and the notes."""
    plan, estimate = report.settings, report.estimate
    settings = ", ".join(f"{name}={value}" for name, value in settings_of(plan).items())
    head = [f"Plan for {plan.devices} device{'s' * (plan.devices > 1)}: {settings}"]
    if names := common_names(plan):
        head.append("Known as: " + ", ".join(names))
    tables = []
    if estimate is not None:
        figures = headline(estimate).items()
        head.append("Estimate: " + ", ".join(f"{name} {value}" for name, value in figures))
        tables += [memory_table(estimate), time_table(estimate)]
    tables += [variables_table(report)] if report.variables else []
    parts = ["\n".join(map(wrapped, head)), *map(str, tables)]
    others = alternatives_table(report)
    reasons = ["{}: {}, {}. {}".format(*row) for row in others.rows[1:]]
    for title, items in ((others.title, reasons), ("Notes", report.notes)):
        if items:
            parts.append("\n".join([title, *(wrapped(f"- {item}") for item in items)]))
    return "\n\n".join(parts)


def settings_of(plan: Settings) -> dict[str, str]:
    """The settings that matter in this plan, as text."""
    names = ["data", "tensor", "stages", "microbatches", "shard", "remat", "fuse"]
    names[1:1] = [name for name in ("context", "expert") if getattr(plan, name) > 1]
    names += ["schedule", "chunks"] if plan.stages * plan.chunks > 1 else []
    optional = ("regather", "shard_group", "sequence_parallel", "cuts")
    names += [name for name in optional if getattr(plan, name)]
    return {name: _setting(getattr(plan, name)) for name in names}


def common_names(plan: Settings) -> list[str]:
    """What the field calls this plan's sharding and schedule, where it has other names for them."""
    pool = plan.data * plan.context
    group = plan.shard_group or pool
    sharded = plan.shard if group > 1 else "none"
    applies = {
        "ZeRO-1": sharded == "optimizer",
        "FSDP (ZeRO-3)": sharded == "weights" and plan.regather,
        "HSDP": sharded != "none" and group < pool,
        "context parallelism": plan.context > 1,
        "expert parallelism": plan.expert > 1,
        "ZB-H1": plan.stages > 1 and _setting(plan.schedule) == "zero-bubble",
        "ZB-V": plan.stages > 1 and _setting(plan.schedule) == "zero-bubble-v",
    }
    return [name for name in applies if applies[name]]


def headline(estimate: Estimate) -> dict[str, str]:
    """An estimate's main figures, as text."""
    figures = {
        "step time": human_seconds(estimate.step_seconds),
        "MFU": f"{estimate.mfu:.1%}",
        "peak memory": human_bytes(estimate.peak_bytes),
    }
    return figures | ({"bubble": f"{estimate.bubble:.1%}"} if estimate.bubble >= 0.0005 else {})


def memory_table(estimate: Estimate) -> Table:
    """The bytes on a device of each stage. Neighbours that read the same share a row."""
    kinds = [kind for kind in MEMORY_KINDS if any(kind in stage for stage in estimate.memory)]
    cells = [
        [*(human_bytes(stage.get(kind, 0)) for kind in kinds), human_bytes(sum(stage.values()))]
        for stage in estimate.memory
    ]
    runs = itertools.groupby(range(len(cells)), cells.__getitem__)
    rows = [["stage", *map(label, kinds), "total"]]
    rows += [[_ranges(list(run)), *same] for same, run in runs]
    return Table("Memory on each device", rows, len(kinds) + 1)


def time_table(estimate: Estimate) -> Table:
    """Where the step's time goes, from the largest cause."""
    causes = sorted(estimate.time.items(), key=lambda item: -item[1])
    total = sum(estimate.time.values())
    rows = [[label(key), human_seconds(t), f"{t / total:.1%}"] for key, t in causes if t]
    return Table("Time in each step", [["cause", "time", "share"], *rows], 2)


def variables_table(report: Report) -> Table:
    """Each variable's layout and stage, with its bytes and its optimizer state's on a device."""
    holdings, stages = report.variables, report.settings.stages
    groups: dict[tuple[Any, ...], list[Holding]] = {}
    for item in holdings:
        alike = re.sub(r"\d+", "*", item.path) if len(holdings) > _LISTED_SINGLY else item.path
        groups.setdefault((alike, item.shape, item.dtype, item.layout), []).append(item)
    rows = [["variable", "shape", "type", "layout", "stage", "on a device", "optimizer state"]]
    for members in groups.values():
        first, name = members[0], _pattern([item.path for item in members])
        where = _ranges(sorted({stage for item in members for stage in item.stages}))
        sizes = [human_bytes(first.nbytes), human_bytes(first.slot_bytes)]
        rows.append([name, str(first.shape), first.dtype, first.layout, where, *sizes])
    # Where several stages read a variable, only the first has its optimizer state.
    weights, slots = [0] * stages, [0] * stages
    for item in holdings:
        slots[item.stages[0]] += item.slot_bytes
        for stage in item.stages:
            weights[stage] += item.nbytes
    totals = max(zip(weights, slots, strict=True), key=sum)
    rows.append(["total" if stages == 1 else "fullest stage", *[""] * 4, *map(human_bytes, totals)])
    rows = rows if stages > 1 else [row[:4] + row[5:] for row in rows]
    return Table("Variables", rows, 2)


def alternatives_table(report: Report) -> Table:
    """The next best plans, by how each differs from this one."""
    rows = [["differs in", "step time", "peak memory", "why it lost"]]
    for other in report.alternatives:
        figures = headline(other.estimate) if other.estimate is not None else {}
        cells = (figures.get(name, "unknown") for name in ("step time", "peak memory"))
        differences = _differences(report.settings, other.settings)
        rows.append([differences, *cells, "".join(other.notes[:1])])
    return Table("Next best plans", rows, right=2, remarks=1)


def human_seconds(seconds: float) -> str:
    """A time to three figures.

    >>> human_seconds(12.345), human_seconds(0.00042)
    ('12.3 s', '420 us')
    """
    seconds = float(f"{seconds:.3g}")
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:g} {unit}"


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def human_bytes(count: float) -> str:
    """A number of bytes in binary units.

    >>> human_bytes(512), human_bytes(3 * 2**20)
    ('512 B', '3.0 MiB')
    """
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{count / 1024**power:.{1 if power else 0}f} {unit}"


def table(rows: Sequence[Sequence[str]], right: int = 0, remarks: int = 0) -> list[str]:
    """Rows as aligned lines. Before the last `remarks` columns, `right` are aligned right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if 0 < len(row) - remarks - i <= right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _setting(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else getattr(value, "name", value))


def wrapped(text: str) -> str:
    """A paragraph as lines for a terminal."""
    return textwrap.fill(
        printable(" ".join(text.split())),
        100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _differences(plan: Settings, other: Settings) -> str:
    """Cuts and layouts follow from the other settings, so they are named only if alone."""
    mine, theirs = settings_of(plan), settings_of(other)
    absent = (name for name in mine if name not in (*theirs, "schedule", "chunks"))
    named = {**theirs, **{name: _setting(getattr(other, name)) for name in absent}}
    found = [f"{k}={v}" for k, v in named.items() if k != "cuts" and mine.get(k) != v]
    found += [f"[{name}]" for name in common_names(other) if name not in common_names(plan)]
    return " ".join(found) or ("cuts" if plan.cuts != other.cuts else "layouts")


def _pattern(paths: Sequence[str]) -> str:
    """Paths that differ only in their numbers, with a star for each number that does."""
    columns = zip(*(re.split(r"(\d+|\*)", path) for path in paths), strict=True)
    shared = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
    return shared if len(paths) == 1 else f"{shared} (x{len(paths)})"


def _ranges(numbers: Sequence[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers))
