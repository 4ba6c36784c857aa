"""The gap between JAX's primitives and the records."""

import jax
from jax.extend.core import Primitive, primitives

from meshwright.ir.ops.table import RECORDS

# Tracing writes these out, or turns them into operations with bodies.
TRACED = "call closed_call cond custom_jvp_call custom_vjp_call eval_jaxpr jit remat2 scan while"

# The rows that pass through one of these are taken to interact, unless it is under `mw.rowwise`.
NO_DIMS = """after_all all_gather all_to_all approx_top_k axis_index cholesky_update create_token
    custom_lin custom_linear_solve dce_sink get lu_pivots_to_permutation ormqr pmax pmin ppermute
    psum ragged_all_to_all rng_bit_generator rng_uniform select_and_scatter swap symmetric_product
    tridiagonal tridiagonal_solve"""

# `mw.analyze` counts nothing for these, and says so.
NO_FLOPS = """cholesky cholesky_update custom_lin eig eigh hessenberg householder_product lu ormqr
    qr schur select_and_scatter svd symmetric_product tridiagonal tridiagonal_solve"""


def test_the_primitives_without_a_record_are_known():
    found = (x for module in (jax.lax, jax.lax.linalg, primitives) for x in vars(module).values())
    public = {x.name for x in found if isinstance(x, Primitive)} - set(TRACED.split())
    assert len(public) > 130
    for field, listed in (("dims", NO_DIMS), ("flops", NO_FLOPS)):
        missing = {name for name in public if not getattr(RECORDS.get(name), field, None)}
        assert missing == public.intersection(listed.split()), field
