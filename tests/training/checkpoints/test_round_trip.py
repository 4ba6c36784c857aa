import dataclasses
import json
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from oracle import by_path, close, host, plain_loop, plan_for
from toys import language_task, tokens
from training import resumable

import meshwright as mw
from meshwright.training.checkpoints import store

FORMAT_1 = Path(__file__).parent / "format-1"


def losses(trainer, batches):
    return [float(trainer.step(batch).loss) for batch in batches]


def test_a_run_passes_through_every_kind_of_plan(new_trainer, straight, tmp_path):
    plans = [
        {"stages": 2, "data": 2, "shard": "weights", "cuts": ["blocks[1]"]},
        {"stages": 2, "cuts": ["blocks[2]"]},
        {"data": 2, "tensor": 2, "layouts": {"blocks": jax.P(None, None, "tensor")}},
        {"data": 4, "shard": "optimizer"},
        {"stages": 3},
        {},
    ]
    found = []
    for pins in plans:
        trainer = new_trainer(**pins)
        if found:
            trainer.restore(tmp_path)
        assert trainer.steps == len(found)
        found += losses(trainer, map(resumable.batch, [len(found), len(found) + 1]))
        trainer.save(tmp_path)
    close(found, straight(len(found)))


def test_an_nnx_model_keeps_its_random_streams_between_a_pipeline_and_one_stage(tmp_path):
    task = language_task(optimizer=optax.sgd(0.1, momentum=0.9), dropout=0.3, scanned=True)
    batches = [tokens(8, seed) for seed in range(4)]
    expected, arrays = plain_loop(task, batches, 2, weigh=lambda part: part["mask"].sum())
    piped = mw.Trainer(task, plan_for(task, stages=2, microbatches=2))
    split = mw.Trainer(task, plan_for(task, microbatches=2, tensor=2))
    found = losses(piped, batches[:1])
    for source, target, part in [(piped, split, batches[1:3]), (split, piped, batches[3:])]:
        source.save(tmp_path)
        target.restore(tmp_path)
        found += losses(target, part)
    close(found, [loss for loss, _, _ in expected])
    for path, array in by_path(piped.model()).items():
        close(array, arrays[path], path)


def test_every_type_of_array_and_any_path_comes_back_bit_for_bit(tmp_path):
    def init(key):
        noise = jax.random.normal(key, (2, 3))
        odd = {name: noise + i for i, name in enumerate(["a.b", "a", "../é [x]", "0", ""])}
        return {
            "half": noise.astype(jnp.bfloat16),
            "odd": odd,
            "scalar": noise[0, 0],
            "empty": jnp.zeros((0, 3)),
            "flags": noise > 0,
            "large": (noise * 1e8).astype(jnp.int32),
            "keys": jax.random.split(key, 3),
            "mask": jnp.where(noise > 0, 0, -jnp.inf),
        }

    def loss(model, batch):
        return (batch * model["half"].sum() * model["scalar"]).mean()

    first, second = (
        mw.Trainer(task, plan_for(task, data=2))
        for task in (
            mw.Task(init, loss, optax.adam(0.1), np.ones(2), seed=seed, frozen="mask")
            for seed in (0, 1)
        )
    )
    first.step(np.ones(2))
    first.save(tmp_path)
    second.restore(tmp_path)
    for saved, restored in [(first.variables, second.variables), (first.slots, second.slots)]:
        for path, array in saved.items():
            assert (restored[path].dtype, restored[path].shape) == (array.dtype, array.shape)
            assert host(restored[path]).tobytes() == host(array).tobytes(), path


@pytest.mark.parametrize("name", ["a run [1]*", "50% é", "a%20b", "lr=1:x#y?z|w", "d/e.f"])
def test_a_folder_may_have_any_name(new_trainer, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    trainer = new_trainer()
    trainer.save(name)
    assert len(list(tmp_path.iterdir())) == 1
    trainer.restore(tmp_path / name)
    (tmp_path / name).rename("moved")
    trainer.restore("moved")


def test_the_run_keeps_its_seed(new_trainer, straight, tmp_path):
    first, second = new_trainer(), new_trainer(resumable.task(seed=5))
    first.step(resumable.batch(0))
    first.save(tmp_path)
    second.step(resumable.batch(7))
    second.restore(tmp_path)
    close(losses(second, [resumable.batch(1)]), straight(2)[1:])


def test_the_run_keeps_its_microbatches_unless_they_are_pinned(
    task, new_trainer, straight, tmp_path
):
    first = new_trainer()
    first.step(resumable.batch(0))
    first.save(tmp_path)
    one = mw.Cluster.local(1)
    free = mw.Trainer(task, mw.plan(task, one))
    assert free.plan.microbatches != resumable.MICROBATCHES
    free.restore(tmp_path)
    assert free.plan.microbatches == resumable.MICROBATCHES
    assert "checkpoint's microbatches=2" in " ".join(str(free.plan).split())
    close(losses(free, [resumable.batch(1)]), straight(2)[1:])
    piped = mw.Trainer(task, mw.plan(task, mw.Cluster.local(3), stages=3))
    piped.restore(tmp_path)
    close(losses(piped, [resumable.batch(1)]), straight(2)[1:])
    pinned = [mw.plan(task, one, microbatches=4), mw.plan(task, one, microbatch_size=2)]
    for plan in [*pinned, mw.Plan(microbatches=4)]:
        trainer = mw.Trainer(task, plan)
        trainer.restore(tmp_path)
        assert trainer.plan.microbatches == 4


@pytest.mark.filterwarnings("ignore:The rows interact")
@pytest.mark.parametrize("interacts", [True, False])
def test_the_notes_describe_the_kept_microbatches(interacts, tmp_path):
    def loss(model, x, key):
        y = (x * jax.random.bernoulli(key, 0.5, x.shape)) @ model["w"]
        return ((y - y.mean(0) if interacts else y) ** 2).mean()

    task = mw.Task(lambda: {"w": np.eye(2, dtype="f4")}, loss, optax.sgd(0.1), mw.Spec((4, 2)))
    task = dataclasses.replace(task, exact=False)
    mw.Trainer(task, mw.Plan(microbatches=2)).save(tmp_path)
    trainer = mw.Trainer(task, mw.plan(task, mw.Cluster.local(1)))
    assert "stays whole" in " ".join(trainer.plan.notes)
    trainer.restore(tmp_path)
    notes = " ".join(trainer.plan.notes)
    assert "stays whole" not in notes
    assert ("they are averaged" in notes) == interacts


def test_plain_orbax_reads_a_cut_stack_as_one_array(new_trainer, tmp_path):
    trainer = new_trainer(stages=2, data=2, shard="weights")
    trainer.save(tmp_path)
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "000001-step-0" / "arrays")
    jax.tree.map(np.testing.assert_array_equal, tree["variables"], trainer.model())
    record = json.loads((tmp_path / "000001-step-0" / "checkpoint.json").read_text())
    assert (record["format_version"], record["plan"]["stages"]) == (2, 2)


def wide_task():
    def loss(model, batch):
        return (batch @ model["w"] @ model["w"].T).mean()

    def init(key):
        return {"w": jax.random.normal(key, (1024, 1024))}

    return mw.Task(init, loss, optax.sgd(0.1), np.ones((8, 1024), np.float32))


def test_a_replicated_weight_is_written_once_and_read_in_shards(tmp_path, monkeypatch):
    task = wide_task()
    whole = mw.Trainer(task, plan_for(task, data=8))
    whole.save(tmp_path)
    assert 1 < sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()) / 2**22 < 1.02

    split, read, blocks = mw.Trainer(task, plan_for(task, data=8, shard="weights")), store.read, {}
    monkeypatch.setattr(store, "read", lambda *given: blocks.update(read(*given)) or blocks)
    split.restore(tmp_path)
    assert [block.nbytes for block in blocks["variables", "w"].values()] == [2**19] * 8
    assert [shard.data.nbytes for shard in split.variables["w"].addressable_shards] == [2**19] * 8
    np.testing.assert_array_equal(split.variables["w"], whole.variables["w"])


def test_training_goes_on_while_a_save_is_written(new_trainer, straight, tmp_path, monkeypatch):
    gate, merge = threading.Event(), store.merge
    monkeypatch.setattr(store, "merge", lambda *given: gate.wait(60) and merge(*given))

    def on_step(step, _):
        if step == 4:
            assert not list(tmp_path.glob("0*"))
            gate.set()

    trainer = new_trainer()
    trainer.fit(resumable.batches(4), None, tmp_path, save_every=2, on_step=on_step)
    trainer.restore(tmp_path / "000001-step-2")
    close(losses(trainer, [resumable.batch(2)]), straight(3)[2:])


def test_another_trainer_waits_for_a_save_in_the_background(new_trainer, tmp_path):
    trainer, other = new_trainer(), new_trainer()
    trainer.step(resumable.batch(0))
    trainer.save(tmp_path, wait=False)
    other.restore(tmp_path)
    assert other.steps == 1


def test_the_last_few_are_kept_and_other_files_are_left_alone(new_trainer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = new_trainer()
    for batch in resumable.batches(4):
        trainer.step(batch)
        trainer.save(tmp_path, keep=2)
    names = ["000003-step-3", "000004-step-4", "notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names

    trainer.restore(tmp_path / "000003-step-3")
    trainer.save(tmp_path, keep=None)
    trainer.step(resumable.batch(3))
    trainer.restore(tmp_path)
    assert (trainer.steps, len(list(tmp_path.glob("0*")))) == (3, 3)
    with pytest.warns(UserWarning, match="holds step 3 of an earlier run"):
        new_trainer().save(tmp_path)


def test_format_1_still_opens(new_trainer, straight):
    trainer = new_trainer()
    trainer.restore(FORMAT_1)
    history = trainer.fit(resumable.batches(4), progress=False)
    close([record["loss"] for record in history], straight(4)[2:])
