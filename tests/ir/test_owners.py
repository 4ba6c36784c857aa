"""Which layer owns an operation, as the costs by layer show it."""

import jax.numpy as jnp
import pytest
from flax import nnx

import meshwright as mw
from meshwright import Spec, nn


def flops_by_layer(init, **options):
    cost = mw.analyze(init, Spec((1, 2)), **options)
    return {path: layer.flops for path, layer in cost.layers.items()}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.gate = nn.GLU()
        self.up = nnx.Linear(1, 2, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.up(self.gate(-x)) + x


def apply(layer, x):
    return layer(x)


@pytest.mark.parametrize("transformed", [apply, nnx.jit(apply), nnx.remat(apply)])
def test_copies_that_transforms_make_are_found_again(transformed):
    class Model(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([Block(nnx.Rngs(0)) for _ in range(2)])

        def __call__(self, x):
            for block in self.blocks:
                x = transformed(block, x) * 2
            return x

    block = {"(own)": 4, "gate": 2, "up": 4}
    expected = {f"blocks/{i}/{name}": flops for i in (0, 1) for name, flops in block.items()}
    assert flops_by_layer(Model) == {**expected, "(own)": 4}


def test_the_layers_of_a_stack_get_their_share():
    found = flops_by_layer(lambda: nn.Repeat(Block, 5, rngs=nnx.Rngs(0)))
    assert found == {"layers/(own)": 20, "layers/gate": 10, "layers/up": 20}


def test_a_shared_layer_is_listed_once():
    def init():
        return nn.Sequential(*[nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))] * 3)

    assert flops_by_layer(init) == {"layers/0": 24}


def test_a_pytree_is_divided_by_the_variables_that_are_read():
    def init():
        block = {"up": {"w": jnp.ones((2, 3))}, "down": {"w": jnp.ones((3, 2))}}
        return {"blocks": [block], "head": jnp.ones((2, 1))}

    def call(model, x):
        (block,) = model["blocks"]
        return (x + jnp.tanh(x @ block["up"]["w"]) @ block["down"]["w"]) @ model["head"]

    expected = {"blocks/0/up": 12, "blocks/0/(own)": 3, "blocks/0/down": 12, "(own)": 2, "head": 4}
    assert flops_by_layer(init, call=call) == expected
