"""Models that call cuDNN's attention, under the plans that one GPU cannot run."""

import cudnn_stand_in
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import by_path, plain_loop, plan_for

import meshwright as mw

ROWS, LENGTH, WIDTH, HEADS = 6, 4, 32, 4


@pytest.fixture(autouse=True)
def cudnn(monkeypatch):
    cudnn_stand_in.install(monkeypatch)


def init():
    weights = np.random.default_rng(0).standard_normal((2, 4, WIDTH, WIDTH), np.float32)
    return [dict(zip("qkvo", jnp.asarray(layer / WIDTH**0.5), strict=True)) for layer in weights]


def task_with(kernel, **options):
    def loss(layers, x):
        for w in layers:
            heads = ((x @ w[name]).reshape(len(x), LENGTH, HEADS, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(
                *(each.astype("bfloat16") for each in heads),
                is_causal=True,
                implementation=kernel,
                **{name: make(x) for name, make in options.items()},
            )
            x = x + mixed.reshape(x.shape) @ w["o"]
        return (x**2).mean()

    batch = np.random.default_rng(1).standard_normal((ROWS, LENGTH, WIDTH), np.float32)
    return mw.Task(init, loss, optax.sgd(1.0), batch)


@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "microbatches": 2},
        {"tensor": 4, "sequence_parallel": True},
        {"data": 2, "tensor": 2, "stages": 2, "microbatches": 3},
        {"data": 2, "tensor": 2, "shard": "weights", "regather": True, "remat": "full"},
    ],
    ids=str,
)
def test_a_plan_with_the_kernel_trains_as_one_device_without_it(pins):
    task = task_with("cudnn")
    trainer = mw.Trainer(task, plan_for(task, **pins))
    trainer.step(task.batch)
    before, found = by_path(init()), by_path(trainer.model())
    for path, expected in plain_loop(task_with("xla"), [task.batch])[1].items():
        moved = np.linalg.norm(expected - before[path])
        assert np.linalg.norm(found[path] - expected) < 0.02 * moved, path


def test_each_device_runs_the_kernel_on_its_own_rows_and_heads(compiled_step):
    task = task_with("cudnn")
    plan = plan_for(task, data=2, tensor=2, shard="weights", regather=True)
    text = compiled_step(task, plan, optimised=False)
    scores = f"x{LENGTH}x{LENGTH}xf32"
    assert f"<{ROWS // 2}x{HEADS // 2}{scores}" in text
    assert f"<{ROWS}x{HEADS}{scores}" not in text


def test_the_kernel_keeps_rows_apart():
    assert not plan_for(task_with("cudnn"), microbatches=2).notes


def test_a_bias_for_each_row_keeps_the_batch_whole():
    task = task_with("cudnn", bias=lambda x: x[:, None, :, :LENGTH].astype("bfloat16"))
    assert "The rows interact" in mw.plan(task, mw.Cluster("h100", 1)).notes[0]
