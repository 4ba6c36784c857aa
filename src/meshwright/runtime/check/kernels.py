"""The kernels of a compiled program, by the library or code generator that supplies them."""

import collections
import re
from collections.abc import Iterable

from meshwright.runtime.check.hlo import Instruction, Run

CUDNN_ATTENTION = "cuDNN attention"

# By a custom call's target or a fusion's kind. The first match counts.
_NAMES = {
    r"__cublas": "cuBLAS matmul",
    r"__cudnn\$fmha.*Backward": f"{CUDNN_ATTENTION}, backward",
    r"__cudnn\$fmha": CUDNN_ATTENTION,
    r"__cudnn\$conv": "cuDNN convolution",
    r"__cudnn": "cuDNN fusion",
    r"__triton.*gemm": "Triton matmul",
    r"__triton": "Triton fusion",
    r"__gpu\$xla.gpu.triton|mosaic_gpu|triton_kernel_call": "Pallas kernel",
    r"__onednn": "oneDNN kernel",
    r"__[xy]nn": "XNNPACK kernel",
}
_OWN = {
    "fusion": "XLA fusion",
    "dot": "XLA matmul",
    "convolution": "XLA convolution",
    "sort": "XLA sort",
    "copy": "copy",
}
_SOURCE = re.compile(r'(?:custom_call_target=|"kind":)"([^"]+)"')


def kernels(runs: Iterable[Run]) -> collections.Counter[str]:
    """How often each kind of kernel runs. A custom call that is not known goes by its target."""
    found: collections.Counter[str] = collections.Counter()
    for each, times, callers in runs:
        fused = any(caller.opcode.startswith("fusion") for caller in callers)
        # A fusion may only slice the operands of a library's call.
        if each.opcode == "custom-call" or (each.opcode in _OWN and not fused):
            found[_name(each)] += times
    return found


def _name(kernel: Instruction) -> str:
    source = match[1] if (match := _SOURCE.search(kernel.rest)) else ""
    known = (name for pattern, name in _NAMES.items() if re.match(pattern, source))
    return next(known, _OWN.get(kernel.opcode, source))
