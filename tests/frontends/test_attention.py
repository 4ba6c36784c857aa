"""A model's graph is the same whichever attention kernel it asks for, on any machine."""

import functools
import inspect
import threading
import types

import cudnn_stand_in
import flax.linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from jax.nn import dot_product_attention
from oracle import plan_for

import meshwright as mw
from meshwright.frontends.attention import plain_attention
from meshwright.task import traced

X = np.random.default_rng(0).standard_normal((2, 5, 4, 8), np.float32)
OPTIONS = {
    "causal": {"is_causal": True},
    "window": {"local_window_size": (2, 1), "scale": 0.3},
    "mask and bias": {"mask": np.tri(5, dtype=bool), "bias": X[:, :, 0, :5][:, None]},
    "lengths": {"query_seq_lengths": np.int32([5, 3]), "key_value_seq_lengths": np.int32([2, 4])},
}


def init():
    return {"w": jnp.linspace(0.5, 1.5, 8)}


def task_with(attend):
    def loss(model, x):
        return jnp.sin(attend(x * model["w"], x[:, :, :2], x[:, :, 2:])).mean()

    return mw.Task(init, loss, optax.sgd(1.0), X)


def operations(task):
    found = traced(task)
    return list(map(repr, found.loss_graph(found.example, True).graph.walk()))


def asking(kernel, **options):
    return functools.partial(dot_product_attention, implementation=kernel, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_asking_for_cudnn_gives_the_plain_graph(name):
    cudnn, xla = (task_with(asking(kernel, **OPTIONS[name])) for kernel in ("cudnn", "xla"))
    assert operations(cudnn) == operations(xla)


def test_such_a_model_is_analysed_and_verified():
    def flops(kernel):
        return mw.analyze(init, X, call=task_with(asking(kernel)).loss).matmul_flops

    assert flops("cudnn") == flops("xla") > 0
    task = task_with(asking("cudnn", is_causal=True))
    assert mw.verify(task, plan_for(task, data=2), X)


def test_the_users_own_calls_keep_their_kernel_before_and_after(monkeypatch):
    cudnn_stand_in.install(monkeypatch)
    attend, x = jax.jit(asking("cudnn")), X.astype("bfloat16")

    def uses_cudnn():
        return "dot_product_attention_fwd" in str(attend.trace(x, x, x).jaxpr)

    code, found = dot_product_attention.__code__, [uses_cudnn()]
    with plain_attention():
        found.append(uses_cudnn())
        jax.clear_caches()
        other = threading.Thread(target=lambda: found.append(uses_cudnn()))
        other.start()
        other.join()
        assert "is_causal" in inspect.signature(dot_product_attention).parameters
    assert [*found, uses_cudnn()] == [True, False, True, True]
    assert dot_product_attention.__code__ is code


def test_an_operation_keeps_the_line_of_the_users_call():
    task = traced(task_with(asking("cudnn")))
    ops = task.loss_graph(task.example, True).graph.ops
    assert all("test_attention.py" in op.line for op in ops if op.name == "dot_general")


def test_linen_may_call_it_in_init():
    def attention_fn(query, key, value):
        return dot_product_attention(query, key, value, implementation="cudnn")

    layer = flax.linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
    task = mw.Task(
        lambda key: layer.init(key, X[0]), lambda v, x: layer.apply(v, x).mean(), optax.sgd(1), X[0]
    )
    assert any(" = exp" in op for op in operations(task))


@pytest.mark.parametrize("flash", [None, True])
def test_keras_does_not_choose_by_the_device(flash, monkeypatch):
    def task(flash):
        return mw.Task(
            lambda: keras.layers.MultiHeadAttention(2, 8, flash_attention=flash),
            lambda layer, x: layer(x, x).mean(),
            optax.sgd(1.0),
            mw.Spec((2, 128, 8)),
        )

    expected = operations(task(False))
    tpus = types.SimpleNamespace(**vars(jax) | {"devices": lambda: [tpus], "platform": "tpu"})
    monkeypatch.setattr("keras.src.backend.jax.ops.nn.jax", tpus)
    assert operations(task(flash)) == expected
