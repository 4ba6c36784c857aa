"""Causal attention on a GPU in bfloat16: cuDNN's kernel against plain matmuls.

python -m benchmarks.attention [--lengths 512 2048 8192] [--tokens 16384]
"""

import argparse
import functools
import statistics
import sys
import time

import jax

HEADS, SIZE = 16, 128
_CALLS, _TRIALS = 20, 5


def forward(kernel, query, key, value, cotangent):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=kernel)


def both_passes(kernel, *arrays):
    *inputs, cotangent = arrays
    mixed, pull = jax.vjp(lambda *inputs: forward(kernel, *inputs, cotangent), *inputs)
    return mixed, pull(cotangent)


def measure(fn, arrays):
    """The median seconds of a call when many are queued, and the compiler's temporary bytes."""
    program, times = jax.jit(fn).lower(*arrays).compile(), []
    for _ in range(1 + _TRIALS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = program(*arrays)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(times[1:]), program.memory_analysis().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--tokens", type=int, default=16384, help="in all the rows together")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. For an NVIDIA card, install jax[cuda13].")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {HEADS} heads of {SIZE}")
    print("length  rows  passes       cuDNN ms  plain ms  ratio  cuDNN GB  plain GB")
    for length in arguments.lengths:
        rows = max(arguments.tokens // length, 1)
        shape = (4, rows, length, HEADS, SIZE)
        arrays = list(jax.random.normal(jax.random.key(0), shape, "bfloat16"))
        for passes in (forward, both_passes):
            (fused, fused_bytes), (plain, plain_bytes) = (
                measure(functools.partial(passes, kernel), arrays) for kernel in ("cudnn", "xla")
            )
            print(
                f"{length:6} {rows:5}  {passes.__name__:12} {fused * 1e3:8.2f} {plain * 1e3:9.2f} "
                f"{fused / plain:6.2f} {fused_bytes / 1e9:9.2f} {plain_bytes / 1e9:9.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
