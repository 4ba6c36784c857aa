"""The FLOP counts of operations. A multiply-add counts as two."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from jax.extend import core

from meshwright.ir.graph import Graph, Op
from meshwright.ir.trace import flatten


@dataclasses.dataclass(frozen=True, slots=True)
class Work:
    """FLOPs in matmuls and convolutions, and in everything, those included."""

    matmul: Any = 0
    flops: Any = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.matmul + other.matmul, self.flops + other.flops)

    def __mul__(self, times: Any) -> "Work":
        return Work(self.matmul * times, self.flops * times)


class Counting(Protocol):
    """Arithmetic on sizes, which are numbers or formulas. See `cost.rules.Counter`."""

    def size(self, shape: Iterable[Any]) -> Any: ...
    def log2(self, size: Any) -> Any: ...
    def dearest(self, choices: Sequence[Work]) -> Work: ...
    def trips(self, op: Op) -> Any: ...
    def graph(self, graph: Graph) -> Work: ...


def free(op: Op, count: Counting) -> Work:
    return Work()


def written(op: Op, count: Counting) -> Work:
    return Work(0, count.size(op.outputs[-1].shape))


def read(position: int) -> Callable[[Op, Counting], Work]:
    """One for each element of an input."""
    return lambda op, count: Work(0, count.size(op.inputs[position].shape))


def _matmuls(multiply_adds: Any) -> Work:
    return Work(2 * multiply_adds, 2 * multiply_adds)


def dot(op: Op, count: Counting) -> Work:
    (summed, _), _ = op.params["dimension_numbers"]
    return _matmuls(count.size((*op.outputs[0].shape, *(op.inputs[0].shape[i] for i in summed))))


def ragged_dot(op: Op, count: Counting) -> Work:
    """Each element of the left operand meets one group of the right."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    shared = {*summed, *batch, *numbers.rhs_group_dimensions}
    columns = [size for i, size in enumerate(op.inputs[1].shape) if i not in shared]
    return _matmuls(count.size((*op.inputs[0].shape, *columns)))


def conv(op: Op, count: Counting) -> Work:
    """Every tap meets every output position, or every input position if it is transposed."""
    params, specs = op.params, op.params["dimension_numbers"]
    image, kernel, out = (
        [value.shape[i] for i in spec]
        for value, spec in zip((*op.inputs, *op.outputs), specs, strict=True)
    )
    taps, positions, spacings = kernel[2:], out[2:], params["rhs_dilation"]
    # The kernel's gradient sums over rows, so they swap places with the features. It writes taps.
    if specs.lhs_spec[0] > specs.lhs_spec[1]:
        taps, positions, spacings = positions, taps, params["window_strides"]
    sizes = [out[0], out[1], kernel[1], *taps]
    for dim, (before, after) in enumerate(params["padding"]):
        reach = (taps[dim] - 1) * spacings[dim]
        strided = params["window_strides"][dim] * params["rhs_dilation"][dim] != spacings[dim]
        transposed = params["lhs_dilation"][dim] != 1 or (before == after == reach and not strided)
        sizes.append(image[2 + dim] if transposed else positions[dim])
    return _matmuls(count.size(sizes))


def window(op: Op, count: Counting) -> Work:
    windows = op.inputs[0] if op.name == "select_and_scatter_add" else op.outputs[0]
    return Work(0, count.size((*windows.shape, *op.params["window_dimensions"])))


def fft(op: Op, count: Counting) -> Work:
    passes = count.log2(count.size(op.params["fft_lengths"]))
    return Work(0, 5 * count.size(op.inputs[0].shape) * passes)


def sort(op: Op, count: Counting) -> Work:
    length = op.inputs[0].shape[op.params["dimension"]]
    return Work(0, count.size(op.inputs[0].shape) * count.log2(count.size([length])))


def triangular_solve(op: Op, count: Counting) -> Work:
    return Work(0, count.size((*op.inputs[1].shape, op.inputs[0].shape[-1])))


@functools.lru_cache(maxsize=256)
def _opened(jaxpr: Any) -> Graph:
    return flatten(jaxpr)


def _inside(jaxprs: Iterable[Any], count: Counting) -> Work:
    return sum((count.graph(_opened(jaxpr)) for jaxpr in jaxprs), Work())


def shard_map(op: Op, count: Counting) -> Work:
    """The work of all the devices together."""
    mesh = op.params["mesh"]
    manual = op.params.get("newly_manual_axes", op.params.get("manual_axes", mesh.axis_names))
    devices: int = math.prod(mesh.shape[axis] for axis in manual)
    return _inside([op.params["jaxpr"]], count) * devices


def wrapper(op: Op, count: Counting) -> Work:
    return _inside(core.jaxprs_in_params(op.params), count)


def batched_while(op: Op, count: Counting) -> Work:
    work: Work = wrapper(op, count) * count.trips(op)
    return work


def linear_solve(op: Op, count: Counting) -> Work:
    return _inside([op.params["jaxprs"].solve], count)


def platforms(op: Op, count: Counting) -> Work:
    return count.dearest([_inside([branch], count) for branch in op.params["branches"]])
