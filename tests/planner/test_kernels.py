"""The planner prices kernels, and chooses whether to fuse."""

import dataclasses

import attention_forms
import pytest

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import LLAMA_3_8B

JOB = dataclasses.replace(LLAMA_3_8B, layers=2, rows=8)
PINS = {"data": 8, "shard": "weights", "regather": True, "remat": "full", "microbatches": 1}


def planned(job=JOB, device="h100", **pins):
    return mw.plan(plain.task(job), mw.Cluster(device, 8), **PINS | pins)


@pytest.mark.parametrize(("device", "library"), [("h100", "cuDNN"), ("tpu-v5p", "Splash")])
def test_a_laptop_plans_the_clusters_kernels(device, library):
    fused, as_written = planned(device=device), planned(device=device, fuse=False)
    assert f"Fused attention: 2 calls, by {library}." in fused.notes
    assert not any("Fused" in note for note in as_written.notes)
    assert fused.estimate.step_seconds < as_written.estimate.step_seconds
    assert fused.estimate.peak_bytes < as_written.estimate.peak_bytes / 2


def test_memory_grows_no_faster_than_the_tokens():
    short, long = (planned(dataclasses.replace(JOB, tokens=n)).estimate for n in (8192, 32768))
    assert short.peak_bytes < long.peak_bytes < 4 * short.peak_bytes


def test_tiles_that_skip_nothing_are_chosen_only_to_save_memory():
    batch = {"x": mw.Spec((16, 4096, 32))}
    task = attention_forms.task_of(attention_forms.unmasked, batch)
    roomy = mw.plan(task, mw.Cluster("h100", 1), microbatches=1)
    assert not roomy.fuse
    assert any(note.startswith("Not fused") for note in roomy.notes)
    assert mw.plan(task, mw.Cluster("h100", 1), microbatches=1, fuse=True).fuse
    assert mw.plan(task, mw.Cluster("h100", 1, memory=4 * 10**9), microbatches=1).fuse
