"""Reading collectives and kernels out of compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from meshwright.runtime.check.collectives import Collective, collectives
from meshwright.runtime.check.hlo import runs
from meshwright.runtime.check.kernels import kernels

MESH = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))

# The forms in which the GPU compilers of JAX 0.10 and 0.12 write these things.
SCHEDULED = """
%unused (p: f32[4]) -> f32[4] {
  ROOT %all-reduce.9 = f32[4]{0} all-reduce(%p), replica_groups={{0,1}}, to_apply=%add
}
%wrapped (p: f32[8]) -> f32[4] {
  ROOT %scatter = f32[4]{0} reduce-scatter(%p), replica_groups=[4,2]<=[2,4]T(1,0), to_apply=%add
}
%fused (p: f32[4]) -> f32[4] {
  ROOT %copy = f32[4]{0} copy(%p)
}
%body (p: f32[4]) -> f32[4] {
  %start = (bf16[4]{0}, bf16[8]{0}) all-gather-start(%p), replica_groups=[4,2]<=[8], backend_config={"is_sync":false}
  %matmul = (f32[4]{0}, s8[64]{0}) custom-call(%p, %p), custom_call_target="__cublas$lt$matmul"
  ROOT %done = bf16[8]{0} all-gather-done(%start)
}
ENTRY %main (p: f32[4]) -> f32[4] {
  %loop = f32[4]{0} while(%p), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %sum = (f32[2]{0}, /*index=1*/bf16[2]{0}) all-reduce-start(%p, %p), replica_groups={}, backend_config={"is_sync":true}
  %summed = (f32[2]{0}, bf16[2]{0}) all-reduce-done(%sum), backend_config={"is_sync":false}
  %async = ((f32[8]{0}), f32[4]{0}) async-start(%p), calls=%wrapped
  %softmax = f32[4]{0} fusion(%p), kind=kCustom, calls=%fused, backend_config={"kind":"__triton"}
  %waited = f32[4]{0} async-done(%async), calls=%wrapped
  %part = f32[2]{0} all-to-all(%p), replica_groups=mesh['x'=8] {'x':(2)2}
  ROOT %own = f32[4]{0} custom-call(%p), custom_call_target="my_kernel"
}
"""  # noqa: E501


@pytest.mark.parametrize("axes", [("a",), ("b",), ("c",), ("a", "c"), ("a", "b", "c")])
def test_collectives_are_found_with_their_axes_and_counted_for_each_trip(axes):
    def looped(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: jax.lax.psum(jnp.sin(y), axes), x)

    written = jax.shard_map(looped, mesh=MESH, in_specs=P(), out_specs=P(), check_vma=False)
    derived = jax.jit(lambda x: x, out_shardings=NamedSharding(MESH, P()))
    split = jax.ShapeDtypeStruct((8,), "int8", sharding=NamedSharding(MESH, P(axes)))
    texts = (
        jax.jit(written).lower(np.zeros(3, "float32")).compile().as_text(),
        derived.lower(split).compile().as_text(),
    )
    assert [collectives(runs(text), MESH.shape) for text in texts] == [
        {Collective("all-reduce", ", ".join(axes), "f32", 12, False): 5},
        {Collective("all-gather", ", ".join(axes), "s8", 8, False): 1},
    ]


def test_a_start_and_its_end_are_one_collective_which_overlaps_unless_it_is_synchronous():
    assert collectives(runs(SCHEDULED), MESH.shape) == {
        Collective("all-gather", "c", "bf16", 16, True): 3,
        Collective("all-reduce", "a, b, c", "bf16, f32", 12, False): 1,
        Collective("reduce-scatter", "a", "f32", 16, True): 1,
        Collective("all-to-all", "b", "f32", 8, False): 1,
    }


def test_kernels_are_counted_for_each_call_and_trip_and_not_inside_fusions():
    assert kernels(runs(SCHEDULED, 2)) == {"cuBLAS matmul": 6, "Triton fusion": 2, "my_kernel": 2}
