"""Recomputing only the first layers gives the same numbers, and does only that much again."""

import dataclasses

import pytest
from oracle import assert_matches, by_path, close, plain_loop, plan_for
from toys import language_task, tokens

import meshwright as mw

FSDP = {"data": 2, "shard": "weights", "regather": True}


@pytest.mark.parametrize(
    ("scanned", "pins"),
    [
        (False, {"data": 2, "tensor": 2}),
        (True, FSDP),
        (True, {"stages": 2, "microbatches": 2, "remat": "selective"}),
        (False, {"stages": 2, "microbatches": 2, "schedule": "zero-bubble"}),
    ],
)
def test_some_layers_train_as_one_device(scanned, pins):
    task = language_task(layers=4, scanned=scanned)
    assert_matches(task, [tokens(8)], **{"remat": "full", "remat_layers": 1} | pins)


def test_frozen_layers_may_be_recomputed():
    task = dataclasses.replace(language_task(layers=3), frozen=["blocks/[01]/.*"])
    trainer = mw.Trainer(task, plan_for(task, data=2, remat="full", remat_layers=2))
    before, (_, after) = by_path(trainer.model()), plain_loop(task, [tokens(8)])
    trainer.step(tokens(8))
    for path, array in by_path(trainer.model()).items():
        close(array, (before if path.startswith(("blocks/0", "blocks/1")) else after)[path], path)


def test_each_layer_adds_the_same_work():
    task = language_task(layers=4)

    def matmuls(**pins):
        (program,) = mw.check(task, plan_for(task, **pins)).programs
        return program.as_text().count(" dot(")

    none, one, three = matmuls(), *(matmuls(remat="full", remat_layers=n) for n in (1, 3))
    assert three - none == 3 * (one - none) > 0
