"""HTML that runs no script and fetches nothing, as a page or as a part of a notebook."""

from collections.abc import Iterable, Sequence
from html import escape

from meshwright.text.terminal import Table, printable

#: From the palette of Okabe and Ito, whose colours stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")

# Each applies only inside our own element, so that a notebook keeps its looks.
_RULES = {
    "": "font: 15px/1.45 system-ui, sans-serif; max-width: 1060px; overflow-wrap: anywhere",
    "h1": "font-size: 21px; margin: 0 0 6px",
    "h2": "font-size: 16px; margin: 26px 0 8px",
    "p": "margin: 4px 0",
    "code": "background: #8881; padding: 2px 6px; border-radius: 4px; line-height: 1.9",
    "dl": "display: flex; flex-wrap: wrap; gap: 10px 44px; margin: 14px 0 0",
    ":is(dt, dd)": "float: none; width: auto; padding: 0",
    ":is(dt, th, .legend)": "font-size: 13px; font-weight: normal; opacity: .8",
    "dd": "font-size: 25px; font-weight: 600; margin: 0",
    ".scroll": "overflow-x: auto",
    ".scroll + p": "margin-top: 22px",
    "table": "border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums",
    ":is(th, td)": "text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid #8884; "
    "overflow-wrap: normal",
    ".long": "min-width: 17em",
    ":is(th, td).figure": "text-align: right; white-space: nowrap",
    ".legend i": "display: inline-block; width: 11px; height: 11px; margin: 0 5px -1px 0",
    ".legend span": "margin-right: 16px; display: inline-block",
    "svg": "width: 100%; display: block; font-size: 11px; fill: currentColor",
    ".scroll svg": "min-width: 760px",
    ".plots": "display: flex; flex-wrap: wrap; gap: 0 40px",
    ".plots div": "flex: 1 1 300px; max-width: 510px",
    "summary": "cursor: pointer; font-size: 13px; margin-top: 6px",
    "> details > summary:has(b)": "font-size: 16px; margin-top: 22px",
}
_STYLE = "\n".join(f".meshwright {where} {{ {rule} }}" for where, rule in _RULES.items())
# A cell with more characters than this gets a column wide enough to read on a phone.
_LONG = 40


def fragment(elements: Iterable[str]) -> str:
    """Elements with their style."""
    return "\n".join([f"<style>{_STYLE}</style>", '<div class="meshwright">', *elements, "</div>"])


def page(title: str, elements: Iterable[str]) -> str:
    """A whole document, with its title as the heading."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta name="color-scheme" content="light dark">',
        tag("title", title),
        '<body style="max-width: 1060px; margin: 2em auto; padding: 0 1em">',
        fragment([tag("h1", title), *elements]),
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)


def tag(name: str, text: str, **attributes: object) -> str:
    """An element that holds only text. All of a user's text reaches the page through here."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return f"<{name}{given}>{escape(printable(text))}</{name}>"


def svg_text(text: str, x: float, y: float, anchor: str, **attributes: object) -> str:
    return tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", text_anchor=anchor, **attributes)


def details(summary: str, elements: Iterable[str], heading: bool = False) -> str:
    """Elements that show when their summary is clicked."""
    label = tag("b" if heading else "span", summary)
    return "\n".join([f"<details><summary>{label}</summary>", *elements, "</details>"])


def notes(items: Sequence[str]) -> list[str]:
    return [tag("h2", "Notes"), "<ul>", *(tag("li", x) for x in items), "</ul>"] if items else []


def titled(rows: Table) -> str:
    return tag("h2", rows.title) + table(rows)


def table(table: Table) -> str:
    def row(cells: Sequence[str], name: str) -> str:
        figures = range(len(cells) - table.remarks - table.right, len(cells) - table.remarks)
        kinds = (
            "figure" if i in figures else "long" * (len(x) > _LONG) for i, x in enumerate(cells)
        )
        pairs = zip(cells, ({"class_": kind} if kind else {} for kind in kinds), strict=True)
        return f"<tr>{''.join(tag(name, cell, **kind) for cell, kind in pairs)}</tr>"

    rows = [row(table.rows[0], "th"), *(row(cells, "td") for cells in table.rows[1:])]
    return '<div class="scroll"><table>' + "\n".join(rows) + "</table></div>"
