"""What a run costs on clusters of several sizes: days, device-hours and dollars."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import meshwright as mw
from meshwright.errors import Error
from meshwright.text.figures import human_bytes, human_count, human_number, human_seconds
from meshwright.text.terminal import Table

_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MOST_TOKENS = 10**18
# The plan's settings that a row leaves out, at these values.
_USUAL = {"1", "none", "1f1b"}


@dataclasses.dataclass(frozen=True)
class Run:
    """How long a run is, in tokens or in steps, and the dollars for each device-hour."""

    tokens: int | None = None
    steps: int | None = None
    price: float | None = None

    @classmethod
    def of_flags(cls, tokens: str | None, steps: int | None, price: str | None) -> "Run":
        if tokens is not None and steps is not None:
            raise Error("--tokens and --steps both say how long the run is. Leave one out.")
        if price is not None and tokens is None and steps is None:
            raise Error("--price needs the run's length. Add --tokens, such as 1T, or --steps.")
        return cls(
            None if tokens is None else _tokens(tokens),
            steps,
            None if price is None else _price(price),
        )

    @property
    def title(self) -> str:
        length = (
            f"{human_count(self.tokens)} tokens" if self.tokens else f"{self.steps or 0:,} steps"
        )
        price = "" if self.price is None else f", at ${self.price:,.2f} for each device-hour"
        return f"To train on {length}{price}" if self.tokens or self.steps else "By size"


def _tokens(text: str) -> int:
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) *([kmbgt]?)", text.strip().lower())
    count = float(found[1]) * _MULTIPLES[found[2]] if found else 0
    if not 1 <= count <= _MOST_TOKENS:
        raise Error(
            f"--tokens cannot take '{text}'. Write a count from 1 to 1e18 without commas, such as "
            "500M, 300B, 1.5T or 2e12."
        )
    return round(count)


def _price(text: str) -> float:
    if not (found := re.fullmatch(r"\$? *(\d{1,9}\.?\d*|\.\d+)", text.strip())):
        raise Error(f"--price cannot read '{text}'. Write dollars for a device-hour, such as 2.50.")
    return float(found[1])


@dataclasses.dataclass(frozen=True)
class Quote:
    """One size of cluster, with its best plan or the reason that it has none."""

    run: Run
    cluster: "mw.Cluster"
    task: "mw.Task"
    plan: "mw.Plan | None"
    refusal: str | None = None

    @property
    def rows(self) -> int:
        from meshwright.task import traced

        return traced(self.task).example.rows

    @property
    def size(self) -> str:
        """As `--cluster` spells it."""
        each, hosts = self.cluster.host_devices, self.cluster.hosts
        sliced = (
            self.cluster.platform == "tpu" and hosts > 1 and each * hosts == self.cluster.devices
        )
        return f"{each}x{hosts}" if sliced else str(self.cluster.devices)

    @property
    def figures(self) -> dict[str, float]:
        """Those that the flags allow, by their keys in JSON."""
        if self.plan is None or (estimate := self.plan.estimate) is None:
            return {}
        run, seconds = self.run, estimate.step_seconds
        found = {"step_seconds": seconds, "peak_bytes": estimate.peak_bytes}
        steps, rate = run.steps, estimate.tokens_per_second
        if rate is None:
            found["rows_per_second"] = self.rows / seconds
        else:
            found["tokens_per_second"] = rate
            steps = -(-run.tokens // round(rate * seconds)) if run.tokens else steps
        found["mfu"] = estimate.mfu
        if steps:
            hours = steps * seconds / 3600
            found |= {"steps": steps, "days": hours / 24}
            found["device_hours"] = hours * self.cluster.devices
            if run.price is not None:
                found["dollars"] = found["device_hours"] * run.price
        return found


#: The figures that are shown, each with its heading and its format.
COLUMNS: dict[str, tuple[str, Any]] = {
    "days": ("days", human_number),
    "dollars": ("dollars", lambda x: f"${x:,.{2 if x < 100 else 0}f}"),
    "device_hours": ("device-hours", human_number),
    "tokens_per_second": ("tokens/s", human_number),
    "rows_per_second": ("rows/s", human_number),
    "mfu": ("MFU", "{:.1%}".format),
    "step_seconds": ("step time", human_seconds),
    "peak_bytes": ("memory", human_bytes),
}


def quotes_table(quotes: Sequence[Quote]) -> Table:
    """A row for each size."""
    keys = [key for key in COLUMNS if any(key in quote.figures for quote in quotes)]
    rows = [["devices", *(COLUMNS[key][0] for key in keys), "batch", "best plan"]]
    for quote in quotes:
        figures = quote.figures
        cells = [COLUMNS[key][1](figures[key]) if figures else "-" for key in keys]
        rows.append([quote.size, *cells, f"{quote.rows:,}", brief(quote.plan)])
    return Table(quotes[0].run.title, rows, right=len(keys) + 2, remarks=1)


def brief(plan: "mw.Plan | None") -> str:
    """The settings that differ from their defaults."""
    from meshwright.plans.printing import settings_of

    if plan is None:
        return "none fits"
    settings = settings_of(plan).items()
    shown = [
        f"{k}={v}"
        for k, v in settings
        if k not in ("cuts", "fuse") and (v not in _USUAL or k == "remat_layers")
    ]
    return " ".join([*shown, *["fuse=False"] * (not plan.fuse)]) or "one device"


def to_json(quotes: Sequence[Quote], plans: bool) -> dict[str, Any]:
    """The run and its sizes, each with its whole plan if `plans`."""
    from meshwright.plans import file

    sizes = []
    for quote in quotes:
        cluster = quote.cluster
        entry = {"device": cluster.name, "devices": cluster.devices, "hosts": cluster.hosts}
        entry |= {"rows": quote.rows, **quote.figures, "error": quote.refusal}
        sizes.append(
            entry | ({"plan": quote.plan and file.to_json(quote.plan.report)} if plans else {})
        )
    return {"run": dataclasses.asdict(quotes[0].run), "sizes": sizes}
