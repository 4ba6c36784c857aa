"""Mixtures of experts: routed, shared out over devices, and equal to one device."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from expert_forms import (
    EXPERTS,
    FORMS,
    FOUR,
    VARIANTS,
    by_slots,
    by_slots_of_the_batch,
    dense,
    dense_by_threshold,
    every_expert,
    mixture_task,
    one_hot_gates,
    picked,
    ragged,
    separate,
)
from oracle import assert_matches, assert_matches_when_rounded, plan_for

import meshwright as mw
from meshwright.task import traced

FSDP = {"shard": "weights", "regather": True}


def experts_of(trainer):
    return {p: x for p, x in trainer.variables.items() if p.endswith(("up", "gate", "down"))}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_writing_it_is_shared_out_and_exact(form):
    count = 1 if form is by_slots_of_the_batch else 2
    with warnings.catch_warnings(action="error"):
        trainer = assert_matches(*mixture_task(form, rows=7), data=2, expert=2, microbatches=count)
    assert any("rows interact" in note for note in trainer.plan.notes) == (count == 1)
    for array in experts_of(trainer).values():
        assert array.addressable_shards[0].data.size * 2 == array.size


@pytest.mark.parametrize("form", VARIANTS)
def test_variants_are_routed_and_exact(form):
    task, batches = mixture_task(form)
    found = traced(task)
    assert "experts" in {op.name for op in found.analysis(found.example, True).whole.graph.walk()}
    assert_matches(task, batches[:1])


@pytest.mark.parametrize(("form", "expert"), [(dense, 1), (dense, 4), (ragged, 4), (by_slots, 2)])
def test_no_token_is_lost_when_all_choose_the_same_experts(form, expert):
    assert_matches(*mixture_task(form, skew=6.0), data=expert, expert=expert)


def test_a_token_may_have_more_experts_than_usual():
    tied = lambda p, x: dense_by_threshold({**p, "router": 0 * p["router"]}, x)  # noqa: E731
    task, batches = mixture_task(tied)
    assert_matches(task, batches[:1], data=2, expert=2)


CASES = {
    "FSDP": (dense, {"scanned": True, "layers": 2}, {"data": 4, "remat": "full", **FSDP}),
    "ZeRO-1": (picked, {}, {"data": 4, "shard": "optimizer", "remat": "selective"}),
    "HSDP": (separate, {}, {"data": 8, "shard_group": 4, **FSDP}),
    "tensor": (dense, {}, {"data": 2, "tensor": 2, "sequence_parallel": True}),
    "context": (ragged, {"length": 7}, {"data": 2, "context": 2, "expert": 4}),
    "context with interacting rows": (
        by_slots_of_the_batch,
        {"rows": 3},
        {"data": 2, "context": 2},
    ),
    "stages": (
        picked,
        {"layers": 2},
        {"data": 4, "stages": 2, "microbatches": 2, "schedule": "zero-bubble", "shard": "weights"},
    ),
    "balance loss": (dense, {"balanced": True, "rows": 5}, {"data": 2}),
    "as written": (dense, {}, {"data": 2, "fuse": False}),
    "sorted as written": (ragged, {}, {"data": 2, "fuse": False, "microbatches": 2}),
}


@pytest.mark.parametrize(("form", "model", "pins"), CASES.values(), ids=CASES.keys())
def test_it_composes(form, model, pins):
    with warnings.catch_warnings(action="error"):
        assert_matches(*mixture_task(form, **model), **{"expert": 2, **pins})


def test_in_bfloat16_with_tensor_parallelism():
    task, batches = mixture_task(dense, skew=3.0, compute_dtype="bfloat16")
    trainer = assert_matches_when_rounded(task, batches[0], data=2, tensor=2, expert=2, **FSDP)
    for array in experts_of(trainer).values():
        assert array.addressable_shards[0].data.size * 4 == array.size


@pytest.mark.parametrize("form", FOUR)
def test_tokens_travel_and_weights_do_not(form):
    task, _ = mixture_task(form, length=16)
    found = mw.check(task, plan_for(task, data=4, expert=4))
    assert "all-gather" not in {each.kind for each in found.collectives}
    assert "all-to-all" in {each.kind for each in found.collectives}


def straight_through(p, x):
    soft = jax.nn.softmax(x @ p["router"])
    gates = one_hot_gates(p, x) + soft - jax.lax.stop_gradient(soft)
    return jnp.einsum("bse,bsed->bsd", gates, every_expert(p, x))


def with_a_shortcut(p, x):
    each = every_expert(p, x)
    return jnp.einsum("bse,bsed->bsd", one_hot_gates(p, x), each) + each[:, :, 0]


@pytest.mark.parametrize(
    ("form", "why"),
    [
        (straight_through, "derivatives, are not zero"),
        (with_a_shortcut, "reads what every expert makes"),
        (functools.partial(by_slots, offset=False), "a slot may hold several tokens"),
    ],
)
def test_what_routing_would_change_runs_as_written(form, why):
    task, batches = mixture_task(form)
    trainer = assert_matches(task, batches[:1])
    assert any(note.startswith("Not routed") and why in note for note in trainer.plan.notes)
    with pytest.raises(mw.Error, match=f"(?s){why}.*Use expert=1"):
        plan_for(task, data=2, expert=2)


def test_a_degree_that_cannot_work_says_what_would():
    task, _ = mixture_task(dense)
    with pytest.raises(mw.Error, match=f"the {EXPERTS} experts of a layer. Use one of 1, 2, 4"):
        plan_for(task, data=3, expert=3)
    with pytest.raises(mw.Error, match=r"expert=4 does not divide data \* context = 6. Use one"):
        plan_for(task, data=6, expert=4)
    with pytest.raises(mw.Error, match="expert=4 does not divide shard_group=2"):
        plan_for(task, data=4, expert=4, shard_group=2)
