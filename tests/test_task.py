"""Every argument of a task, and the input that it refuses."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, by_path, close, plan_for
from toys import Language, language_task, linear, linear_task, points, squared_error, tokens

import meshwright as mw

SGD = optax.sgd(0.1)


def test_the_example_may_be_shapes():
    example = {name: mw.Spec(x.shape, x.dtype) for name, x in points(8).items()}
    assert_matches(mw.Task(linear, squared_error, SGD, example), [points(6)], data=2)


def test_init_gets_the_seeds_key_and_is_traced_once():
    calls = []

    def init(key):
        calls.append(key)
        return {**linear(), "w": jax.random.normal(key, (4, 3))}

    task = mw.Task(init, squared_error, SGD, points(8), seed=5)
    for data in (1, 4):
        trainer = mw.Trainer(task, plan_for(task, data=data, shard="weights"))
        close(trainer.variables["w"], jax.random.normal(jax.random.key(5), (4, 3)))
    assert len(calls) == 1


def test_frozen_weights_keep_their_value_and_have_no_slots():
    task = linear_task(optimizer=optax.sgd(0.1, momentum=0.9), frozen=["b"])
    trainer = mw.Trainer(task, plan_for(task, data=2))
    gradient = jax.grad(squared_error)(linear(), points(8))["w"]
    close(trainer.step(points(8)).grad_norm, jnp.linalg.norm(gradient))
    close(trainer.variables["w"], linear()["w"] - 0.1 * gradient)
    assert (trainer.variables["b"] == linear()["b"]).all()
    assert list(trainer.slots) == ["0/trace/w"]


@pytest.mark.parametrize("stages", [1, 2])
def test_rows_on_another_axis_with_shared_leaves(stages):
    def loss(p, b):
        out = jnp.einsum("tri,io->tro", b["x"], p["w"]) * b["table"] + p["b"]
        return (out**2).mean() * b["scale"], out

    x = np.random.default_rng(0).normal(size=(2, 7, 4)).astype(np.float32)
    batch = {"x": x, "table": np.float32([1, 2, 3]), "scale": 0.5, "none": None}
    task = mw.Task(linear, loss, SGD, batch, row_axis=1, shared="table")
    assert_matches(task, [batch], data=2, microbatches=3, stages=stages)


def test_compute_dtype_is_for_the_matmuls_and_not_for_the_state(compiled_step):
    def loss(model, batch):
        logits = model(batch["ids"])
        return jnp.square(logits.astype(jnp.float32)).mean(), logits

    task = mw.Task(Language, loss, optax.adam(0.1), tokens(8), compute_dtype="bfloat16")
    plan = plan_for(task, data=2, microbatches=2)
    trainer = mw.Trainer(task, plan)
    result = trainer.step(tokens(8))
    matmuls = [x for x in compiled_step(task, plan, False).splitlines() if "dot_general" in x]
    assert matmuls
    assert not [line for line in matmuls if "xf32>" in line]
    assert result.aux.dtype == jnp.bfloat16
    assert float(result.loss) == pytest.approx(float(loss(Language(), tokens(8))[0]), rel=2e-2)
    assert {str(x.dtype) for x in trainer.variables.values()} == {"float32"}
    assert {str(x.dtype) for x in trainer.slots.values()} == {"float32", "int32"}


def test_loaded_weights_are_neither_changed_nor_compiled_in(tmp_path):
    np.save(tmp_path / "w.npy", np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64))
    mapped, held = np.load(tmp_path / "w.npy", mmap_mode="r"), jnp.ones(64)

    def init():
        return {"w": mapped, "turned": jax.jit(lambda: jnp.asarray(mapped).T * 2)(), "b": held}

    def loss(p, x):
        return jnp.tanh((x @ p["w"] + p["b"]) @ p["turned"] / 999).mean()

    batch = np.float32(np.random.default_rng(0).normal(size=(4, 64)))
    trainer = assert_matches(mw.Task(init, loss, SGD, batch), [batch] * 2, data=4, shard="weights")
    assert trainer.variables["turned"].addressable_shards[0].data.shape == (16, 64)
    assert (held == 1).all()


def test_a_model_that_is_already_built_stays_as_it_was():
    model = Language()
    before = by_path(model)
    task = mw.Task(lambda: model, language_task().loss, SGD, tokens(8))
    mw.Trainer(task, plan_for(task, data=2)).step(tokens(8))
    jax.tree.map(np.testing.assert_array_equal, by_path(model), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear_task(frozen="bb"), "'bb' in frozen matches nothing.*'b'"),
        (lambda: linear_task(frozen="*"), "not a regular expression"),
        (lambda: linear_task(frozen=".*"), "nothing to train"),
        (lambda: linear_task(shared="z"), "'z' in shared matches nothing"),
        (lambda: linear_task(row_axis=1), "'label' has the shape .8,., so no rows on axis 1"),
        (lambda: linear_task(compute_dtype="int8"), "no floating-point type"),
        (lambda: linear_task(lambda p, b: b["x"] @ p["w"]), r"scalar.*\(8, 3\)"),
        (lambda: linear_task(lambda p, b: {"loss": 1.0}), "scalar, and it is a dict"),
        (lambda: linear_task(lambda p, b: b["label"].sum()), "int32, which has no gradient"),
        (lambda: linear_task(lambda p, b: p["w"].sum() * float(b["x"][0, 0])), "cannot be traced"),
        (lambda: mw.Task(lambda: None, squared_error, SGD, points(2)), "init returned None"),
        (lambda: mw.Task(linear, squared_error, SGD, mw.Spec(("b", 4))), "needs numbers"),
        (lambda: mw.Task(linear, squared_error, SGD, {}), "batch is empty"),
    ],
)
def test_a_bad_task_is_refused(make, message):
    with pytest.raises(mw.Error, match=message):
        plan_for(make())


def test_changing_an_nnx_object_from_outside_is_explained():
    rngs = nnx.Rngs(0)
    task = mw.Task(lambda: nnx.Linear(4, 3, rngs=rngs), squared_error, SGD, points(2))
    with pytest.raises(mw.Error, match="made outside it"):
        plan_for(task)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mw.Task(linear(), squared_error, SGD, points(2)),
        lambda: mw.Task(Language(), squared_error, SGD, points(2)),
        lambda: mw.Task(linear, lambda p: 0.0, SGD, points(2)),
        lambda: mw.Task(linear, squared_error, optax.sgd, points(2)),
        lambda: mw.Task(linear, squared_error, SGD, {"x": np.array(["a"])}),
        lambda: linear_task(seed=1.5),
        lambda: linear_task(frozen=[1]),
        lambda: mw.plan(linear_task(), "h100"),
        lambda: mw.plan(linear_task(), data="8"),
        lambda: mw.plan(linear_task(), layouts={"w": "tensor"}),
        lambda: mw.plan(linear_task(), layouts=[P()]),
        lambda: mw.Trainer(linear),
        lambda: mw.Trainer(linear_task(), {"data": 8}),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(make):
    with pytest.raises(TypeError, match=r"must|holds"):
        make()


def test_importing_the_package_loads_nothing_else():
    code = "import sys, meshwright; assert not {'jax', 'flax', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
