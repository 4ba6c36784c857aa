"""A plan as one page of HTML, which runs no script and fetches nothing."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from meshwright import schedules
from meshwright.parallel.pipeline.staging import schedule_of
from meshwright.plans import printing
from meshwright.plans.estimate import MEMORY_KINDS, Estimate, label
from meshwright.plans.plan import Plan
from meshwright.plans.printing import Table, human_bytes, human_seconds

# From the palette of Okabe and Ito, whose colours stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_ACTIONS = {"forward": "forward", "backward": "backward", "weights": "weights' gradient"}
_WIDTH, _MARGIN = 1000, 64
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1060px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 21px; margin: 0 0 6px; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 26px 0 8px }
code { background: var(--faint); padding: 2px 6px; border-radius: 4px; line-height: 1.9 }
dl { display: flex; flex-wrap: wrap; gap: 10px 44px; margin: 14px 0 0 }
dt, th, .legend { font-size: 13px; font-weight: normal; opacity: .8 }
dd { font-size: 25px; font-weight: 600; margin: 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid var(--line) }
.figure { text-align: right; white-space: nowrap }
.legend { margin: 0 0 4px }
.legend i { display: inline-block; width: 11px; height: 11px; margin: 0 5px -1px 0 }
.legend span { margin-right: 16px; white-space: nowrap }
svg { width: 100%; display: block; font-size: 11px; fill: currentColor }
summary { cursor: pointer; font-size: 13px }
"""


def page(title: str, plan: Plan, memory: int, more: Sequence[Table] = ()) -> str:
    """The report. `memory` is each device's, and `more` has tables to add at the end."""
    settings = printing.settings_of(plan).items()
    body = [_tag("h1", title), " ".join(_tag("code", f"{k}={v}") for k, v in settings)]
    if names := printing.common_names(plan):
        body.append(_tag("p", f"Known as: {', '.join(names)}"))
    if (estimate := plan.estimate) is not None:
        figures = printing.headline(estimate).items()
        entries = "".join(f"<div>{_tag('dt', k)}{_tag('dd', v)}</div>" for k, v in figures)
        by_kind = printing.memory_table(estimate)
        body += [f"<dl>{entries}</dl>", _tag("h2", "Schedule"), _timeline(plan, estimate)]
        body += [_tag("h2", by_kind.title), _memory_bars(estimate, memory)]
        body += [f"<details><summary>Figures</summary>{_table(by_kind)}</details>"]
    tables = [printing.alternatives_table(plan.report)] if plan.alternatives else []
    tables += [printing.time_table(estimate)] if estimate is not None else []
    tables += [printing.variables_table(plan.report), *more]
    body += [_tag("h2", table.title) + _table(table) for table in tables]
    if plan.notes:
        body += [_tag("h2", "Notes"), "<ul>", *(_tag("li", note) for note in plan.notes), "</ul>"]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{_tag('title', title)}\n<style>{_STYLE}</style>\n<body>",
    ]
    return "\n".join([*head, *body, "</body>\n</html>\n"])


def _tag(name: str, text: str, **attributes: object) -> str:
    """An element that holds only text. All of a user's text reaches the page through here."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return f"<{name}{given}>{escape(printing.printable(text))}</{name}>"


def _table(table: Table) -> str:
    def row(cells: Sequence[str], name: str) -> str:
        figures = range(len(cells) - table.remarks - table.right, len(cells) - table.remarks)
        kinds = ({"class_": "figure"} if i in figures else {} for i in range(len(cells)))
        pairs = zip(cells, kinds, strict=True)
        return f"<tr>{''.join(_tag(name, cell, **kind) for cell, kind in pairs)}</tr>"

    rows = [row(table.rows[0], "th"), *(row(cells, "td") for cells in table.rows[1:])]
    return '<div class="scroll"><table>' + "\n".join(rows) + "</table></div>"


def _timeline(plan: Plan, estimate: Estimate) -> str:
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
            labels.append(_text(number, x + width / 2, y + lane / 2 + 3, "middle", fill="#000"))
    colours = dict(zip(_ACTIONS, (_COLOURS[4], *_COLOURS[1:3]), strict=True))
    shapes = [
        _tag("path", "", class_=kind, d="".join(boxes), fill=colours[kind], opacity=1 - 0.3 * odd)
        for (kind, odd), boxes in paths.items()
    ]
    legend = {name: colours[kind] for kind, name in _ACTIONS.items() if (kind, 0) in paths}
    ticks = {n / 4: human_seconds(run.makespan * n / 4) for n in range(1, 5)}
    return _chart("Each stage's passes over time", legend, plan.stages, [*shapes, *labels], ticks)


def _memory_bars(estimate: Estimate, memory: int) -> str:
    fullest = max(sum(stage.values()) for stage in estimate.memory)
    # Beside a device that is nearly empty, the kinds could not be told apart.
    most = max(fullest, memory if fullest > memory / 8 else 1)
    colours = dict(zip(MEMORY_KINDS, _COLOURS, strict=True))
    lane, shapes = _lane(len(estimate.memory)), []
    for number, stage in enumerate(estimate.memory):
        x = float(_MARGIN)
        for kind, colour in colours.items():
            size = stage.get(kind, 0)
            width = size / most * (_WIDTH - _MARGIN)
            box = f'x="{x:.2f}" y="{number * lane}" width="{width:.2f}" height="{lane - 2}"'
            hint = _tag("title", f"{label(kind)}, {human_bytes(size)}: {MEMORY_KINDS[kind]}")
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
        _tag("rect", "", x=_MARGIN, y=n * lane, width=span, height=lane - 2, fill="#8882")
        for n in range(stages)
    ]
    named = range(0, stages, -(-12 // lane))
    texts = [_text(f"stage {n}", 0, n * lane + max(lane / 2 + 3, 9), "start") for n in named]
    texts += [
        _text(f"{name} |", _MARGIN + share * span, stages * lane + 12, "end")
        for share, name in ticks.items()
    ]
    keys = "".join(
        f'<span><i style="background: {colour}"></i>{escape(name)}</span>'
        for name, colour in legend.items()
    )
    box = f'viewBox="0 0 {_WIDTH} {stages * lane + 16}" role="img" aria-label="{escape(title)}"'
    return f'<p class="legend">{keys}</p><svg {box}>{"".join([*lanes, *shapes, *texts])}</svg>'


def _lane(stages: int) -> int:
    return min(max(200 // stages, 6), 22)


def _text(text: str, x: float, y: float, anchor: str, **attributes: object) -> str:
    return _tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", text_anchor=anchor, **attributes)
