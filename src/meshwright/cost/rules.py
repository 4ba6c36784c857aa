"""The FLOP count of each JAX primitive. A multiply-add counts as two."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import core

from meshwright.ir.graph import Graph, Op
from meshwright.ir.ops.dims import ELEMENTWISE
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


class Counter:
    """Counts with concrete shapes, in plain integers. A subclass counts with formulas."""

    def size(self, shape: Iterable[Any]) -> Any:
        """The product of some dimensions."""
        return math.prod(shape)

    def log2(self, size: Any) -> Any:
        """The logarithm, rounded up."""
        return max(size - 1, 0).bit_length()

    def dearest(self, choices: Sequence[Work]) -> Work:
        return Work(max(work.matmul for work in choices), max(work.flops for work in choices))

    def trips(self, op: Op) -> Any:
        """How often a `while` loop runs."""
        return 1

    def repeats(self, op: Op) -> Any:
        """How often an operation runs its body."""
        if op.name == "scan":
            return self.size([op.params["length"]])
        return self.trips(op) if op.name == "while" else 1

    def unknown(self, op: Op) -> None:
        """Told of each operation that has neither a rule nor an estimate of its own."""

    def op(self, op: Op) -> Work:
        """The work of an operation, with that of its bodies."""
        return _RULES.get(op.name, _unknown)(op, self)

    def graph(self, graph: Graph) -> Work:
        return sum(map(self.op, graph.ops), Work())


_CONCRETE = Counter()


def matmul_flops(op: Op) -> int:
    """Two for each multiply-add in matmuls and convolutions. A `while` loop counts once."""
    return int(_CONCRETE.op(op).matmul)


def flops(op: Op) -> int:
    """`matmul_flops`, and one for each element that is computed or that a reduction reads."""
    return int(_CONCRETE.op(op).flops)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names("dot_general conv_general_dilated ragged_dot_general")
VIEWS = _names(
    """broadcast_in_dim copy device_put layout_constraint name pvary reshape reshard rev
    sharding_constraint squeeze stage stop_gradient tile transpose"""
)
"""Operations whose result holds nothing but the elements of their input."""

_MOVES = VIEWS | _names(
    """addupdate after_all all_gather all_gather_invariant all_to_all axis_index
    bitcast_convert_type complex concatenate convert_element_type create_token dce_sink
    debug_callback debug_print dim_as_value dynamic_slice dynamic_update_slice empty empty2 freeze
    gather get imag iota lu_pivots_to_permutation new_ref optimization_barrier pad pbroadcast
    platform_index ppermute ragged_all_to_all random_clone random_unwrap random_wrap real
    reduce_precision scatter shape_assertion slice split stack swap unstack"""
)
_READERS = _names(
    """approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum pmax pmin psum
    psum_invariant reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_scatter
    reduce_sum reduce_xor top_k"""
)
_RANDOM = _names("random_bits random_split rng_bit_generator rng_uniform")
_WINDOWS = _names(
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add"""
)
_SCATTERS = _names("scatter-add scatter-max scatter-min scatter-mul scatter-sub")


def _matmuls(multiply_adds: Any) -> Work:
    return Work(2 * multiply_adds, 2 * multiply_adds)


def _dot(op: Op, count: Counter) -> Work:
    (summed, _), _ = op.params["dimension_numbers"]
    return _matmuls(count.size((*op.outputs[0].shape, *(op.inputs[0].shape[i] for i in summed))))


def _ragged_dot(op: Op, count: Counter) -> Work:
    """Each element of the left operand meets one group of the right."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    shared = {*summed, *batch, *numbers.rhs_group_dimensions}
    columns = [size for i, size in enumerate(op.inputs[1].shape) if i not in shared]
    return _matmuls(count.size((*op.inputs[0].shape, *columns)))


def _conv(op: Op, count: Counter) -> Work:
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


def _fused_attention(matmuls: int, op: Op, count: Counter) -> Work:
    """cuDNN's kernel. Its layout 0 has the sequence before the heads, and 1 after."""
    query, key = op.inputs[:2]
    return _matmuls(count.size((matmuls, *query.shape, key.shape[1 + op.params["layout"]])))


def _window(op: Op, count: Counter, windows: Sequence[Any]) -> Work:
    return Work(0, count.size((*windows, *op.params["window_dimensions"])))


def _n_log_n(op: Op, count: Counter, factor: int, lengths: Sequence[Any]) -> Work:
    return Work(0, factor * count.size(op.inputs[0].shape) * count.log2(count.size(lengths)))


def _triangular_solve(op: Op, count: Counter) -> Work:
    return Work(0, count.size((*op.inputs[1].shape, op.inputs[0].shape[-1])))


@functools.lru_cache(maxsize=256)
def _opened(jaxpr: Any) -> Graph:
    return flatten(jaxpr)


def _inside(jaxprs: Iterable[Any], count: Counter) -> Work:
    return sum((count.graph(_opened(jaxpr)) for jaxpr in jaxprs), Work())


def _shard_map(op: Op, count: Counter) -> Work:
    """The work of all the devices together."""
    mesh = op.params["mesh"]
    manual = op.params.get("newly_manual_axes", op.params.get("manual_axes", mesh.axis_names))
    devices: int = math.prod(mesh.shape[axis] for axis in manual)
    return _inside([op.params["jaxpr"]], count) * devices


def _loop(op: Op, count: Counter) -> Work:
    work: Work = sum(map(count.graph, op.bodies), Work()) * count.repeats(op)
    return work


def _unknown(op: Op, count: Counter) -> Work:
    if (estimate := op.params.get("cost_estimate")) is not None:
        return Work(0, count.size([estimate.flops]))
    count.unknown(op)
    return Work()


def _wrapper(op: Op, count: Counter) -> Work:
    return _inside(core.jaxprs_in_params(op.params), count)


Rule = Callable[[Op, Counter], Work]


def _each(names: Iterable[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names, rule)


_RULES: dict[str, Rule] = {
    **_each(ELEMENTWISE | _RANDOM, lambda op, count: Work(0, count.size(op.outputs[-1].shape))),
    **_each(_MOVES, lambda op, count: Work()),
    **_each(_READERS, lambda op, count: Work(0, count.size(op.inputs[0].shape))),
    **_each(_SCATTERS, lambda op, count: Work(0, count.size(op.inputs[2].shape))),
    **_each(_WINDOWS, lambda op, count: _window(op, count, op.outputs[0].shape)),
    **_each(_names("recompute scan while"), _loop),
    **_each(_names("custom_jvp_call custom_vjp_call custom_vmap_call"), _wrapper),
    "batched_while": lambda op, count: _wrapper(op, count) * count.trips(op),
    "cond": lambda op, count: count.dearest([count.graph(body) for body in op.bodies]),
    "conv_general_dilated": _conv,
    "custom": lambda op, count: count.graph(op.bodies[0]),
    "custom_linear_solve": lambda op, count: _inside([op.params["jaxprs"].solve], count),
    "custom_partitioning": lambda op, count: _inside([op.params["call"]], count),
    "dot_general": _dot,
    "dot_product_attention_bwd_wrapper": functools.partial(_fused_attention, 4),
    "dot_product_attention_fwd_wrapper": functools.partial(_fused_attention, 2),
    "fft": lambda op, count: _n_log_n(op, count, 5, op.params["fft_lengths"]),
    "platform_dependent": lambda op, count: count.dearest(
        [_inside([branch], count) for branch in op.params["branches"]]
    ),
    "ragged_dot_general": _ragged_dot,
    "select_and_scatter_add": lambda op, count: _window(op, count, op.inputs[0].shape),
    "shard_map": _shard_map,
    "sort": lambda op, count: _n_log_n(op, count, 1, [op.inputs[0].shape[op.params["dimension"]]]),
    "triangular_solve": _triangular_solve,
}
