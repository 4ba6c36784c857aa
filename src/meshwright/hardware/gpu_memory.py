"""The share of a GPU's memory that JAX takes as it starts. This module does not import JAX."""

import os
import subprocess
from collections.abc import Iterator

from meshwright.text.figures import human_bytes

#: JAX's own share, and the one that `mw.initialize` sets.
JAX_SHARE, TUNED_SHARE = 0.75, 0.9

# What must stay free outside JAX's pool: for NCCL's buffers, the CUDA context and kernels' code.
_SPARE_MIB = 3 * 1024
_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_OTHER_SETTINGS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
# Spelt as no user would, so that a later call, or one in a child process, knows it for ours.
_OURS = f"{TUNED_SHARE:.6f}"


def raise_share() -> None:
    """Have JAX take `TUNED_SHARE`, unless the user has set its allocator or a GPU lacks the room.

    It counts only before JAX's backend starts.
    """
    if any(map(os.environ.get, _OTHER_SETTINGS)):
        # JAX refuses the fraction under both its names, and the user's may have come after ours.
        if os.environ.get(_FRACTION) == _OURS:
            del os.environ[_FRACTION]
    elif not os.environ.get(_FRACTION) and _has_room():
        os.environ[_FRACTION] = _OURS


def share_notes(peak: int, memory: int) -> Iterator[str]:
    """What to know of a step with this peak, on a GPU with so many bytes that is not at hand."""
    share = peak / memory
    takes = f"The step takes {share:.0%} of a GPU's memory, which in all is {human_bytes(memory)}"
    if share > TUNED_SHARE:
        yield (
            f"{takes}, and mw.initialize() gives JAX {TUNED_SHARE:.0%}, to leave room for NCCL. "
            f"Raise {_FRACTION}, or use more devices."
        )
    elif share > JAX_SHARE:
        yield (
            f"{takes}, and JAX by itself uses {JAX_SHARE:.0%}. In a script, call mw.initialize() "
            f"first, which makes that {TUNED_SHARE:.0%}."
        )


def _has_room() -> bool:
    """False if a visible GPU is small, or another process holds part of it, or that is unknown."""
    command = [
        "nvidia-smi",
        "--query-gpu=memory.total,memory.free",
        "--format=csv,noheader,nounits",
    ]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
        gpus = [map(int, line.split(",")) for line in answer.stdout.splitlines()]
        return min(free - TUNED_SHARE * total for total, free in gpus) >= _SPARE_MIB
    except (OSError, ValueError, subprocess.SubprocessError):
        return False
