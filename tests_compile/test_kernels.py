"""A plainly written Llama gets cuDNN and a loss in tiles, by what the compiler makes of it."""

import dataclasses
import re

import attention_forms
import pytest

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.kernels.job import LLAMA_3_8B
from tests_compile.steps import planned

JOB = dataclasses.replace(
    LLAMA_3_8B, width=512, mlp_width=1024, heads=8, key_heads=2, layers=2, rows=4, tokens=4096
)


def checked(job=JOB, **pins):
    return mw.check(*planned(plain.task(job), **pins))


def has_dims(check, *sizes):
    """Whether some array ends in these dims."""
    ending = rf"[\[,]{','.join(map(str, sizes))}\]"
    return any(re.search(ending, program.as_text()) for program in check.programs)


@pytest.mark.parametrize(
    "pins",
    [
        {"data": 4, "shard": "weights", "regather": True, "remat": "selective"},
        {"data": 2, "tensor": 4, "sequence_parallel": True, "microbatches": 2},
        {"data": 2, "stages": 2, "microbatches": 2},
    ],
    ids=str,
)
def test_cudnn_runs_once_in_each_pass_and_neither_scores_nor_logits_are_whole(pins):
    check, calls = checked(**pins), JOB.layers * pins.get("microbatches", 1)
    assert check.kernels["cuDNN attention"] == check.kernels["cuDNN attention, backward"] == calls
    assert not has_dims(check, JOB.tokens, JOB.tokens)
    assert not has_dims(check, JOB.tokens, JOB.vocabulary)


def test_unfused_they_are_whole():
    check = checked(data=4, fuse=False)
    assert "cuDNN attention" not in check.kernels
    assert has_dims(check, JOB.tokens, JOB.tokens)
    assert has_dims(check, JOB.tokens, JOB.vocabulary)


@pytest.mark.parametrize("name", ["packed", "dropout"])
def test_a_mask_from_the_batch_and_tiles_compile_under_both_axes(name):
    batch = attention_forms.batch_of(4, 512)
    task = attention_forms.task_of(attention_forms.FORMS[name], batch, compute_dtype="bfloat16")
    check = mw.check(*planned(task, data=2, tensor=2, fuse=True))
    assert ("cuDNN attention" in check.kernels) == (name == "packed")
    assert not any(each.kind == "all-gather" for each in check.collectives)


def test_the_estimate_counts_a_mask_that_cudnn_holds():
    batch = {"x": mw.Spec((4, 8192, 32)), "segments": mw.Spec((4, 8192), "int32")}
    task = attention_forms.task_of(attention_forms.packed, batch, compute_dtype="bfloat16")
    check = mw.check(*planned(task, data=2))
    # XLA keeps one copy of a device's two rows, or one for each pass. The estimate counts two.
    mask = 2 * 2 * 8192**2
    assert round(check.peak_bytes / mask) in (1, 2)
    assert round(check.estimated_bytes[0] / mask) == 2
