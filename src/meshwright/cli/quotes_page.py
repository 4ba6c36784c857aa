"""The sizes of cluster in a page: their table, and plots of time and cost against the size."""

import math
from collections.abc import Sequence

from meshwright.cli.quotes import COLUMNS, Quote, quotes_table
from meshwright.text import html
from meshwright.text.html import COLOURS, svg_text, tag

_WIDTH, _HEIGHT, _SIDE, _TOP, _FOOT = 400, 190, 42, 20, 34
# Each plot shows the first of its figures that is known.
_PLOTS = (
    {"days": "Days", "tokens_per_second": "Tokens a second", "rows_per_second": "Rows a second"},
    {"dollars": "Dollars", "device_hours": "Device-hours", "mfu": "MFU"},
)
_MOST_LABELS = 6


def body(quotes: Sequence[Quote]) -> list[str]:
    """The elements under a heading."""
    found, fitting = [html.titled(quotes_table(quotes))], [x for x in quotes if x.plan]
    if len(quotes) > 1:
        keys = (next(key for key in each if key in fitting[0].figures) for each in _PLOTS)
        each = zip(_PLOTS, keys, COLOURS, strict=False)
        plots = "".join(_plot(titles[key], key, fitting, colour) for titles, key, colour in each)
        found.append(f'<div class="plots">{plots}</div>')
    return found


def _plot(title: str, key: str, quotes: Sequence[Quote], colour: str) -> str:
    """The sizes are on a logarithmic axis, and the figures on one that starts at zero."""
    logs = [math.log(quote.cluster.devices) for quote in quotes]
    values, base = [quote.figures[key] for quote in quotes], _HEIGHT - _FOOT
    shares = [(x - logs[0]) / (logs[-1] - logs[0]) if logs[-1] > logs[0] else 0.5 for x in logs]
    xs = [_SIDE + share * (_WIDTH - 2 * _SIDE) for share in shares]
    ys = [base - value / (max(values) or 1) * (base - _TOP) for value in values]
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    shapes = [
        tag("path", "", d=f"M0 {base}h{_WIDTH}", stroke="#888"),
        tag("polyline", "", points=points, fill="none", stroke=colour, stroke_width=2),
        svg_text("0", 0, base - 4, "start"),
        svg_text("devices", _WIDTH / 2, _HEIGHT - 4, "middle", opacity=0.8),
    ]
    labelled = -math.inf
    for quote, value, x, y in zip(quotes, values, xs, ys, strict=True):
        text = COLUMNS[key][1](value)
        hint = tag("title", f"{quote.size} devices: {text}")
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}">{hint}</circle>')
        if x - labelled >= (_WIDTH - 2 * _SIDE) / _MOST_LABELS:
            shapes += [
                svg_text(text, x, y - 9, "middle"),
                svg_text(quote.size, x, base + 15, "middle"),
            ]
            labelled = x
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title} by size"'
    return f"<div>{tag('h2', title)}<svg {box}>{''.join(shapes)}</svg></div>"
