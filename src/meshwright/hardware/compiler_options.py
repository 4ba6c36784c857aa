"""XLA's options for a step on GPUs and TPUs, after what MaxText and NVIDIA's JAX-Toolbox set."""

import functools
import os
from typing import Any

import jax
import numpy as np

Options = dict[str, str | int | bool]

_COMBINED_BYTES = 128 * 2**20

# An unknown name is an error, so only names that every supported JAX knows belong here.
# XLA's pipelining of collectives is left off. In a loop over micro-batches it gathers every weight
# a whole trip ahead, and so holds what FSDP is there to free.
_GPU: Options = {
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

# From MaxText's `benchmarks/xla_flags_library.py`. Its continuation fusion, SparseCore offloading
# and limits of vector memory are left out: each suits only some generations of TPU.
_TPU: Options = {
    # Kernels run while weights are gathered.
    "xla_enable_async_all_gather": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
    # They run while gradients are reduced between slices too.
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}


def compiler_options(platform: str) -> Options:
    """The options for "cpu", "gpu" or "tpu", less those that the user has set as flags."""
    if platform == "gpu":
        return _without_flags(_GPU, "XLA_FLAGS")
    if platform == "tpu" and jax.default_backend() == "tpu":
        return accepted(_without_flags(_TPU, "XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    return {}


def accepted(options: Options) -> Options:
    """Those that the compiler at hand takes. Unlike an unknown flag, an unknown option raises."""
    return {name: value for name, value in options.items() if _compiles_with(name, value)}


@functools.cache
def _compiles_with(name: str, value: Any) -> bool:
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    program = jax.jit(jax.lax.neg).lower(jax.ShapeDtypeStruct((), np.float32, sharding=here))
    try:
        program.compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _without_flags(options: Options, *variables: str) -> Options:
    flags = (flag for variable in variables for flag in os.environ.get(variable, "").split())
    given = {flag.lstrip("-").partition("=")[0] for flag in flags}
    return {name: x for name, x in options.items() if not given & {name, f"no{name}"}}
