"""The estimate against published step times on A100s.

    python -m benchmarks.planning.published [--unrolled]

Every model is the plain GPT of `gpt.py`: sequence 2048, vocabulary 51200, 16 bits, with dropout.
"""

import argparse
import dataclasses
import statistics
import sys

import meshwright as mw
from benchmarks.planning import gpt

MEAN_ERROR, WORST_ERROR = 0.06, 0.12


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    sizes: tuple[int, int, int, int]
    """Width, layers, heads and rows."""
    devices: int
    pins: dict
    seconds: float

    def estimate(self, scanned=True):
        task = gpt.task(*self.sizes, scanned=scanned)
        return mw.plan(task, mw.Cluster("a100", self.devices), **self.pins).estimate


def _pins(tensor, stages, chunks, size, selective=False):
    return {
        "tensor": tensor,
        "stages": stages,
        "chunks": chunks,
        "schedule": "interleaved" if chunks > 1 else "1f1b",
        "microbatch_size": size,
        "shard": "none",
        "remat": "selective" if selective else "full",
        "sequence_parallel": selective,
        "fuse": False,  # Both papers ran attention and the loss unfused.
    }


# Korthikanti et al. 2022 (arXiv 2205.05198), as Calculon's validation data records them: the
# sizes, stages, chunks, a micro-batch's rows, and seconds with full and selective recomputation.
_RECOMPUTATION = {
    "22B": ((6144, 48, 64, 4), 1, 1, 4, (1.42, 1.10)),
    "175B": ((12288, 96, 96, 64), 8, 3, 1, (18.13, 13.75)),
    "530B": ((20480, 105, 128, 280), 35, 3, 1, (49.05, 37.83)),
    "1T": ((25600, 128, 160, 512), 64, 1, 1, (94.42, 71.49)),
}
RECOMPUTATION = [
    Run(f"{name} {remat}", sizes, 8 * stages, _pins(8, stages, chunks, size, bool(i)), seconds[i])
    for name, (sizes, stages, chunks, size, seconds) in _RECOMPUTATION.items()
    for i, remat in enumerate(("full", "selective"))
]

# Narayanan et al. 2021 (arXiv 2104.04473), tables 1 and 2: the sizes; tensor, stages, chunks and a
# replica's rows in a micro-batch; the devices; and TFLOP/s on each. Table 1 gives no chunks or
# micro-batch, so those are recalled from Megatron-LM's script for it.
_SCALING = [
    ("1.7B", (2304, 24, 24, 512), (1, 1, 1, 16), 32, 137),
    ("3.6B", (3072, 30, 32, 512), (2, 1, 1, 16), 64, 138),
    ("7.5B", (4096, 36, 32, 512), (4, 1, 1, 16), 128, 142),
    ("18B", (6144, 40, 48, 1024), (8, 1, 1, 8), 256, 135),
    ("39B", (8192, 48, 64, 1536), (8, 2, 1, 4), 512, 138),
    ("76B", (10240, 60, 80, 1792), (8, 4, 3, 2), 1024, 140),
    ("146B", (12288, 80, 96, 2304), (8, 8, 2, 2), 1536, 148),
    ("310B", (16384, 96, 128, 2160), (8, 16, 2, 1), 1920, 155),
    ("530B", (20480, 105, 128, 2520), (8, 35, 3, 1), 2520, 163),
    ("1T", (25600, 128, 160, 3072), (8, 64, 1, 1), 3072, 163),
    ("175B", (12288, 96, 96, 1536), (8, 12, 1, 1), 384, 153),
    ("175B", (12288, 96, 96, 1536), (8, 12, 1, 1), 768, 149),
    ("175B", (12288, 96, 96, 1536), (8, 12, 1, 1), 1536, 141),
    ("530B", (20480, 105, 128, 2240), (8, 35, 1, 1), 560, 171),
    ("530B", (20480, 105, 128, 2240), (8, 35, 1, 1), 1120, 167),
    ("530B", (20480, 105, 128, 2240), (8, 35, 1, 1), 2240, 159),
]


def _from_rate(name, sizes, layout, devices, teraflops):
    """The paper's equation 3 counts the FLOPs of a step, with those that are recomputed."""
    (width, layers, _, rows), (tensor, stages, chunks, size) = sizes, layout
    flops = 96 * rows * 2048 * layers * width**2
    flops *= 1 + 2048 / (6 * width) + 51200 / (16 * layers * width)
    pins = _pins(tensor, stages, chunks, size * devices // (tensor * stages))
    return Run(f"{name} on {devices}", sizes, devices, pins, flops / (devices * teraflops * 1e12))


SCALING = [_from_rate(*row) for row in _SCALING]


def compare(title, runs, scanned):
    """Print a table, and return the mean and the worst error."""
    print(f"{title:24} {'published':>9} {'estimate':>9} {'error':>7} {'peak GB':>8}")
    errors = []
    for run in runs:
        found = run.estimate(scanned)
        errors.append(found.step_seconds / run.seconds - 1)
        figures = f"{run.seconds:9.2f} {found.step_seconds:9.2f} {errors[-1]:+7.1%}"
        print(f"{run.name:24} {figures} {found.peak_bytes / 1e9:8.1f}")
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"Mean error {mean:.1%}, worst {worst:.1%}\n")
    return mean, worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unrolled", action="store_true", help="write the layers out; slower")
    scanned = not parser.parse_args().unrolled
    tables = {"Korthikanti et al. 2022": RECOMPUTATION, "Narayanan et al. 2021": SCALING}
    results = [compare(title, runs, scanned) for title, runs in tables.items()]
    if any(mean > MEAN_ERROR or worst > WORST_ERROR for mean, worst in results):
        sys.exit(f"Missed the target: a mean of {MEAN_ERROR:.0%} and a worst of {WORST_ERROR:.0%}.")


if __name__ == "__main__":
    main()
