"""Convolutions of every kind equal one device, also where XLA divides the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, plan_for
from tensor_models import function_task, signals

import meshwright as mw

pytestmark = pytest.mark.timeout(300)

NUMBERS = ("NWC", "WIO", "NWC")


def convolve(x, kernel, stride=1, padding="SAME", **options):
    return lax.conv_general_dilated(
        x, kernel, (stride,), padding, dimension_numbers=NUMBERS, **options
    )


def depthwise(x, kernel):
    return convolve(x, kernel, feature_group_count=x.shape[-1])


def centred(y):
    """With this the rows interact, so no replica runs by itself."""
    return y - y.mean(0)


def with_its_own_rule(x, kernel):
    fn = jax.custom_vjp(depthwise)
    fn.defvjp(
        lambda *args: (depthwise(*args), args), lambda args, g: jax.vjp(depthwise, *args)[1](g)
    )
    return fn(x, kernel)


def in_a_scan(x, kernel):
    return lax.scan(lambda x, _: (jnp.tanh(depthwise(x, kernel)), None), x, length=2)[0]


@pytest.mark.parametrize(
    "call", [depthwise, jax.checkpoint(depthwise), in_a_scan, with_its_own_rule]
)
def test_a_depthwise_kernel_gets_its_gradient_once(call):
    task = function_task(lambda w, x: centred(call(x, w["k"])), signals(8, (8, 6)), k=(8, 1, 6))
    assert_matches(task, [task.batch], data=2, tensor=2, layouts={"k": P()})


def test_a_kernel_that_is_sharded_along_its_window():
    task = function_task(lambda w, x: convolve(x, w["k"]), signals(2, (8, 4)), k=(8, 4, 8))
    pins = {"shard": "weights", "regather": True, "layouts": {"k": P()}}
    assert_matches(task, [task.batch], data=2, tensor=2, **pins)


def test_a_depthwise_convolution_in_bfloat16():
    example = function_task(
        lambda w, x: centred(depthwise(x, w["k"])), signals(8, (8, 6)), k=(8, 1, 6)
    )
    task = mw.Task(
        example.init, example.loss, optax.sgd(0.1), example.batch, compute_dtype="bfloat16"
    )
    assert mw.verify(task, plan_for(task, data=2, tensor=2))


# Each kind's options, and the input channels of its kernel, out of 4.
KINDS = {
    "dense": ({}, 4),
    "depthwise": ({"feature_group_count": 4}, 1),
    "grouped": ({"feature_group_count": 2, "stride": 2}, 2),
    "transposed": ({"lhs_dilation": (2,), "padding": [(2, 2)], "feature_group_count": 2}, 2),
    "dilated": ({"rhs_dilation": (2,), "feature_group_count": 4}, 1),
    "grouped by batch": ({"batch_group_count": 2}, 4),
}
PLANS = [
    {"data": 2, "tensor": 2},
    {"data": 2, "tensor": 2, "shard": "weights", "regather": True, "remat": "full"},
    {"data": 2, "tensor": 2, "stages": 2, "schedule": "zero-bubble"},
    {"data": 2, "tensor": 4, "sequence_parallel": True, "shard": "optimizer"},
    {"data": 4, "shard": "weights", "regather": True},
]


@pytest.mark.parametrize("seed", range(12))
def test_any_convolutions_under_any_plan_equal_one_device(seed):
    rng = np.random.default_rng(seed)
    kinds = [list(KINDS.values())[i] for i in (seed % len(KINDS), rng.integers(len(KINDS) - 1))]
    finish = centred if rng.random() < 0.7 else jnp.sin

    def fn(w, x):
        for name, (options, _) in zip("ab", kinds, strict=True):
            x = jnp.tanh(convolve(x, w[name], **options))
        return finish(x)

    shapes = {
        name: (rng.integers(3, 5), inner, 4) for name, (_, inner) in zip("ab", kinds, strict=True)
    }
    task = function_task(fn, signals(rng.choice([2, 6, 8]), (8, 4)), **shapes)
    assert_matches(task, [task.batch], **PLANS[seed % len(PLANS)])


@pytest.mark.parametrize("stages", [1, 2])
def test_a_penalty_that_convolves_a_sharded_kernel_with_itself(stages):
    def loss(w, batch):
        overlaps = convolve(w["k"].transpose(2, 0, 1), w["k"])
        return example.loss(w, batch) + jnp.square(overlaps).mean()

    example = function_task(
        lambda w, x: convolve(x, w["k"]) @ w["v"], signals(2, (8, 4)), k=(8, 4, 8), v=(8, 4)
    )
    task = mw.Task(example.init, loss, optax.sgd(0.1), example.batch)
    pins = {"shard": "weights", "layouts": {"k": P(), "v": P()}}
    assert_matches(task, [task.batch], data=2, tensor=2, stages=stages, **pins)
