"""The record of every operation, by name. To teach the analyses an operation, add it here."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import Primitive

from meshwright.ir.graph import Op, Value
from meshwright.ir.ops import dims, flops, linearity, references, resizing, sharding
from meshwright.ir.ops.linearity import Form, at, every
from meshwright.ir.ops.record import Kind, Nesting, Record
from meshwright.ir.ops.resizing import output_shape

RECORDS: dict[str, Record] = {}
UNKNOWN = Record()


def record_of(op: Op | Primitive) -> Record:
    return RECORDS.get(op.name, UNKNOWN)


def dims_of(op: Op) -> dims.Dims | None:
    """The labels of an operation's dims, or `None` if its record has no rule for them."""
    rule = record_of(op).dims
    return None if rule is None else rule(op)


def is_unknown(op: Op) -> bool:
    """Whether its record does not say which parts of its inputs each part of a result reads."""
    return bool(op.outputs) and not op.bodies and record_of(op).dims is None


def resized(op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
    """`op` on values that are longer or shorter than its own. Its bodies stay as they are."""
    new, rule = op.replace(inputs=tuple(inputs), outputs=tuple(outputs)), record_of(op).resize
    return new if rule is None else new.replace(params={**op.params, **rule(op, new)})


def form_after(op: Op, forms: Sequence[Form]) -> Form:
    """The form of the outputs of an operation that neither reads nor writes rows."""
    rule = record_of(op).linear
    linear = () if rule is None else rule(op, forms)
    if not all(form.fixed for i, form in enumerate(forms) if i not in linear):
        return Form.OTHER
    return linearity.join([forms[i] for i in linear]) if linear else Form.FIXED


def _add(names: str, like: Record = UNKNOWN, **fields: Any) -> None:
    assert RECORDS.keys().isdisjoint(names.split()), names
    RECORDS.update(dict.fromkeys(names.split(), dataclasses.replace(like, **fields)))


def _other_operands(op: Op, wrt: Sequence[int]) -> Iterable[Value]:
    return (op.inputs[1 - i] for i in wrt)


# Elementwise. Another fusion may round a derived value differently, so a step, which would magnify
# that, is never derived again: the gradient of a maximum compares the operand with the result.
_STEP = Record(Kind.ELEMENTWISE, dims.elementwise, flops.written, fuses=True, retypable=True)
_SMOOTH = dataclasses.replace(_STEP, rederive="close")
_add(
    """abs acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt clamp clz conj cosh cospi digamma erf_inv erfc exp2 exp2m1 expm1 fma fmuladd igamma
    igamma_grad_a igammac integer_pow lgamma log2 log2p1 max min mulhi one_minus_square polygamma
    polynomial population_count random_fold_in random_seed regularized_incomplete_beta rsqrt
    shift_left shift_right_arithmetic shift_right_logical sinh sinpi sqrt square tan tanpi xor
    zeta""",
    _SMOOTH,
)
_add("cos erf exp log log1p logistic pow sin tanh", _SMOOTH, slow=True)
_add("add add_any neg sub", _SMOOTH, linear=every)
_add("mul", _SMOOTH, linear=linearity.one_factor)
_add("div", _SMOOTH, linear=linearity.numerator, slow=True)
_add("nextafter", _SMOOTH, retypable=False)
_add("convert_element_type", _SMOOTH, flops=flops.free, linear=linearity.convert)
_add("random_clone reduce_precision", _SMOOTH, flops=flops.free)
_add("complex imag real", _SMOOTH, flops=flops.free, retypable=False)
_add("eq eq_to ge gt is_finite le le_to lt lt_to ne rem", _STEP)
_add("ceil floor round sign", _STEP, flat=True)
_add("and not or", _STEP, rederive="exact")
_add("select_n", _STEP, rederive="exact", linear=linearity.cases)

# Views, and other moves of data.
_MOVE = Record(flops=flops.free, linear=every, retypable=True)
_PART = dataclasses.replace(_MOVE, fuses=True, rederive="exact")
_VIEW = dataclasses.replace(_PART, kind=Kind.VIEW)
_ALIAS = dataclasses.replace(_VIEW, dims=dims.elementwise, alias=True)
_add("copy name stage", _ALIAS)
_add("stop_gradient", _ALIAS, flat=True)
_add("sharding_constraint", _ALIAS, rederive=None)
_add("squeeze", _ALIAS, dims=dims.squeeze)
_add("reshape", _ALIAS, dims=dims.reshape, resize=output_shape("new_sizes"), cuts=sharding.reshape)
_add("broadcast_in_dim", _VIEW, dims=dims.broadcast, resize=output_shape("shape"))
_add("transpose", _VIEW, dims=dims.transpose)
_add("rev", _VIEW, dims=dims.along("dimensions"))
_add("tile", _VIEW, dims=dims.sliced, resize=resizing.repeats, rederive=None)
_add("device_put", kind=Kind.VIEW, dims=dims.pairwise, flops=flops.free, fuses=True)
_add("layout_constraint pvary reshard", kind=Kind.VIEW, flops=flops.free, fuses=True)
_add("slice", _PART, dims=dims.sliced, resize=resizing.in_proportion, cuts=sharding.sliced)
_add("split", _PART, dims=dims.along("axis"), resize=resizing.parts, cuts=sharding.split)
_add("concatenate", _MOVE, dims=dims.along("dimension"), fuses=True)
_add("pad", _MOVE, dims=dims.pad, fuses=True)
_add("stack unstack", _MOVE, dims=dims.stack)
_add("dynamic_update_slice", _MOVE, dims=dims.updated, linear=at(0, 1))
_add("optimization_barrier", dims=dims.pairwise, flops=flops.free)
_add("bitcast_convert_type random_unwrap random_wrap", dims=dims.leading, flops=flops.free)
_MADE = Record(dims=dims.unmixed, flops=flops.free)
_add("iota", _MADE, dims=dims.along("dimension"), resize=output_shape("shape"), fuses=True)
_add("empty", _MADE, resize=output_shape("shape"))
_add("empty2", _MADE)

# Indexing.
_LOOKUP = dataclasses.replace(_MOVE, kind=Kind.LOOKUP, linear=at(0))
_SCATTER = Record(Kind.SCATTER, dims.scatter, flops.read(2))
_add("gather", _LOOKUP, dims=dims.gather, resize=resizing.windows, sharded_dims=sharding.lookup)
_add("dynamic_slice", _LOOKUP, dims=dims.sliced, resize=output_shape("slice_sizes"))
_add("scatter", _SCATTER, flops=flops.free, linear=at(0, 2))
_add("scatter-add", _SCATTER, linear=at(0, 2))
_add("scatter-max scatter-min scatter-mul scatter-sub", _SCATTER)

# Reductions, and others that read along a dim.
_READS = Record(flops=flops.read(0), retypable=True)
_REDUCTION = dataclasses.replace(_READS, kind=Kind.REDUCTION, fuses=True)
_add("reduce_sum", _REDUCTION, dims=partial(dims.reduce, "sum"), linear=every)
_add("reduce_max reduce_or", _REDUCTION, dims=partial(dims.reduce, "max"))
_add("reduce_min reduce_and", _REDUCTION, dims=partial(dims.reduce, "min"))
_add("argmax argmin reduce_prod reduce_xor", _REDUCTION, dims=partial(dims.reduce, None))
_add("reduce", _READS, dims=partial(dims.reduce, None), retypable=False)
_add("cumsum", _READS, dims=dims.along("axis"), linear=every)
_add("cumlogsumexp cummax cummin cumprod", _READS, dims=dims.along("axis"))
_add("top_k", _READS, dims=dims.top_k)
_add("sort", _READS, dims=dims.along("dimension"), flops=flops.sort)
_add("fft", dims=dims.fft, flops=flops.fft)
_WINDOW = Record(dims=dims.window, flops=flops.window)
_add("reduce_window_max reduce_window_min reduce_window_sum", _WINDOW, retypable=True)
_add("reduce_window select_and_gather_add select_and_scatter_add", _WINDOW)

# Matmuls and linear algebra.
_MATMUL = Record(Kind.MATMUL, linear=linearity.one_factor, saves=_other_operands, retypable=True)
_add("dot_general", _MATMUL, dims=dims.dot, flops=flops.dot)
_add(
    "conv_general_dilated", _MATMUL, dims=dims.conv, flops=flops.conv, sharded_dims=sharding.grouped
)
_add("ragged_dot_general", kind=Kind.MATMUL, flops=flops.ragged_dot, retypable=True)
_add("cholesky eig eigh hessenberg householder_product lu qr schur svd", dims=dims.matrices)
_add("triangular_solve", dims=dims.matrices, flops=flops.triangular_solve)

# Random numbers.
_DRAW = Record(Kind.DRAW, flops=flops.written)
_add("random_bits", _DRAW, dims=dims.unmixed, resize=resizing.for_each_key)
_add("random_gamma threefry2x32", _DRAW, dims=dims.elementwise)
_add("rng_bit_generator rng_uniform", _DRAW)
_add("random_split", dims=dims.unmixed, flops=flops.written, resize=resizing.for_each_key)

# Operations with bodies, as `ir/trace.py` writes them. "recompute" is the part of a backward pass
# that belongs to a `Scope`.
_add("cond recompute")
_add("rowwise", reference=lambda op: op.bodies[0])
_add("scan", nesting=Nesting.SCAN, resize=resizing.steps)
_add("while", nesting=Nesting.WHILE)
_add("custom", nesting=Nesting.CUSTOM)
_add("custom_jvp_call custom_vjp_call", flops=flops.wrapper, reference=references.custom_call)
_add("batched_while", flops=flops.batched_while, reference=references.batched_while)

# What `patterns/` recognises.
_add(
    "attention cross_entropy",
    dims=lambda op: op.params["dims"],
    flops=lambda op, count: count.graph(op.params["reference"]),
    saves=lambda op, wrt: (*op.inputs, *(op.outputs if op.params["kernel"].library else ())),
)

_add("experts", dims=dims.routed)

# What `parallel/spmd/` and `parallel/context/` write.
_add("all_blocks own_block real_gradient without_padding", dims=dims.blocks, flops=flops.free)
_add("combined first_only summed_gradient", dims=dims.blocks, flops=flops.free)
_add("own_bits", _DRAW, dims=dims.blocks)

# Equinox's own. See `ir/libraries.py`.
_add("nonbatchable nondifferentiable_backward", _ALIAS, rederive=None)
_add("select_if_vmap", _STEP, linear=linearity.cases)
_add("vprim", dims=dims.vmapped, resize=lambda _, new: {"__axis_size": new.outputs[0].shape[0]})
_add("steer", flops=flops.read(0))
_add("raise_error", flops=flops.free, resize=resizing.result_types)

# Of these, only the cost is known.
_add(
    """addupdate after_all all_gather all_gather_invariant all_to_all axis_index create_token
    dce_sink debug_callback debug_print dim_as_value freeze get lu_pivots_to_permutation new_ref
    pbroadcast platform_index ppermute ragged_all_to_all shape_assertion swap""",
    flops=flops.free,
)
_add("approx_top_k pmax pmin psum psum_invariant reduce_scatter", flops=flops.read(0))
_add("custom_partitioning custom_vmap_call", flops=flops.wrapper)
_add("custom_linear_solve", flops=flops.linear_solve)
_add("platform_dependent", flops=flops.platforms)
_add("shard_map", flops=flops.shard_map)
