"""XLA's options for a step on GPUs, after what MaxText and NVIDIA's JAX-Toolbox set."""

import os

Options = dict[str, str | int | bool]

_COMBINED_BYTES = 128 * 2**20

# An unknown name is an error, so only names that every supported JAX knows belong here.
# XLA's pipelining of collectives is left off. In a loop over micro-batches it gathers every weight
# a whole trip ahead, and so holds what FSDP is there to free.
_OPTIONS: Options = {
    # Start collectives early and wait for them late, so that kernels run meanwhile.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": _COMBINED_BYTES,
    "xla_gpu_all_reduce_combine_threshold_bytes": _COMBINED_BYTES,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": _COMBINED_BYTES,
    # Matmuls go to cuBLAS, which spares tuning a Triton kernel for each shape.
    "xla_gpu_enable_triton_gemm": False,
    # The plan says what is recomputed. XLA's own pass would add work that nothing has priced.
    "xla_disable_hlo_passes": "rematerialization",
}


def gpu_options() -> Options:
    """The options, less those that the user has set in `XLA_FLAGS`."""
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in _OPTIONS.items() if name not in given}
