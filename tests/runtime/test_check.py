"""`mw.check` where it compiles for CPUs. `tests_compile` has the GPUs."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import meshwright as mw
from meshwright.hardware import cuda_plugin

WIDTH = 256


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch):
    monkeypatch.setattr(cuda_plugin, "installed", lambda: False)


def task_with():
    def loss(weight, batch):
        return jnp.square(batch @ weight).mean()

    return mw.Task(lambda: jnp.zeros((WIDTH, WIDTH)), loss, optax.adam(0.1), mw.Spec((16, WIDTH)))


def test_more_devices_than_the_process_has_compile_and_the_result_says_what_to_install():
    task, cluster = task_with(), mw.Cluster("h100", 16)
    plan = mw.plan(task, cluster, data=16, shard="none", microbatches=1)
    check = mw.check(task, plan, cluster)
    assert (check.platform, check.fits, jax.device_count()) == ("cpu", True, 8)
    assert all(isinstance(program, jax.stages.Compiled) for program in check.programs)
    # The weight, its gradient and Adam's moments, and room for the update's temporaries.
    assert 4 <= check.peak_bytes / (4 * WIDTH**2) < 8
    assert check.estimated_bytes == (plan.estimate.peak_bytes,)
    assert {(x.kind, x.axis) for x in check.collectives} == {("all-reduce", "data")}
    assert sum(x.nbytes for x in check.collectives) == pytest.approx(4 * WIDTH**2, abs=16)
    text = " ".join(str(check).split())
    assert "pip install 'meshwright[cuda]'" in text
    assert "but not an accelerator's memory" in text


def test_a_plan_that_does_not_fit_is_said_not_to():
    check = mw.check(task_with(), mw.Plan(), mw.Cluster("tpu-v4", 1, memory=4 * WIDTH**2))
    assert check.fits is False
    assert "The plan does not fit" in " ".join(str(check).split())


def test_without_a_cluster_the_devices_are_those_at_hand_if_they_are_enough():
    task = task_with()
    here, more = mw.check(task, mw.Plan(data=2)), mw.check(task, mw.Plan(data=16))
    assert (here.platform, here.fits, here.notes) == ("cpu", True, ())
    assert (more.platform, more.fits) == ("cpu", None)
    assert "mw.Cluster('h100', 16)" in more.notes[0]


def test_bad_input_is_named():
    with pytest.raises(mw.Error, match="for 4 devices, and the cluster has 2"):
        mw.check(task_with(), mw.Plan(data=4), mw.Cluster("h100", 2))
    other = mw.Task(lambda: jnp.zeros(3), lambda w, x: (x @ w).sum(), optax.sgd(1), mw.Spec((2, 3)))
    with pytest.raises(mw.Error, match="made for another model"):
        mw.check(other, mw.plan(task_with(), mw.Cluster("h100", 1)))
    with pytest.raises(TypeError, match=r"mw\.Cluster, not str"):
        mw.check(task_with(), mw.Plan(), "h100:8")
    with pytest.raises(TypeError, match=r"mw\.Plan, not Cluster"):
        mw.check(task_with(), mw.Cluster("h100", 2))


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
    found = [x for x in mw.check(task, plan).collectives if x.part.startswith("piece")]
    assert {(x.part, x.kind, x.axis, x.calls, x.nbytes) for x in found} == {
        ("piece 0 forward", "all-reduce", "tensor", 3, stream),
        ("piece 0 forward", "send", "stages", 3, stream // 2),
        ("piece 1 forward", "all-gather", "tensor", 3, stream),
        ("piece 1 forward", "all-reduce", "tensor", 3, stream),
        ("piece 1 backward", "all-reduce", "tensor", 3, stream),
        ("piece 1 backward", "send", "stages", 3, stream // 2),
        ("piece 0 backward", "all-gather", "tensor", 3, stream),
    }
