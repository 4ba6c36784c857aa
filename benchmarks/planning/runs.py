"""Published training runs, each as a plain model with its settings and its measured step time."""

import csv
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import meshwright as mw
from benchmarks.planning import decoder, gpt

_CAVEATS = ("APPROX", "SLOW PART")
# Some runs fit only by means that a plan lacks, such as offloading to the host.
_AMPLE = "1 TB"


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    model: tuple
    """With the device, it names the runs that are left out of a fit together."""
    task: Callable[[], mw.Task]
    cluster: mw.Cluster
    pins: dict
    seconds: float
    caveat: bool = False
    """Whether the settings or the device are only near the run's."""


_gpt = functools.cache(functools.partial(gpt.task, scanned=True))
_decoder = functools.cache(decoder.task)


def _row(row):
    numbers = {key: int(value) for key, value in row.items() if value.isdecimal()}
    names = ("layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab", "tied")
    sizes = {name: numbers[name] for name in names} | {"gated": row["mlp"] == "gated"}
    task = functools.partial(_decoder, numbers["global_batch"], numbers["sequence"], **sizes)
    slices = numbers["devices"] // numbers["slices"] if row["device"].startswith("tpu") else None
    cluster = mw.Cluster(row["device"], numbers["devices"], memory=_AMPLE, host_devices=slices)
    counts = ("microbatches", "data", "tensor", "stages", "chunks", "context")
    pins = {name: numbers[name] for name in counts} | {
        "schedule": "interleaved" if numbers["chunks"] > 1 else "1f1b",
        "shard": row["shard"],
        "regather": row["shard"] == "weights",
        "shard_group": None if row["shard"] == "none" else numbers["shard_group"],
        "sequence_parallel": bool(row["sequence_parallel"]),
        "remat": row["remat"],
        "fuse": row["fused_attention"] == "yes",
    }
    caveat = any(word in row["source"] for word in _CAVEATS)
    # A model that was cut to fewer layers, or given longer rows, is still that model.
    model = sizes["width"], sizes["mlp_width"], sizes["vocab"]
    return Run(row["id"], model, task, cluster, pins, float(row["seconds"]), caveat)


with Path(__file__).with_name("published_runs.csv").open(newline="", encoding="utf-8") as _file:
    TABLE = [_row(row) for row in csv.DictReader(_file)]


def _megatron(name, sizes, devices, pins, seconds):
    """The plain GPT of `gpt.py`: sequence 2048, vocabulary 51200, 16 bits, with dropout."""
    task, cluster = functools.partial(_gpt, *sizes), mw.Cluster("a100", devices, memory=_AMPLE)
    return Run(name, sizes[:1], task, cluster, pins, seconds)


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
    _megatron(
        f"{name} {remat}", sizes, 8 * stages, _pins(8, stages, chunks, size, bool(i)), seconds[i]
    )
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
    return _megatron(
        f"{name} on {devices}", sizes, devices, pins, flops / (devices * teraflops * 1e12)
    )


SCALING = [_from_rate(*row) for row in _SCALING]
