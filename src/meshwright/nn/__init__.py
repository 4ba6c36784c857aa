"""NNX layers that take layouts and symbolic sizes, and combinators that build models from them."""

from meshwright.frontends.nnx_modes import auto_mode
from meshwright.nn.combinators import Fn, Parallel, Remat, Residual, Sequential
from meshwright.nn.layers import (
    GLU,
    BatchNorm,
    Bias,
    Conv,
    Embed,
    ExpandDims,
    LayerNorm,
    Linear,
    Squeeze,
)
from meshwright.nn.lightweight import NormalizedDepthwiseConv
from meshwright.nn.stacks import ParallelRepeat, Repeat
from meshwright.nn.wiring import Graph

__all__ = [
    "GLU",
    "BatchNorm",
    "Bias",
    "Conv",
    "Embed",
    "ExpandDims",
    "Fn",
    "Graph",
    "LayerNorm",
    "Linear",
    "NormalizedDepthwiseConv",
    "Parallel",
    "ParallelRepeat",
    "Remat",
    "Repeat",
    "Residual",
    "Sequential",
    "Squeeze",
    "auto_mode",
]
