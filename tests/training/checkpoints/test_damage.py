import contextlib
import errno
import functools
import hashlib
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from oracle import close, host
from training import resumable

import meshwright as mw
from meshwright.training.checkpoints import store


@pytest.fixture
def trainer(new_trainer, tmp_path):
    """It has saved steps 1 and 2."""
    made = new_trainer()
    for batch in resumable.batches(2):
        made.step(batch)
        made.save(tmp_path)
    return made


def state(trainer):
    arrays = {**trainer.variables, **trainer.slots}
    return trainer.steps, {path: host(array).tobytes() for path, array in arrays.items()}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "first byte": lambda file: file.write_bytes(flipped(file.read_bytes(), 0)),
    "middle byte": lambda file: file.write_bytes(
        flipped(file.read_bytes(), file.stat().st_size // 2)
    ),
    "last byte": lambda file: file.write_bytes(flipped(file.read_bytes(), file.stat().st_size - 1)),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_falls_back_to_the_one_before(trainer, straight, tmp_path, damage):
    files = [path for path in (tmp_path / "000002-step-2").rglob("*") if path.is_file()]
    assert len(files) > 5
    for file in files:
        whole = file.read_bytes()
        DAMAGE[damage](file)
        with pytest.warns(UserWarning, match="step-2' is damaged.*Restoring step 1"):
            trainer.restore(tmp_path)
        close(trainer.step(resumable.batch(1)).loss, straight(2)[1])
        file.write_bytes(whole)


def test_if_none_is_whole_nothing_changes_and_fit_does_not_start_over(
    trainer, new_trainer, tmp_path
):
    for file in tmp_path.glob("*/arrays/ocdbt.process_0/d/*"):
        DAMAGE["middle byte"](file)
    trainer.step(resumable.batch(2))
    before = state(trainer)
    with pytest.raises(mw.Error, match=r"(?s)step-2.*checksum.*step-1.*None is whole"):
        trainer.restore(tmp_path)
    assert state(trainer) == before
    with pytest.raises(mw.Error, match="None is whole"):
        new_trainer().fit(resumable.batches(), 3, tmp_path)


def fail_to_open(monkeypatch, file, code, times):
    left, original = [code] * times, Path.open

    def failing(path, *given, **named):
        if path == file and left:
            raise OSError(left.pop(), os.strerror(code))
        return original(path, *given, **named)

    monkeypatch.setattr(Path, "open", failing)
    return left


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["SHA256SUMS", "checkpoint.json", "arrays/manifest.ocdbt"])
def test_a_read_error_is_retried_and_never_taken_for_damage(trainer, tmp_path, monkeypatch, name):
    file = tmp_path / "000002-step-2" / name
    left = fail_to_open(monkeypatch, file, errno.ESTALE, 2)
    trainer.restore(tmp_path)
    assert (trainer.steps, left) == (2, [])

    monkeypatch.setenv("MESHWRIGHT_STORAGE_TIMEOUT", "0")
    for code in (errno.EIO, errno.EACCES):
        fail_to_open(monkeypatch, file, code, 1)
        with pytest.raises(mw.Error, match=f"{name}' cannot be read.*Nothing was changed"):
            trainer.restore(tmp_path)
    assert trainer.steps == 2


def test_a_folder_that_would_keep_nothing_is_refused_before_any_step(
    new_trainer, tmp_path, monkeypatch
):
    def as_a_mounted_bucket(source, target, rename=os.rename):
        if os.path.isdir(source):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        rename(source, target)

    trainer = new_trainer()
    for module, name, stand_in, message in [
        (os, "rename", as_a_mounted_bucket, "cannot be renamed.*gs:// or s3://"),
        (shutil, "disk_usage", lambda _: (1000, 900, 100), "one takes 772 B, and 100 B are free"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, stand_in)
            with pytest.raises(mw.Error, match=message):
                trainer.fit(resumable.batches(2), checkpoints=tmp_path)
        assert (trainer.steps, list(tmp_path.iterdir())) == (0, [])


def test_a_damaged_later_step_does_not_push_out_a_good_one(trainer, tmp_path):
    (tmp_path / "000002-step-2").rename(tmp_path / "000002-step-9")
    (tmp_path / "000002-step-9" / "checkpoint.json").unlink()
    trainer.save(tmp_path, keep=1)
    # With no record it may be anyone's, so it stays.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000002-step-9", "000003-step-2"]


def test_a_half_written_checkpoint_is_passed_over(new_trainer, tmp_path, monkeypatch):
    run, killed = tmp_path / "run", tmp_path / "killed"
    trainer, merge = new_trainer(), store.merge
    trainer.step(resumable.batch(0))
    trainer.save(run)
    trainer.step(resumable.batch(1))
    with monkeypatch.context() as patch:  # What a kill after the weights would leave.
        patch.setattr(store, "merge", lambda *given: (shutil.copytree(run, killed), merge(*given)))
        trainer.save(run)
    assert len(list(killed.glob("*-step-*"))) == 2

    trainer.restore(killed)
    assert trainer.steps == 1
    trainer.step(resumable.batch(1))
    trainer.save(killed)
    assert sorted(path.name for path in killed.iterdir()) == ["000001-step-1", "000002-step-2"]


def test_a_copy_with_a_file_browsers_litter_is_whole(trainer, tmp_path):
    copy = shutil.copytree(tmp_path / "000001-step-1", tmp_path / "best")
    for folder in (copy, copy / "arrays"):
        (folder / ".DS_Store").write_text("")
    trainer.restore(copy)
    assert trainer.steps == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"init": functools.partial(resumable.init, width=6)},
            r"another model:\n.*'blocks': float32\[3, 4, 4\] there, float32\[3, 6, 6\] here",
        ),
        ({"init": lambda key: resumable.init(key) | {"new": np.ones(2)}}, "'new': missing there"),
        ({"optimizer": optax.sgd(0.1)}, r"(?s)another optimizer.*'0/mu/tied'.*missing here"),
    ],
)
def test_another_tasks_checkpoint_is_refused(trainer, new_trainer, tmp_path, other, message):
    stranger = new_trainer(resumable.task(**other))
    before = state(stranger)
    for action in (stranger.restore, stranger.save):
        with pytest.raises(mw.Error, match=message):
            action(tmp_path)
    assert state(stranger) == before
    assert len(list(tmp_path.iterdir())) == 2


def test_a_later_format_is_refused_and_not_taken_for_damage(trainer, tmp_path):
    record, sums = (tmp_path / "000002-step-2" / name for name in ("checkpoint.json", "SHA256SUMS"))
    old = record.read_bytes()
    record.write_text(json.dumps({"format_version": 3}))
    digests = (hashlib.sha256(text).hexdigest() for text in (old, record.read_bytes()))
    sums.write_text(sums.read_text().replace(*digests))
    with pytest.raises(mw.Error, match=r"format version 3.*Upgrade"):
        trainer.restore(tmp_path)


@contextlib.contextmanager
def files_limited_to(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.filterwarnings("ignore:Step 4 was not saved")  # If the failure shows a step late.
@pytest.mark.parametrize("room", [0, 300, 1500])
def test_a_write_that_fails_costs_no_checkpoint(trainer, tmp_path, room):
    with pytest.raises(mw.Error, match="Step 2 was not saved"), files_limited_to(room):
        trainer.save(tmp_path, keep=1)
    with (
        pytest.raises(mw.Error, match="Step 3 was not saved" if room else "Cannot keep"),
        files_limited_to(room),
    ):
        trainer.fit(resumable.batches(), 50, tmp_path, save_every=1, keep=1, progress=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000001-step-1", "000002-step-2"]
    trainer.save(tmp_path)


def test_weights_that_are_not_finite_cost_no_checkpoint(trainer, tmp_path):
    trainer.assign({"tied": np.full((4, 4), np.inf)})
    with pytest.raises(mw.Error, match=r"not finite in .*'tied'"):
        trainer.save(tmp_path, keep=1)
    trainer.restore(tmp_path)
    assert np.isfinite(trainer.model()["tied"]).all()


def test_bad_arguments_are_refused_before_any_step(new_trainer, tmp_path):
    trainer, file = new_trainer(), tmp_path / "file"
    file.write_text("")
    for folder in (tmp_path, tmp_path / "misspelt"):
        with pytest.raises(mw.Error, match="There is no checkpoint"):
            trainer.restore(folder)
    for arguments, error, message in [
        ({"checkpoints": file}, mw.Error, "Not a directory"),
        ({"checkpoints": file / "below"}, mw.Error, "Not a directory"),
        ({"checkpoints": "az://bucket/run"}, mw.Error, "gs:// or s3://"),
        ({"checkpoints": "s3://"}, mw.Error, "no address in a bucket"),
        ({"checkpoints": tmp_path / "a\\b"}, mw.Error, "backslash"),
        ({"checkpoints": ""}, mw.Error, "no folder"),
        ({"checkpoints": 3}, TypeError, "must be a path"),
        ({"save_every": 2}, mw.Error, "needs a folder"),
        ({"checkpoints": tmp_path, "save_every": 0}, mw.Error, "save_every=0"),
        ({"checkpoints": tmp_path, "keep": 0}, mw.Error, "keep=0"),
    ]:
        with pytest.raises(error, match=message):
            trainer.fit(resumable.batches(1), **arguments)
    assert trainer.steps == 0
