"""What one GPU can run, against the plain loop in full float32."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import by_path, host, plain_loop, plan_for

import meshwright as mw
from meshwright.models.presets import next_token_loss

ROWS, LENGTH, VOCABULARY, STEPS = 8, 64, 96, 3
SIZES = {"vocabulary": VOCABULARY, "context": LENGTH, "width": 64, "heads": 4, "layers": 2}
CONFIGS = {
    "GPT2": mw.models.GPT2Config(**SIZES),
    "GPT2 with dropout": mw.models.GPT2Config(**SIZES, dropout=0.2, attention_dropout=0),
    "Llama": mw.models.LlamaConfig(**SIZES, mlp_width=128, key_heads=2),
    "ResNet": mw.models.ResNetConfig(
        classes=VOCABULARY, stem_width=16, widths=(16, 32), depths=(1, 1), bottleneck=False
    ),
}
# Relative errors, as `mw.verify` allows them.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}

each_type = pytest.mark.parametrize("dtype", TOLERANCES)


def masked_loss(model, batch):
    """A mean that the mean of the micro-batches' means does not give."""
    logits = model(batch["inputs"]).astype("float32")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def batches(name):
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        ids = np.int32(random.zipf(1.3, (ROWS, LENGTH + 1)) % VOCABULARY)
        if name == "ResNet":
            images = 1 + random.standard_normal((ROWS, 32, 32, 3), np.float32)
            yield {"inputs": images, "targets": ids[:, 0]}
        else:
            mask = np.arange(LENGTH) < random.integers(1, LENGTH, (ROWS, 1))
            yield {"inputs": ids[:, :-1], "targets": ids[:, 1:], "mask": mask}


@functools.cache
def task_of(name, dtype="float32", loss=masked_loss):
    def init():
        return getattr(mw.models, name.split()[0])(CONFIGS[name], rngs=nnx.Rngs(0))

    optimizer = optax.sgd(0.02, momentum=0.9)
    options = {} if dtype == "float32" else {"compute_dtype": dtype}
    return mw.Task(init, loss, optimizer, next(batches(name)), **options)


@functools.cache
def expected(name, loss=masked_loss, microbatches=1, steps=STEPS):
    """The plain loop's losses, and its arrays before and after."""
    task = task_of(name, loss=loss)
    with jax.default_matmul_precision("highest"):
        results, after = plain_loop(task, list(batches(name))[:steps], microbatches)
    return [float(loss) for loss, _, _ in results], by_path(task.init()), after


@pytest.fixture
def precision(dtype):
    """TensorFloat-32 would hide an error of a thousandth."""
    with jax.default_matmul_precision("highest" if dtype == "float32" else None):
        yield


def assert_trained(trainer, losses, reference, tolerance, only=""):
    """Compare how far each array has moved, which shows a gradient of the wrong scale."""
    plain_losses, before, after = reference
    np.testing.assert_allclose(losses, plain_losses, rtol=tolerance / 10)
    found = by_path(trainer.model())
    paths = [path for path in after if after[path].dtype.kind == "f" and path.endswith(only)]
    moved = {path: np.linalg.norm(after[path] - before[path]) for path in paths}
    # A gradient that cancels to nothing, as that of the keys' bias does, is all rounding.
    floor = max(moved.values()) / 100
    errors = {p: np.linalg.norm(found[p] - after[p]) / max(moved[p], floor) for p in paths}
    assert {path: error for path, error in errors.items() if not error < tolerance} == {}


def train(trainer, data):
    return [float(trainer.step(batch).loss) for batch in data]


@each_type
@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("GPT2", {}),
        ("GPT2", {"microbatches": 3, "remat": "selective"}),
        ("Llama", {"microbatches": 2, "remat": "full"}),
        ("Llama", {"microbatches": 2, "chunks": 2, "schedule": "interleaved"}),
    ],
    ids=str,
)
def test_a_plan_trains_as_the_plain_loop(name, pins, dtype, precision):
    task = task_of(name, dtype)
    trainer = mw.Trainer(task, plan_for(task, **pins))
    assert_trained(trainer, train(trainer, batches(name)), expected(name), TOLERANCES[dtype])


@each_type
def test_dropout_draws_as_in_the_plain_loop(dtype, precision):
    name = "GPT2 with dropout"
    task = task_of(name, dtype, next_token_loss)
    trainer = mw.Trainer(task, plan_for(task, microbatches=2, remat="full"))
    reference = expected(name, next_token_loss, microbatches=2)
    assert_trained(trainer, train(trainer, batches(name)), reference, TOLERANCES[dtype])


@each_type
def test_batch_statistics_follow_the_plain_loop(dtype, precision):
    task = task_of("ResNet", dtype, next_token_loss)
    trainer = mw.Trainer(task, plan_for(task))
    losses, reference = train(trainer, [task.batch]), expected("ResNet", next_token_loss, steps=1)
    # In 16 bits rounding flips some ReLUs, so only the forward pass is close to float32's.
    only = ("/mean", "/var") if dtype == "bfloat16" else ""
    assert_trained(trainer, losses, reference, TOLERANCES[dtype], only)


@each_type
def test_fit_goes_on_from_a_checkpoint_under_another_plan(dtype, precision, tmp_path):
    task, data = task_of("GPT2", dtype), list(batches("GPT2"))
    first = mw.Trainer(task, plan_for(task))
    records = first.fit(data, 2, tmp_path / "run", progress=False)
    second = mw.Trainer(task, plan_for(task, microbatches=2))
    records += second.fit(data, STEPS, tmp_path / "run", progress=False)
    losses = [record["loss"] for record in records]
    assert_trained(second, losses, expected("GPT2"), TOLERANCES[dtype])


def test_a_restored_trainer_has_the_same_bits(tmp_path):
    task = task_of("Llama", "bfloat16")
    saved, restored = mw.Trainer(task), mw.Trainer(task)
    saved.step(task.batch)
    saved.save(tmp_path / "run")
    restored.restore(tmp_path / "run")
    for kind in ("variables", "slots"):
        arrays = (dict(getattr(trainer, kind)) for trainer in (saved, restored))
        jax.tree.map(np.testing.assert_array_equal, *arrays)


@each_type
def test_verify_agrees_at_the_default_precision(dtype):
    task = dataclasses.replace(task_of("Llama", dtype))  # Not yet traced at another precision.
    report = mw.verify(task, plan_for(task, microbatches=2))
    assert report, str(report)
    # A plain loop in bfloat16 may itself be 5% off, and then `verify` compares in float32.
    assert dtype == "bfloat16" or not report.notes


def test_a_step_that_is_not_finite_changes_nothing():
    task, data = task_of("Llama", "bfloat16"), list(batches("Llama"))
    trainer = mw.Trainer(task, plan_for(task, microbatches=2, remat="full"))
    losses = train(trainer, data[:1])
    before = jax.tree.map(host, [dict(trainer.variables), dict(trainer.slots)])
    assert np.isnan(trainer.step(data[1] | {"mask": np.zeros_like(data[1]["mask"])}).loss)
    assert trainer.steps == 1
    after = jax.tree.map(host, [dict(trainer.variables), dict(trainer.slots)])
    jax.tree.map(np.testing.assert_array_equal, after, before)
    losses += train(trainer, data[1:])
    assert_trained(trainer, losses, expected("Llama"), TOLERANCES["bfloat16"])


def test_float16_trains_as_the_plain_loop():
    """One step, since a later one may overflow and be skipped."""
    task = task_of("Llama", "float16")
    trainer = mw.Trainer(task, plan_for(task, microbatches=2))
    losses = train(trainer, [task.batch])
    assert_trained(trainer, losses, expected("Llama", steps=1), TOLERANCES["bfloat16"])


def test_a_large_llama_is_planned_with_micro_batches():
    config = mw.models.LlamaConfig(layers=4)
    ids = mw.Spec((1024, config.context), "int32")
    task = mw.Task(
        lambda: mw.models.Llama(config, rngs=nnx.Rngs(0)),
        next_token_loss,
        optax.adamw(3e-4),
        {"inputs": ids, "targets": ids},
        compute_dtype="bfloat16",
    )
    assert mw.plan(task, mw.Cluster("h100", 1)).microbatches > 1


def test_the_measured_speeds_are_those_of_a_gpu():
    cluster = mw.Cluster.local(1)
    assert cluster.memory == jax.devices()[0].memory_stats()["bytes_limit"]
    # Wide bounds: a probe that the compiler removed, or that did not wait, falls outside them.
    assert 1e11 < cluster.speeds.float32_flops < 1e16
    assert 1e11 < cluster.speeds.flops < 1e16
    assert 1e10 < cluster.speeds.memory_bandwidth < 3e13


def test_a_frequent_token_s_gradient_keeps_counting():
    """Added up in bfloat16, 4,096 equal terms would stop at about 256 of them."""
    task = mw.Task(
        lambda: {"table": jax.numpy.ones((4, 128)), "w": jax.numpy.eye(128)},
        lambda model, ids: (model["table"][ids] @ model["w"]).astype("float32").mean(),
        optax.sgd(1.0),
        np.zeros((8, 512), np.int32),
        compute_dtype="bfloat16",
    )
    trainer = mw.Trainer(task, plan_for(task))
    trainer.step(task.batch)
    np.testing.assert_allclose(1 - trainer.model()["table"][0], 1 / 128, rtol=1e-2)
