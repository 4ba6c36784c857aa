"""A plan as HTML: its figures, its schedule, its memory and its tables."""

from collections.abc import Iterable, Mapping
from html import escape

from meshwright import schedules
from meshwright.plans import printing
from meshwright.plans.estimate import MEMORY_KINDS, Estimate, label
from meshwright.plans.report import Report
from meshwright.plans.settings import Settings, schedule_of
from meshwright.text import html
from meshwright.text.figures import human_bytes, human_seconds
from meshwright.text.html import COLOURS, svg_text, tag

_ACTIONS = {"forward": "forward", "backward": "backward", "weights": "weights' gradient"}
_WIDTH, _MARGIN = 1000, 64


def body(report: Report, memory: int = 0) -> list[str]:
    """The elements under a heading. `memory` is each device's, if it is known."""
    settings, estimate = printing.settings_of(report.settings).items(), report.estimate
    found = [f"<p>{' '.join(tag('code', f'{k}={v}') for k, v in settings)}</p>"]
    found += [tag("p", f"{name}: {text}") for name, text in printing.facts(report).items()]
    tables = [printing.alternatives_table(report)] if report.alternatives else []
    if estimate is not None:
        figures = printing.headline(estimate).items()
        entries = "".join(f"<div>{tag('dt', k)}{tag('dd', v)}</div>" for k, v in figures)
        by_kind = printing.memory_table(estimate)
        found += [
            f"<dl>{entries}</dl>",
            tag("h2", "Schedule"),
            _timeline(report.settings, estimate),
        ]
        found += [tag("h2", by_kind.title), _memory_bars(estimate, memory)]
        found += [html.details("Figures", [html.table(by_kind)])]
        tables += [printing.time_table(estimate), *printing.parts_tables(estimate)]
    tables += [printing.variables_table(report)] if report.variables else []
    return [*found, *map(html.titled, tables), *html.notes(report.notes)]


def _timeline(plan: Settings, estimate: Estimate) -> str:
    pieces, schedule = estimate.pieces, schedule_of(plan, plan.microbatches)
    run = schedules.simulate(
        schedule,
        [piece.forward for piece in pieces],
        [piece.backward for piece in pieces],
        [piece.weights for piece in pieces],
        [piece.transfer for piece in pieces[:-1]],
    )
    scale, lane = (_WIDTH - _MARGIN) / (run.makespan or 1), _lane(plan.stages)
    # A large schedule has 100,000 actions, so all of one colour are one path.
    paths: dict[tuple[str, int], list[str]] = {}
    labels = []
    for action, start, end in zip(run.actions, run.starts, run.ends, strict=True):
        x, width = _MARGIN + start * scale, (end - start) * scale
        y = schedule.stage_of(action.piece) * lane
        box = f"M{x:.2f} {y}h{width:.2f}v{lane - 2}h-{width:.2f}z"
        paths.setdefault((action.kind, action.microbatch % 2), []).append(box)
        if lane > 12 and width > 3 + 7 * len(number := str(action.microbatch)):
            labels.append(svg_text(number, x + width / 2, y + lane / 2 + 3, "middle", fill="#000"))
    colours = dict(zip(_ACTIONS, (COLOURS[4], *COLOURS[1:3]), strict=True))
    shapes = [
        tag("path", "", class_=kind, d="".join(boxes), fill=colours[kind], opacity=1 - 0.3 * odd)
        for (kind, odd), boxes in paths.items()
    ]
    legend = {name: colours[kind] for kind, name in _ACTIONS.items() if (kind, 0) in paths}
    ticks = {n / 4: human_seconds(run.makespan * n / 4) for n in range(1, 5)}
    return _chart("Each stage's passes over time", legend, plan.stages, [*shapes, *labels], ticks)


def _memory_bars(estimate: Estimate, memory: int) -> str:
    fullest = max(sum(stage.values()) for stage in estimate.memory)
    # Beside a device that is nearly empty, the kinds could not be told apart.
    most = max(fullest, memory if fullest > memory / 8 else 1)
    colours = dict(zip(MEMORY_KINDS, COLOURS, strict=True))
    lane, shapes = _lane(len(estimate.memory)), []
    for number, stage in enumerate(estimate.memory):
        x = float(_MARGIN)
        for kind, colour in colours.items():
            size = stage.get(kind, 0)
            width = size / most * (_WIDTH - _MARGIN)
            box = f'x="{x:.2f}" y="{number * lane}" width="{width:.2f}" height="{lane - 2}"'
            hint = tag("title", f"{label(kind)}, {human_bytes(size)}: {MEMORY_KINDS[kind]}")
            shapes.append(f'<rect class="memory" {box} fill="{colour}">{hint}</rect>')
            x += width
    ticks = {n / 4: human_bytes(most * n / 4) for n in range(1, 4)}
    ticks[1] = "the device's " * (most == memory) + human_bytes(most)
    legend = {label(kind): colour for kind, colour in colours.items()}
    return _chart("Memory by kind for each stage", legend, len(estimate.memory), shapes, ticks)


def _chart(
    title: str,
    legend: Mapping[str, str],
    stages: int,
    shapes: Iterable[str],
    ticks: Mapping[float, str],
) -> str:
    """A lane for each stage under the shapes, with `ticks` at shares of the width."""
    lane, span = _lane(stages), _WIDTH - _MARGIN
    lanes = [
        tag("rect", "", x=_MARGIN, y=n * lane, width=span, height=lane - 2, fill="#8882")
        for n in range(stages)
    ]
    named = range(0, stages, -(-12 // lane))
    texts = [svg_text(f"stage {n}", 0, n * lane + max(lane / 2 + 3, 9), "start") for n in named]
    texts += [
        svg_text(f"{name} |", _MARGIN + share * span, stages * lane + 12, "end")
        for share, name in ticks.items()
    ]
    keys = "".join(
        f'<span><i style="background: {colour}"></i>{escape(name)}</span>'
        for name, colour in legend.items()
    )
    box = f'viewBox="0 0 {_WIDTH} {stages * lane + 16}" role="img" aria-label="{escape(title)}"'
    drawing = f"<svg {box}>{''.join([*lanes, *shapes, *texts])}</svg>"
    return f'<p class="legend">{keys}</p><div class="scroll">{drawing}</div>'


def _lane(stages: int) -> int:
    return min(max(200 // stages, 6), 22)
