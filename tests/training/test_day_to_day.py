"""`trainable`, `optimizer=None`, `predict`, warm starts, `aux` in the logs, and stopping early."""

import dataclasses
import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import by_path, close, plan_for
from toys import language_task, tokens

import meshwright as mw

BATCH = {"x": np.arange(8, dtype="float32").reshape(4, 2)}


def loss(model, batch):
    y = batch["x"] @ model["body"] @ model["head"]
    return jnp.square(y).mean(), {"top": y.max(), "loss": y.min(), "rows_": y, "in": {"n": 3}}


def small(body=0.1, width=2, optimizer=None, **options):
    def init():
        return {"body": jnp.full((2, 3), body), "head": jnp.full((3, width), 0.2)}

    return mw.Task(init, loss, optimizer or optax.adam(0.01), BATCH, **options)


def trainer_of(task):
    return mw.Trainer(task, mw.Plan())


def test_trainable_freezes_the_rest():
    trainer = trainer_of(small(trainable="head"))
    trainer.step(BATCH)
    assert (trainer.model()["body"] == np.float32(0.1)).all()
    assert (trainer.model()["head"] < 0.2).all()
    assert not any("body" in path for path in trainer.slots)


@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "tensor": 2, "microbatches": 2},
        {"data": 2, "stages": 2, "microbatches": 2, "shard": "weights", "regather": True},
    ],
)
def test_a_task_without_an_optimizer_evaluates_and_predicts(pins):
    task, batch = dataclasses.replace(language_task(), optimizer=None), tokens(7)
    trainer, model = mw.Trainer(task, plan_for(task, **pins)), task.init()
    model.eval()
    close(trainer.evaluate(batch).loss, task.loss(model, batch)[0])
    found = trainer.predict(lambda m, b: {"logits": m(b["ids"])}, {"ids": batch["ids"]})
    close(found["logits"], model(batch["ids"]))
    assert not trainer.slots
    assert all(stage["gradients"] == 0 for stage in trainer.plan.estimate.memory)
    with pytest.raises(mw.Error, match="optimizer=None"):
        trainer.step(batch)


def test_a_prediction_may_read_only_the_first_stage():
    task, batch = language_task(), tokens(4)
    trainer = mw.Trainer(task, plan_for(task, stages=2, microbatches=2))
    trainer.step(batch)
    found = trainer.predict(lambda model, batch: model.embed(batch["ids"]), batch)
    close(found, by_path(trainer.model())["embed/embedding"][batch["ids"]])


def test_a_warm_start_takes_those_variables_and_nothing_else(tmp_path):
    first = trainer_of(small())
    first.fit([BATCH] * 2, checkpoints=tmp_path, progress=False)
    second = trainer_of(small(width=5, optimizer=optax.sgd(0.1)))
    with pytest.raises(mw.Error, match=r"'head' is float32\[3, 2\] there, and float32\[3, 5\]"):
        second.restore(tmp_path, only=".*")
    second.restore(tmp_path, only="body")
    np.testing.assert_array_equal(second.model()["body"], first.model()["body"])
    assert (second.steps, float(second.model()["head"].max())) == (0, np.float32(0.2))


def test_the_scalars_of_aux_reach_every_log(tmp_path, capsys):
    logged, file = [], tmp_path / "metrics.jsonl"
    options = {"log": logged.append, "metrics": file, "tensorboard": tmp_path / "board"}
    trainer = trainer_of(small())
    history = trainer.fit([BATCH] * 2, 2, eval_batches=[BATCH], **options)
    assert history == logged == [json.loads(line) for line in file.read_text().splitlines()]
    assert history[0]["top"] == pytest.approx(13 * 0.06)
    assert (history[0]["aux/loss"], history[0]["in/n"]) == (pytest.approx(0.06), 3)
    assert history[1]["eval_top"] == float(trainer.evaluate(BATCH).aux["top"])
    assert "rows_" not in history[0]
    assert "top 0.78" in capsys.readouterr().err
    assert b"eval_top" in next((tmp_path / "board").iterdir()).read_bytes()


@pytest.mark.filterwarnings("error")
def test_on_step_ends_a_run_which_is_saved_and_goes_on(tmp_path):
    batches = [{"x": BATCH["x"] + n} for n in range(5)]
    options = {"checkpoints": tmp_path, "eval_batches": [BATCH], "progress": False}
    first = trainer_of(small()).fit(batches, 5, on_step=lambda n, r: n == 2, **options)
    assert [(x["step"], "eval_loss" in x) for x in first] == [(1, False), (2, True)]
    rest = trainer_of(small()).fit(batches, 5, on_step=lambda n, r: r, **options)
    whole = trainer_of(small()).fit(batches, progress=False)
    assert [x["loss"] for x in first + rest] == [x["loss"] for x in whole]


def copies(folder):
    return sorted(folder.glob("frozen-*"))


def test_frozen_weights_are_written_once_and_outlast_pruning(tmp_path):
    options = {"checkpoints": tmp_path, "save_every": 1, "keep": 1, "progress": False}
    trainer_of(small(frozen="body")).fit([BATCH] * 3, **options)
    (copy,) = copies(tmp_path)
    resumed = trainer_of(small(frozen="body"))
    resumed.fit([BATCH] * 5, 5, **options)
    assert (copies(tmp_path), resumed.steps) == ([copy], 5)

    resumed.assign({"body": np.ones((2, 3))})
    resumed.save(tmp_path, keep=2)
    assert len(copies(tmp_path)) == 2
    resumed.save(tmp_path, keep=1)
    assert not copy.exists()
    other = trainer_of(small(body=0.5, frozen="body"))
    other.restore(tmp_path)
    assert (other.model()["body"] == 1).all()

    largest = max(filter(lambda x: x.is_file(), copies(tmp_path)[0].glob("arrays/**/*")))
    largest.write_bytes(b"x" + largest.read_bytes()[1:])
    with pytest.raises(mw.Error, match=r"of its frozen weights.*checksum"):
        other.restore(tmp_path)


def test_adapters_do_not_resume_on_another_base_model(tmp_path):
    def adapted(value):
        arrays = {"body": np.full((2, 3), value, "float32"), "head": np.ones((3, 2), "float32")}
        return trainer_of(mw.lora(dataclasses.replace(small(), init=lambda: arrays), 1))

    adapted(0.1).fit([BATCH], checkpoints=tmp_path, progress=False)
    with pytest.raises(mw.Error, match="started from other weights"):
        adapted(0.2).fit([BATCH] * 2, 2, tmp_path, progress=False)


def test_a_warm_start_from_adapters_loses_none_of_their_training(tmp_path):
    first = trainer_of(mw.lora(small(), 1, alpha=4))
    first.fit([BATCH] * 2, checkpoints=tmp_path, progress=False)
    second = mw.Trainer(small(), plan_for(small(), data=2, shard="weights"))
    second.restore(tmp_path, only=".*")
    close(second.evaluate(BATCH).loss, first.evaluate(BATCH).loss)
    with pytest.raises(mw.Error, match="alpha=4"):
        trainer_of(mw.lora(small(), 1)).restore(tmp_path, only=".*lora.*")


@pytest.mark.parametrize("on_mesh", [False, True])
def test_data_that_run_on_the_mesh_are_read_and_placed_by_the_main_thread(on_mesh, monkeypatch):
    trainer, threads = trainer_of(small()), set()
    place = type(trainer._job.engine).place

    def noting(*given):
        threads.add(threading.current_thread())
        return place(*given)

    def batches():
        everywhere = jax.NamedSharding(mw.mesh(), jax.P())
        for _ in range(4):
            threads.add(threading.current_thread())
            yield jax.device_put(BATCH, everywhere) if on_mesh else BATCH

    monkeypatch.setattr(type(trainer._job.engine), "place", noting)
    trainer.fit(batches(), progress=False)
    assert (threads == {threading.current_thread()}) == on_mesh


def test_a_frozen_weight_may_be_float8():
    def init():
        return {"w": np.ones(4, "float32"), "q": np.full(4, 2, jax.numpy.float8_e4m3fn)}

    def loss(model, x):
        return (x * model["w"] * model["q"].astype("float32")).mean()

    batch = np.ones((8, 4), "float32")
    trainer = mw.Trainer(mw.Task(init, loss, optax.sgd(1.0), batch, trainable="w"))
    trainer.step(batch)
    close(trainer.model()["w"], np.full(4, 0.5))
