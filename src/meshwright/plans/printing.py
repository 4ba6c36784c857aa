"""A plan's printed report: settings, estimate, variables and the next best plans."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from meshwright.plans.estimate import MEMORY_KINDS, Estimate, label
from meshwright.plans.report import Holding, Report
from meshwright.plans.settings import Settings
from meshwright.text.figures import human_bytes, human_count, human_number, human_seconds
from meshwright.text.terminal import Table, wrapped


def describe(report: Report) -> str:
    """The settings, what is predicted, the variables, the next best plans, and the notes."""
    plan, estimate = report.settings, report.estimate
    settings = ", ".join(f"{name}={value}" for name, value in settings_of(plan).items())
    head = [f"Plan for {plan.devices} device{'s' * (plan.devices > 1)}: {settings}"]
    head += [f"{name}: {text}" for name, text in facts(report).items()]
    tables = []
    if estimate is not None:
        figures = headline(estimate).items()
        head.append("Estimate: " + ", ".join(f"{name} {value}" for name, value in figures))
        tables += [memory_table(estimate), time_table(estimate), *parts_tables(estimate)]
    tables += [variables_table(report)] if report.variables else []
    parts = ["\n".join(map(wrapped, head)), *map(str, tables)]
    others = alternatives_table(report)
    reasons = ["{}: {}, {}. {}".format(*row) for row in others.rows[1:]]
    for title, items in ((others.title, reasons), ("Notes", report.notes)):
        if items:
            parts.append("\n".join([title, *(wrapped(f"- {item}") for item in items)]))
    return "\n\n".join(parts)


def facts(report: Report) -> dict[str, str]:
    """Those that are known of: the field's names for it, the parameters, and where the axes lie."""
    found = {"Known as": ", ".join(common_names(report.settings))}
    if report.parameters is not None:
        trained, frozen = map(human_count, (report.parameters.trained, report.parameters.frozen))
        found["Parameters"] = f"{trained} trained, {frozen} frozen"
    if report.estimate is not None:
        links = report.estimate.links
        found["Devices"] = "; ".join(
            f"{', '.join(axis for axis in links if links[axis] == where)} {where}"
            for where in dict.fromkeys(links.values())
        )
    return {name: text for name, text in found.items() if text}


def settings_of(plan: Settings) -> dict[str, str]:
    """The settings that matter in this plan, as text."""
    names = ["data", "tensor", "stages", "microbatches", "shard", "remat", "fuse"]
    names[1:1] = [name for name in ("context", "expert") if getattr(plan, name) > 1]
    if plan.remat_layers and plan.remat != "none":
        names.insert(-1, "remat_layers")
    names += ["schedule", "chunks"] if plan.stages * plan.chunks > 1 else []
    optional = ("regather", "shard_group", "sequence_parallel", "cuts")
    names += [name for name in optional if getattr(plan, name)]
    return {name: _setting(getattr(plan, name)) for name in names}


def common_names(plan: Settings) -> list[str]:
    """What the field calls this plan's sharding and schedule, where it has other names for them."""
    pool = plan.data * plan.context
    group = plan.shard_group or pool
    sharded = plan.shard if group > 1 else "none"
    schedule = _setting(plan.schedule) if plan.stages > 1 else None
    applies = {
        "data parallelism": plan.data > 1 and sharded == "none",
        "ZeRO-1": sharded == "optimizer",
        "FSDP (ZeRO-3)": sharded == "weights" and plan.regather,
        "HSDP": sharded != "none" and group < pool,
        "tensor parallelism": plan.tensor > 1,
        "sequence parallelism": plan.tensor > 1 and plan.sequence_parallel,
        "context parallelism": plan.context > 1,
        "expert parallelism": plan.expert > 1,
        "pipeline parallelism": plan.stages > 1,
        "ZB-H1": schedule == "zero-bubble",
        "ZB-V": schedule == "zero-bubble-v",
        "activation checkpointing": plan.remat != "none",
    }
    return [name for name in applies if applies[name]]


def headline(estimate: Estimate) -> dict[str, str]:
    """An estimate's main figures, as text."""
    figures = {"step time": human_seconds(estimate.step_seconds)}
    if estimate.tokens_per_second is not None:
        figures["tokens a second"] = human_number(estimate.tokens_per_second)
    figures |= {"MFU": f"{estimate.mfu:.1%}", "peak memory": human_bytes(estimate.peak_bytes)}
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


def parts_tables(estimate: Estimate) -> list[Table]:
    """What the two entries that say least are mostly made of."""
    entries = {
        "working": ("working memory", "bytes", human_bytes),
        "other operations": ("other operations", "time", human_seconds),
    }
    return [
        Table(
            f"Largest parts of {title}",
            [["part", unit], *([name, shown(amount)] for name, amount in parts.items())],
            1,
        )
        for key, (title, unit, shown) in entries.items()
        if (parts := estimate.parts.get(key))
    ]


def variables_table(report: Report) -> Table:
    """Each variable's layout and stage, with its bytes and its optimizer state's on a device."""
    holdings, stages = report.variables, report.settings.stages
    groups: dict[tuple[Any, ...], list[Holding]] = {}
    for item in holdings:
        alike = re.sub(r"\d+", "*", item.path), item.shape, item.dtype, item.layout, item.slot_bytes
        groups.setdefault(alike, []).append(item)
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


def _setting(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else getattr(value, "name", value))


def _differences(plan: Settings, other: Settings) -> str:
    """Cuts and layouts follow from the other settings, so they are named only if alone."""
    mine, theirs = settings_of(plan), settings_of(other)
    absent = (name for name in mine if name not in (*theirs, "schedule", "chunks"))
    named = {**theirs, **{name: _setting(getattr(other, name)) for name in absent}}
    found = [f"{k}={v}" for k, v in named.items() if k != "cuts" and mine.get(k) != v]
    new = (name for name in common_names(other) if name not in common_names(plan))
    found += [f"[{name}]" for name in new if name[0].isupper()]  # The others add nothing here.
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
