"""`train` goes on with its own run, and takes no other's for it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import meshwright as mw

FLAGS = "--batch 8 --sequence 4 --data-parallel 8 --microbatches 1 --shard none --checkpoints run"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    config = mw.models.GPT2Config(vocabulary=256, context=4, width=4, heads=1, layers=1)
    build = nnx.jit(lambda key: mw.models.GPT2(config, rngs=nnx.Rngs(key)))
    for seed, name in enumerate(["base", "base2"]):
        mw.models.save(build(jax.random.key(seed)), tmp_path / name)
    (tmp_path / "a.txt").write_text("the cat, the hat. " * 9)
    (tmp_path / "b.txt").write_text("a dog on a log. " * 9)


def table(folder):
    return np.array(mw.models.load(folder).tokens.embedding[...])


def test_another_run_is_refused_by_name_unless_the_flag_is_given(command, tmp_path):
    assert command(f"train base --data a.txt {FLAGS} --steps 1")[0] == 0
    for line, told in [
        (f"base2 --data b.txt {FLAGS}", ["other weights", "the text"]),
        (f"base --data a.txt {FLAGS} --batch 16", ["rows in a batch: 8 there, 16 here"]),
    ]:
        status, _, errors = command(f"train {line} --steps 1 --export out")
        assert status == 2
        assert all(text in errors for text in [*told, "--resume-anyway"]), errors
        assert not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="read from their start"):
        status, out, _ = command(
            f"train base2 --data b.txt {FLAGS} --steps 2 --resume-anyway --json"
        )
    assert (status, json.loads(out)["step"]) == (0, 2)


def test_a_run_that_exported_over_its_source_resumes(command, tmp_path):
    shutil.copytree(tmp_path / "base", tmp_path / "original")
    for steps in (1, 2, 3):
        status, out, errors = command(
            f"train base --data a.txt {FLAGS} --steps {steps} --export base --json"
        )
        assert (status, json.loads(out)["step"]) == (0, steps), errors
    assert (table("base") != table("original")).any()
    status, _, errors = command(f"train original --data a.txt {FLAGS} --steps 3 --export base2")
    assert (status, "--overwrite" in errors) == (2, True)
    assert (
        command(f"train original --data a.txt {FLAGS} --steps 3 --export base2 --overwrite")[0] == 0
    )
    np.testing.assert_array_equal(table("base2"), table("base"))


def test_a_run_that_diverges_exports_nothing(command):
    before = table("base")
    line = (
        f"train base --data a.txt {FLAGS} --steps 4 --learning-rate 1e30 --warmup 0 --export base"
    )
    status, _, errors = command(line)
    assert (status, "training stopped" in errors) == (2, True), errors
    np.testing.assert_array_equal(table("base"), before)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_for_the_metrics_loses_no_step(command, tmp_path):
    status, _, errors = command(f"train base --data a.txt {FLAGS} --steps 9 --metrics /dev/full")
    assert (status, "Cannot write metrics" in errors) == (2, True), errors
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["000001-step-2"]
