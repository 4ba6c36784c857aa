"""Runs that outlive their processes."""

import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import commands
import numpy as np
import pytest
from oracle import close
from training import fresh_process, resumable
from training.jobs import PIPELINE, launched, records

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_a_fresh_process_restores_on_any_device_count(tmp_path, devices):
    rows = fresh_process.rows_trainer(4, scale=1)
    rows.step(np.arange(8.0)[None])
    rows.save(tmp_path / "rows")
    expected = {
        "w": [np.arange(16).reshape(8, 2).tolist(), 8 // devices],
        "slot": [[[i / 2] * 2 for i in range(8)], 8 // devices],
    }
    if devices == 1:
        dropout = fresh_process.dropout_trainer()
        (first, _), _ = fresh_process.two_steps(dropout)
        dropout.save(tmp_path / "dropout")
        expected["dropout"] = fresh_process.two_steps(dropout)
        assert expected["dropout"][0][0][1] != first[1]

    command = [sys.executable, fresh_process.__file__, tmp_path, str(devices)]
    done = subprocess.run(command, env=commands.environment(), capture_output=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout) == expected
    rows.restore(tmp_path / f"at exit {devices}")


def test_a_pipeline_survives_kills_at_random_moments_and_in_a_save(straight, tmp_path):
    chance, steps, seen = random.Random(0), 24, set()
    with launched(["-n", 2, "--restarts", 2], tmp_path, PIPELINE, steps, 1) as job:
        for victim, in_a_save in [(1, True), (0, False)]:
            line = job.until(lambda x, i=victim: x["process"] == i and x["pid"] not in seen)
            later = line["step"] + chance.randint(3, 6)
            job.until(lambda x, later=later: x["step"] >= later)
            seen.update(each["pid"] for each in job.lines)
            time.sleep(chance.uniform(0, 0.05))
            while in_a_save and not any(tmp_path.glob(".*/arrays")):
                assert job.process.poll() is None
            os.kill(line["pid"], signal.SIGKILL)
        status, errors = job.finish()
    assert (status, errors.count("Starting again")) == (0, 2), errors
    job.assert_losses(straight)
    done = [line["step"] for line in job.lines if line["process"] == 0]
    assert (set(done), done.count(1)) == (set(range(1, steps + 1)), 1)


@pytest.mark.parametrize(("name", "whom"), [("SIGTERM", "launcher"), ("SIGINT", "one worker")])
def test_a_signal_saves_the_same_step_on_every_process(new_trainer, straight, tmp_path, name, whom):
    number = signal.Signals[name]
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with {name} ignored")
    pins = json.dumps({"data": 4, "shard": "weights"})
    with launched(["-n", 2, "--restarts", 1], tmp_path, pins, 10**6) as job:
        worker = job.until(lambda line: line["process"] == 1)["pid"]
        os.kill(job.process.pid if whom == "launcher" else worker, number)
        status, errors = job.finish()
    (last,) = set({line["process"]: line["step"] for line in job.lines}.values())
    assert status == 128 + number
    assert re.fullmatch(f"Stopped by {name}, with step {last} saved .*\n", errors)
    history = new_trainer(stages=2).fit(resumable.batches(), last + 2, tmp_path)
    close([record["loss"] for record in history], straight(last + 2)[last:])


def test_a_fault_on_one_process_is_an_error_on_all(tmp_path):
    script = Path(__file__).with_name("one_sided.py")
    done = commands.run("launch", "-n", 2, script, tmp_path / "run")
    assert done.returncode == 0, done.stderr
    first, second = records(done.stdout.splitlines())
    assert first == second
    expected = {
        "shape": "model's 'blocks': process 0 has float32[3, 4, 4], and process 1 has float32[3, 6",
        "code": "disagree on the number of 'cos' operations",
        "seed": "disagree on the task's seed",
        "plan": "disagree on the plan's microbatches: process 0 has 1, and process 1 has 2",
        "steps": "disagree on steps",
        "folder": "process 1 does not see that folder",
        "disk": "Step 2 was not saved",
        "damage": "does not match its checksum. Restoring step 1 instead",
        "data": "The third is unreadable. 000001-step-2",
    }
    for fault, message in expected.items():
        assert message in first[fault]


@pytest.mark.parametrize(
    "pins", [{"data": 2, "shard": "weights"}, {"stages": 2, "cuts": ["blocks[1]"]}]
)
def test_processes_that_differ_save_their_last_common_step(straight, tmp_path, pins):
    script = Path(__file__).with_name("differing.py")
    done = commands.run("launch", "-n", 2, script, tmp_path, json.dumps(pins))
    assert done.returncode == 0, done.stderr
    expected = {
        "init": "disagree on the starting value of 'tied'",
        "rate": "disagree on the constants in the optimizer",
        "step": "disagree on the batch's 'x'.*make_array_from_process_local_data",
        "evaluation": "data of process 0 ended while process 1 had more",
        "later": r"disagree on the batch's 'x'.*process_local_data. Saved \[2\] of 2",
        "longer": r"data of process 0 ended.*Saved \[3\] of 3",
        "nan": r"loss is nan.*Saved \[2\] of 2",
        "callback": r"KeyError: 'mine'.*Saved \[2\] of 2",
    }
    first, second = records(done.stdout.splitlines())
    for seen in (first, second):
        close(seen["joined"], straight(4))
        assert seen["exchanges a step"] == 1
        for fault, message in expected.items():
            assert re.search(message, seen[fault], re.DOTALL), seen[fault]


def test_the_cluster_example_resumes(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "cluster" / "train.py")
    for steps in (2, 3):
        example["main"](tmp_path, steps)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000001-step-2", "000002-step-3"]
    assert json.loads(next(tmp_path.glob("*-3/*.json")).read_text())["data"]["batches"] == 3
