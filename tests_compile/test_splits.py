"""Context and expert parallelism and HSDP, compiled for H100s."""

import dataclasses

import pytest

import meshwright as mw
from benchmarks.kernels import plain
from benchmarks.scale import mixtral
from tests_compile.steps import PARAMETERS, checked, moved, planned

JOB = dataclasses.replace(mixtral.SMALL, layers=1, rows=8, tokens=512, dtype="bfloat16")


def test_only_shards_of_gradients_leave_a_shard_group():
    crossing = {x.kind for x in checked("HSDP").collectives if "replica" in x.axis}
    assert crossing == {"all-reduce"}
    assert moved(checked("HSDP"), axis="replica") == pytest.approx(4 * PARAMETERS / 2, abs=1024)


def test_a_split_sequence_goes_to_the_heads_and_is_never_gathered():
    around = {x.kind for x in checked("context").collectives if x.axis == "context"}
    assert "all-to-all" in around
    assert "all-gather" not in around


def test_where_heads_do_not_divide_cudnn_takes_stripes_of_queries():
    job = dataclasses.replace(JOB, width=192, heads=3, key_heads=3)
    check = mw.check(*planned(plain.task(job), context=2))
    assert check.kernels["cuDNN attention, backward"] == 1
    assert (
        moved(check, kind="all-gather", dtype="bf16") == 2 * 2 * job.rows * job.tokens * job.width
    )


@pytest.mark.parametrize("pins", [{}, {"tensor": 2, "sequence_parallel": False}])
def test_tokens_go_to_their_experts_once_each_way_in_each_pass(pins):
    check = mw.check(*planned(mixtral.task(JOB, mixtral.dense), data=4, expert=4, **pins))
    sent = 2 * JOB.rows * JOB.tokens / 4 * mixtral.TOP * JOB.width
    assert moved(check, kind="all-to-all") == pytest.approx(4 * 1.25 * sent, rel=0.02)
    assert not moved(check, kind="all-gather", axis="expert")
