"""The promises of docs/checkpoints.md, in a bucket."""

import concurrent.futures
import itertools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from oracle import close
from training import resumable
from training.checkpoints.test_damage import flipped, state
from training.conftest import new_trainer, straight, task  # noqa: F401
from training.jobs import PIPELINE, launched

import meshwright as mw
from meshwright.distributed.failure import Failure
from meshwright.storage import lease, places
from meshwright.training.checkpoints import store

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIXTURES = Path(__file__).parents[1] / "tests" / "training" / "checkpoints"


def fit(trainer, steps, folder, **options):
    history = trainer.fit(resumable.batches(), steps, str(folder), progress=False, **options)
    return [record["loss"] for record in history]


@pytest.fixture
def trainer(new_trainer, bucket):
    """It has saved steps 1 and 2."""
    made = new_trainer()
    fit(made, 2, bucket, save_every=1)
    return made


def test_a_run_resumes_on_another_plan_and_keeps_its_last_few(new_trainer, straight, bucket):
    (bucket / "notes.txt").write_bytes(b"mine")
    first = fit(new_trainer(data=4, shard="weights"), 3, bucket, save_every=1, keep=2)
    second = fit(new_trainer(stages=2), 5, f"{bucket}/", save_every=1, keep=2)
    close(first + second, straight(5))
    assert places.names(bucket) == ["000004-step-4", "000005-step-5", "notes.txt"]

    back = new_trainer()
    back.restore(Path(str(bucket), "000004-step-4"))
    close(back.step(resumable.batch(4)).loss, straight(5)[4])
    with pytest.raises(mw.Error, match="another model"):
        new_trainer(resumable.task(lambda key: resumable.init(key, 6))).save(str(bucket))


def test_a_copy_opens_with_sha256sum_and_orbax(trainer, bucket, tmp_path):
    for name in (saved := bucket / "000002-step-2").files():
        places.write(tmp_path / "copy" / name, (saved / name).read_bytes())
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=tmp_path / "copy", check=True)
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "copy" / "arrays")
    np.testing.assert_array_equal(tree["variables"]["blocks"], trainer.model()["blocks"])


def test_format_1_opens_once_it_is_uploaded(new_trainer, straight, bucket):
    for name in places.files(FIXTURES / "format-1"):
        (bucket / name).write_bytes((FIXTURES / "format-1" / name).read_bytes())
    close(fit(new_trainer(), 4, bucket), straight(4)[2:])


def test_frozen_weights_are_written_once_and_go_with_their_last_user(bucket):
    def made():
        init, batch = resumable.init, resumable.batch(0)
        return mw.Trainer(mw.Task(init, resumable.loss, optax.sgd(0.1), batch, frozen="blocks"))

    losses = fit(made(), 2, bucket, save_every=1, keep=1)
    _, copy = places.names(bucket)
    losses += fit(trainer := made(), 4, bucket, save_every=1, keep=1)
    assert places.names(bucket) == ["000004-step-4", copy]
    close(losses, [x["loss"] for x in made().fit(resumable.batches(4), progress=False)])
    trainer.assign({"blocks": np.ones((3, 4, 4), np.float32)})
    trainer.save(str(bucket), keep=1)
    _, other = places.names(bucket)
    assert other != copy


@pytest.mark.parametrize("damage", ["changed", "cut short", "missing"])
def test_damage_to_any_object_falls_back_to_the_one_before(trainer, bucket, damage):
    names = (bucket / "000002-step-2").files()
    assert len(names) > 5
    for file in (bucket / "000002-step-2" / name for name in names):
        whole = file.read_bytes()
        file.unlink()
        if damage != "missing":
            file.write_bytes(flipped(whole, 0) if damage == "changed" else whole[: len(whole) // 2])
        with pytest.warns(UserWarning, match=r"step-2' is damaged.*Restoring step 1"):
            trainer.restore(str(bucket))
        file.write_bytes(whole)


def test_fit_does_not_start_over_when_every_list_of_sums_is_lost(trainer, new_trainer, bucket):
    for checkpoint in bucket.iterdir():
        (checkpoint / "SHA256SUMS").unlink()
    with pytest.raises(mw.Error, match="None is whole"):
        fit(new_trainer(), 3, bucket)


def test_a_kill_after_any_request_of_a_save_leaves_a_whole_checkpoint(
    trainer, new_trainer, bucket, proxy
):
    """The bucket is copied after each write, which includes those that remove old checkpoints."""
    states, turn = [], threading.Lock()
    trainer.step(resumable.batch(2))

    def record(method, path):
        if method in ("PUT", "DELETE") and ".lock" not in path:
            with turn:
                names = (name for name in bucket.files() if name != ".lock")
                read = {x: bucket.store().read(f"{bucket.key}/{x}").result() for x in names}
                states.append({name: x.value for name, x in read.items() if x.state == "value"})

    proxy.fault = record
    trainer.save(str(bucket), keep=1)
    proxy.heal()
    seen, other = [], new_trainer()
    for number, (objects, _) in enumerate(itertools.groupby(states)):
        copy = bucket.parent / f"{bucket.name}-{number}"
        places.each(lambda x, to=copy: (to / x[0]).write_bytes(x[1]), objects.items())
        other.restore(str(copy))
        seen.append(other.steps)
        other.save(str(copy), keep=1)
        assert len(places.names(copy)) == 1
    assert seen == sorted(seen)
    assert min(seen.count(2), seen.count(3)) > 3


@pytest.mark.parametrize("how", [503, "drop", "lose the answer"])
def test_a_server_that_fails_for_a_while_costs_nothing(
    new_trainer, straight, bucket, proxy, how, monkeypatch
):
    write, read = store.write, store.read
    monkeypatch.setattr(store, "write", lambda *x: proxy.fail_for(1, how) or write(*x))
    monkeypatch.setattr(store, "read", lambda *x: proxy.fail_for(1, how) or read(*x))
    losses = fit(new_trainer(), 2, bucket)
    proxy.fail_for(1, how)
    close(losses + fit(new_trainer(), 3, bucket), straight(3))
    assert proxy.faults > 5
    assert places.names(bucket) == ["000001-step-2", "000002-step-3"]


@pytest.mark.parametrize("how", [500, "lose the answer"])
def test_every_request_may_fail_a_few_times(trainer, straight, bucket, proxy, how):
    counts = {}

    def fault(*request):
        counts[request] = counts.get(request, 0) + 1
        return how if counts[request] == 1 else None

    proxy.fault = fault
    trainer.step(resumable.batch(2))
    trainer.save(str(bucket), keep=1)
    trainer.restore(str(bucket))
    close(trainer.step(resumable.batch(3)).loss, straight(4)[3])
    assert places.names(bucket) == ["000003-step-3"]


@pytest.mark.parametrize("name", ["SHA256SUMS", "checkpoint.json", "manifest.ocdbt", "/d/"])
@pytest.mark.parametrize("status", [503, 403])
def test_what_cannot_be_read_is_not_damaged(trainer, bucket, proxy, monkeypatch, name, status):
    monkeypatch.setenv("MESHWRIGHT_STORAGE_TIMEOUT", "0")
    before = state(trainer)
    proxy.fault = lambda _, path: status if "step-2" in path and name in path else None
    with pytest.raises(mw.Error, match=r"cannot be read|Cannot look for") as raised:
        trainer.restore(str(bucket))
    assert "damaged" not in str(raised.value)
    assert state(trainer) == before


@pytest.mark.filterwarnings("ignore:Step . was not saved")
def test_a_server_that_stays_down_stops_fit_and_costs_no_checkpoint(
    trainer, new_trainer, straight, bucket, proxy, monkeypatch
):
    monkeypatch.setenv("MESHWRIGHT_STORAGE_TIMEOUT", "0.5")
    monkeypatch.setattr(lease, "SECONDS", 1)
    with pytest.raises(mw.Error, match=r"Step . was not saved") as raised:
        fit(trainer, 9, bucket, save_every=1, keep=1, on_step=lambda *_: proxy.fail_for(600, 503))
    assert not Failure.of_error(raised.value).final
    proxy.heal()
    close(fit(new_trainer(), 3, bucket), straight(3)[2:])


def test_a_bucket_that_takes_no_checkpoint_is_refused_before_the_first_step(
    new_trainer, bucket, proxy
):
    trainer = new_trainer()
    with pytest.raises(mw.Error, match=r"bucket does not exist.*AWS_ENDPOINT_URL"):
        fit(trainer, 2, "s3://misspelt/run")
    proxy.fault = lambda method, path: 403 if method == "PUT" and ".lock" not in path else None
    with pytest.raises(mw.Error, match=r"Cannot keep checkpoints.*credentials"):
        fit(trainer, 2, bucket)
    assert (trainer.steps, bucket.files()) == (0, [])


def test_a_lease_keeps_out_another_job_until_it_ends(new_trainer, bucket):
    held = lease.Lease(bucket / ".lock")
    with pytest.raises(mw.Error, match="Another job is using"):
        fit(new_trainer(), 1, bucket)
    held.release()
    assert len(fit(new_trainer(), 1, bucket)) == 1


def test_of_jobs_that_start_together_one_gets_the_lease(bucket):
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        tries = [threads.submit(lease.Lease, bucket / ".lock") for _ in range(8)]
    (winner,) = (each for each in tries if not isinstance(each.exception(), lease.TakenError))
    winner.result().release()
    assert bucket.files() == []


def test_a_job_that_lost_its_lease_commits_and_removes_nothing(trainer, bucket, monkeypatch):
    merge = store.merge
    monkeypatch.setattr(
        store, "merge", lambda *x: (bucket / ".lock").write_bytes(b"another's") or merge(*x)
    )
    with pytest.raises(mw.Error, match="another job took"):
        trainer.save(str(bucket), keep=1)
    assert places.names(bucket) == [".lock", "000001-step-1", "000002-step-2"]


def test_a_pipeline_is_killed_in_a_save_and_then_stopped_by_a_signal(straight, bucket, proxy):
    with launched(["-n", 2, "--restarts", 1], bucket, PIPELINE, 10**6, 2) as job:
        first = job.until(lambda line: line["process"] == 0 and line["step"] > 4)["pid"]
        killed = threading.Event()

        def kill(method, path):
            if method == "PUT" and "/d/" in path and not killed.is_set():
                killed.set()
                os.kill(first, signal.SIGKILL)

        proxy.fault = kill
        assert killed.wait(60)
        again = job.until(lambda line: line["process"] == 0 and line["pid"] != first)
        time.sleep(0.2)
        job.process.terminate()
        status, errors = job.finish()
    assert (status, errors.count("Starting again")) == (128 + signal.SIGTERM, 1), errors
    assert "damaged" not in errors
    assert again["step"] > 2
    job.assert_losses(straight)
    assert places.names(bucket)[-1].endswith(f"step-{job.lines[-1]['step']}")
    assert not [name for name in bucket.files() if "/." in f"/{name}"]
