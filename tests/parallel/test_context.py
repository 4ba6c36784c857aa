"""Splitting the sequence gives one device's result, whatever reads or mixes positions."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from context_forms import MIXERS, language_task
from oracle import assert_matches, assert_matches_when_rounded, plan_for

import meshwright as mw

FSDP = {"shard": "weights", "regather": True}


def cases(table):
    return pytest.mark.parametrize(("model", "pins"), table.values(), ids=table.keys())


@cases(
    {
        "heads divide": ({}, {"context": 2}),
        "key heads are repeated": ({"length": 13}, {"context": 4}),
        "heads do not divide": ({"heads": (3, 1), "length": 17}, {"context": 2}),
        "packed": ({"extras": ["packed"], "rows": 3}, {"context": 2, "data": 2, **FSDP}),
        "packed stripes": ({"extras": ["packed", "window"], "length": 11}, {"context": 3}),
        "dropout": ({"extras": ["dropout"], "rows": 3, "length": 7}, {"context": 2, "data": 2}),
        "dropout in stripes": ({"extras": ["dropout"], "length": 14}, {"context": 3}),
        "as written": ({"extras": ["dropout"], "length": 7}, {"context": 2, "fuse": False}),
        "scanned": ({"extras": ["scan"], "layers": 2}, {"context": 2, "remat": "full", **FSDP}),
        "tensor": ({}, {"context": 2, "tensor": 2, "sequence_parallel": True, **FSDP}),
        "tensor and stripes": ({"heads": (2, 2)}, {"context": 2, "tensor": 2, "data": 2}),
        "stages": (
            {"layers": 2, "rows": 5, "length": 9},
            {"context": 2, "data": 2, "stages": 2, "microbatches": 2, "shard": "optimizer"},
        ),
        "one row": ({"rows": 1}, {"context": 4, "shard_group": 2, **FSDP}),
    }
)
def test_it_equals_one_device(model, pins):
    assert_matches(*language_task(**model), **pins)


@pytest.mark.parametrize("mixer", MIXERS)
def test_what_else_mixes_positions_is_right_and_noted_if_slow(mixer):
    data = 2 if mixer == "batch norm" else 1
    trainer = assert_matches(*language_task(3, 11, mixer=mixer), context=2, data=data)
    slow = [note for note in trainer.plan.notes if "cannot split" in note]
    assert bool(slow) == (mixer in ("convolution", "recurrence", "token shift", "running mean"))
    assert all("context_forms.py" in note for note in slow)


def test_in_bfloat16_with_tensor_parallelism():
    task, batches = language_task(mixer="convolution", compute_dtype="bfloat16")
    assert_matches_when_rounded(task, batches[0], context=2, tensor=2)


@pytest.mark.parametrize(("heads", "gathered"), [((4, 2), False), ((3, 3), True)])
def test_keys_are_gathered_only_where_the_heads_do_not_divide(compiled_step, heads, gathered):
    task, _ = language_task(length=16, heads=heads)
    text = compiled_step(task, plan_for(task, context=2))
    keys = re.findall(r"f32\[2,16,\d,4\]\S* all-gather", text)
    assert ("all-to-all" in text, bool(keys)) == (True, gathered)


@pytest.mark.parametrize("pins", [{}, {"tensor": 2, **FSDP}])
def test_a_print_shows_whole_sequences_once(pins):
    (task, (batch, _)), shown = language_task(), []

    def loss(model, batch, key):
        value, aux = task.loss(model, batch, key)
        jax.debug.callback(shown.append, aux["each"])
        return value, aux

    printing = dataclasses.replace(task, loss=loss)
    result = mw.Trainer(printing, plan_for(printing, context=2, **pins)).step(batch)
    jax.effects_barrier()
    np.testing.assert_array_equal(shown, [result.aux["each"]])


@pytest.mark.parametrize("pins", [{}, {"stages": 2, "microbatches": 2}])
def test_a_device_gets_only_its_block_of_the_batch(pins):
    def loss(w, x):
        heads = (x @ w["first"]).reshape(*x.shape[:2], 2, -1)
        mixed = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)
        return ((mixed.reshape(x.shape) @ w["second"] - x) ** 2).mean()

    first, second, *rows = np.random.default_rng(0).normal(size=(34, 4, 4)).astype("f4")
    x = np.reshape(rows, (4, 32, 4))
    task = mw.Task(lambda: {"first": first, "second": second}, loss, optax.sgd(0.1), x)
    plan = assert_matches(task, [x, x[:3, :7]][: 1 if pins else 2], data=2, context=2, **pins).plan
    program = next(x for x in mw.check(task, plan).programs if ",16,4]" in x.as_text())
    assert ",32,4]" not in re.search(r"entry_computation_layout=.*", program.as_text())[0]


def test_a_degree_that_cannot_work_says_what_would():
    task, _ = language_task(length=3)
    with pytest.raises(mw.Error, match=r"(?s)3 positions.*divisor.*at most 3"):
        plan_for(task, context=4)
    with pytest.raises(mw.Error, match=r"context=3 takes a multiple of 3 devices"):
        mw.plan(task, mw.Cluster.local(4), context=3)
    task = mw.Task(lambda: np.ones(3), lambda w, x: (x @ w).sum(), optax.sgd(1), np.ones((2, 8, 3)))
    with pytest.raises(mw.Error, match=r"(?s)no attention was found.*Use context=1"):
        plan_for(task, context=2)
