"""The library of attention kernels that a target has."""

from meshwright.hardware.targets import Target
from meshwright.kernels import cudnn, splash
from meshwright.kernels.call import Call, Library

__all__ = ["Call", "Library", "library_for"]


def library_for(target: Target) -> Library | None:
    if target.platform == "tpu":
        return splash.Splash()
    if target.platform == "gpu" and target.compute_capability:
        return cudnn.Cudnn(target.compute_capability)
    return None
