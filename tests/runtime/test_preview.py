import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshwright as mw
from meshwright.runtime.check.collectives import Collective, collectives
from meshwright.runtime.check.preview import Traffic, compile_step

MESH = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor"))


@pytest.mark.parametrize("axes", [("data",), ("tensor",), ("data", "tensor")])
def test_collectives_are_found_with_their_axis_and_counted_for_each_trip(axes):
    def looped(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: jax.lax.psum(jnp.sin(y), axes), x)

    written = jax.shard_map(looped, mesh=MESH, in_specs=P(), out_specs=P(), check_vma=False)
    derived = jax.jit(lambda x: x, out_shardings=NamedSharding(MESH, P()))
    split = jax.ShapeDtypeStruct((8,), "int8", sharding=NamedSharding(MESH, P(axes)))
    texts = (
        jax.jit(written).lower(np.zeros(3, "float32")).compile().as_text(),
        derived.lower(split).compile().as_text(),
    )
    assert [collectives(text, tensor=2) for text in texts] == [
        {Collective("all-reduce", ", ".join(axes), 12): 5},
        {Collective("all-gather", ", ".join(axes), 8): 1},
    ]


def test_a_pipeline_of_a_terabyte_compiles_and_its_traffic_is_that_of_the_mathematics():
    width, hidden, rows = 2**16, 2**20, 6
    shapes = {"up": (width, hidden), "down": (hidden, width)}

    def loss(model, batch):
        for layer in model:
            batch = jnp.tanh(batch @ layer["up"]) @ layer["down"]
        return jnp.square(batch).sum()

    def init():
        return [{name: jnp.zeros(shape) for name, shape in shapes.items()} for _ in range(2)]

    task = mw.Task(init, loss, optax.sgd(0.1), mw.Spec((rows, width)))
    layouts = {".*/up": P(None, "tensor"), ".*/down": P("tensor", None)}
    plan = mw.Plan(tensor=2, stages=2, microbatches=3, cuts=["1"], layouts=layouts)
    stream = rows * width * 4
    assert {each for each in compile_step(task, plan) if each.part.startswith("piece")} == {
        Traffic("piece 0 forward", "all-reduce", "tensor", 3, stream),
        Traffic("piece 0 forward", "send", "stages", 3, stream // 2),
        Traffic("piece 1 forward", "all-gather", "tensor", 3, stream),
        Traffic("piece 1 forward", "all-reduce", "tensor", 3, stream),
        Traffic("piece 1 backward", "all-reduce", "tensor", 3, stream),
        Traffic("piece 1 backward", "send", "stages", 3, stream // 2),
        Traffic("piece 0 backward", "all-gather", "tensor", 3, stream),
    }
