"""The flags that pin a part of the plan, declared once for every command that plans."""

from typing import Any

from meshwright.cli.flags import Flag, group

Pins = dict[str, Any]


def _split_cuts(values: list[str]) -> tuple[str, ...]:
    return tuple(cut.strip() for value in values for cut in value.split(",") if cut.strip())


# The planner checks the values, so that a flag and a keyword fail in the same words.
_FLAGS = (
    Flag("data", "--data-parallel", int, "N", "Devices that share a batch's rows."),
    Flag("context", "--context", int, "N", "Devices that share each row's sequence."),
    Flag("expert", "--expert", int, "N", "Devices that share out a mixture's experts."),
    Flag("tensor", "--tensor", int, "N", "Devices that share each layer: tensor parallelism."),
    Flag("stages", "--stages", int, "N", "Pipeline stages."),
    Flag("microbatches", "--microbatches", int, "N", "Micro-batches in each step."),
    Flag("microbatch_size", "--microbatch-size", int, "N", "Rows in each micro-batch."),
    Flag(
        "shard",
        "--shard",
        str,
        "WHAT",
        "none, optimizer (ZeRO-1) or weights (FSDP with --regather).",
    ),
    Flag("shard_group", "--shard-group", int, "N", "Devices that share one copy of it: HSDP."),
    Flag("remat", "--remat", str, "WHAT", "Recompute activations: none, selective or full."),
    Flag("remat_layers", "--remat-layers", int, "N", "Recompute only so many of each piece."),
    Flag(
        "schedule",
        "--schedule",
        str,
        "NAME",
        "gpipe, 1f1b, interleaved, zero-bubble (ZB-H1) or zero-bubble-v (ZB-V).",
    ),
    Flag("chunks", "--chunks", int, "N", "Pieces of the model on each stage."),
    Flag("cuts", "--cuts", list[str], "PATH,...", "Where each later piece starts.", _split_cuts),
    Flag(
        "sequence_parallel",
        "--sequence-parallel/--no-sequence-parallel",
        bool,
        None,
        "Split activations along the sequence too.",
    ),
    Flag(
        "regather",
        "--regather/--no-regather",
        bool,
        None,
        "Gather sharded weights layer by layer: FSDP, or ZeRO-3.",
    ),
    Flag("fuse", "--fuse/--no-fuse", bool, None, "Run attention, experts and the loss as kernels."),
)

with_pins = group("pins", _FLAGS)
