"""The library of attention kernels that a target has."""

from typing import Any

from meshwright.hardware.targets import Target
from meshwright.kernels import cudnn, splash
from meshwright.kernels.call import Call, Library

__all__ = ["Call", "Library", "is_forward", "library_for"]


def library_for(target: Target) -> Library | None:
    if target.platform == "tpu":
        return splash.Splash()
    if target.platform == "gpu" and target.compute_capability:
        return cudnn.Cudnn(target.compute_capability)
    return None


def is_forward(primitive: Any, *inputs: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that keeps a kernel's output and its log-sum-exp."""
    return cudnn.is_forward(primitive, params) or splash.is_forward(primitive, params)
