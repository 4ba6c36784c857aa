"""From timings and losses to ratios, and to whether everyone did the same job."""

import statistics

from benchmarks import job
from benchmarks.contenders import CONTENDERS, PEAK

# bfloat16 has 8 bits, and the libraries round in different places.
LOSS_TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-7}


def table(seconds, peaks, rows):
    """A line for each contender in `{name: [seconds of each step]}`."""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    lines = [f"{'':20} median ms {'range':>16}  of peak     GB  step time relative to"]
    for name, median in medians.items():
        spread = f"{min(seconds[name]) * 1e3:.1f}-{max(seconds[name]) * 1e3:.1f}"
        rivals = [rival for rival in CONTENDERS[name].rivals if rival in medians]
        ratios = ", ".join(f"{rival} {median / medians[rival]:.3f}" for rival in rivals)
        share = "" if CONTENDERS[name].job else f"{medians[PEAK] / median:.0%}"
        memory = peaks[name] / 1e9
        lines.append(
            f"{name:20} {median * 1e3:9.1f} {spread:>16} {share:>8} {memory:6.2f}  {ratios}"
        )
    peak = job.flops(rows) / medians[PEAK]
    lines.append(f"Peak: {peak / 1e9:,.0f} GFLOP/s on all processes together.")
    return "\n".join(line.rstrip() for line in lines)


def loss_differences(losses):
    """Each contender's worst relative difference from the first one's losses, over all steps."""
    (_, expected), *others = losses.items()
    return {
        name: max(_difference(*pair) for pair in zip(found, expected, strict=True))
        for name, found in others
    }


def _difference(found, expected):
    difference = abs(found - expected) / abs(expected)
    return difference if difference >= 0 else float("inf")  # NaN would pass every comparison.
