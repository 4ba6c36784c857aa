"""Faults that distributed trainers are known for, each on an input that is worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, close, plan_for

import meshwright as mw

SGD = optax.sgd(1.0)


def shard(array):
    return array.addressable_shards[0].data.shape


def task_of(init, optimizer=SGD):
    def loss(weights, x):
        return sum((jnp.sin(w) * x.mean()).sum() for w in jax.tree.leaves(weights))

    return mw.Task(init, loss, optimizer, np.ones(8, np.float32))


def scaled(loss, batch, **pins):
    """A trainer of one weight, which starts at 1."""
    task = mw.Task(lambda: 1.0, loss, SGD, batch)
    return mw.Trainer(task, plan_for(task, **pins))


def test_a_rule_that_matches_nothing_is_an_error():
    task = task_of(lambda: {"dense": {"kernel": jnp.ones((4, 8))}})
    with pytest.raises(mw.Error, match=r"'dence/kernel'.*nearest paths are 'dense/kernel'"):
        plan_for(task, tensor=2, layouts={"dence/kernel": P(None, "tensor")})
    plan = plan_for(task, tensor=2, layouts={"dense/kernel": P(None, "tensor")})
    assert shard(mw.Trainer(task, plan).variables["dense/kernel"]) == (4, 4)


def test_a_loose_rule_that_catches_an_adapter_is_an_error():
    task = task_of(lambda: {"query": {"kernel": jnp.ones((2, 4, 4)), "lora": jnp.ones((2, 4))}})
    with pytest.raises(mw.Error, match=r"'query/\.\*' does not fit 'query/lora'.*rank 3.*rank 2"):
        plan_for(task, tensor=2, layouts={"query/.*": P(None, "tensor", None)})
    plan = plan_for(task, tensor=2, layouts={"query/kernel": P(None, "tensor", None)})
    assert [shard(x) for x in mw.Trainer(task, plan).variables.values()] == [(2, 2, 4), (2, 4)]


@pytest.mark.parametrize(
    ("optimizer", "pins", "shapes"),
    [
        (optax.adam(0.1), {"tensor": 4, "layouts": {"w": P("tensor")}}, [(), (2, 4), (2, 4)]),
        (optax.adam(0.1), {"data": 4, "shard": "optimizer"}, [(), (2, 4), (2, 4)]),
        (
            optax.adafactor(0.1, min_dim_size_to_factor=2),
            {"tensor": 4, "layouts": {"w": P("tensor", None)}},
            [(), (4,), (8,), (1,)],
        ),
    ],
)
def test_slots_are_laid_out_like_their_weight(optimizer, pins, shapes):
    task = task_of(lambda: {"w": jnp.linspace(0, 1, 32).reshape(8, 4)}, optimizer)
    trainer = assert_matches(task, [task.batch] * 2, **pins)
    assert [shard(slot) for slot in trainer.slots.values()] == shapes
    assert len(trainer.slots["0/count"].sharding.device_set) == 4


@pytest.mark.parametrize("loaded", [False, True])
def test_no_device_holds_the_whole_of_a_split_weight(loaded, monkeypatch):
    shape, programs, jit = (1024, 1024), [], jax.jit

    def watched(fn, **options):
        def call(*args):
            programs.append(jit(fn, **options).lower(*args).compile().as_text())
            return jit(fn, **options)(*args)

        return call if "out_shardings" in options else jit(fn, **options)

    stored = np.ones(shape, np.float32)
    task = task_of(lambda key: {"w": stored if loaded else jax.random.normal(key, shape)})
    plan = plan_for(task, data=8, shard="weights")
    monkeypatch.setattr(jax, "jit", watched)
    weight = mw.Trainer(task, plan).variables["w"]
    assert {part.data.nbytes for part in weight.addressable_shards} == {512 * 1024}
    assert programs
    assert not any("[1024,1024]" in text for text in programs)
    assert [x for x in jax.live_arrays() if x.shape == shape and shard(x) == shape] == []


def test_initial_values_do_not_depend_on_the_mesh():
    task = task_of(lambda key: {"w": jax.random.normal(key, (8, 8))})
    plans = [
        plan_for(task, data=data, tensor=tensor, layouts={"w": P("data", "tensor")})
        for data, tensor in [(1, 1), (4, 1), (2, 2), (1, 4)]
    ]
    assert len({np.asarray(mw.Trainer(task, p).variables["w"]).tobytes() for p in plans}) == 1


def test_a_short_last_batch_counts_once():
    values = np.arange(1, 8, dtype=np.float32)
    trainer = scaled(lambda w, x: ((w * x).mean(), w * x), values[:4], data=2)
    result = trainer.evaluate([values[:4], values[4:]])
    assert (result.rows, result.loss, result.aux.tolist()) == (7, 4, values.tolist())


def test_a_replica_with_nothing_to_count():
    def loss(w, batch):
        return (w * batch[0] * batch[1]).sum() / jnp.maximum(batch[1].sum(), 1)

    values = np.float32([2, 4])
    for mask, expected in [(np.ones(2), 3), (np.zeros(2), 0)]:
        result = scaled(loss, (values, mask), data=4).step((values, mask))
        assert (result.loss, result.grad_norm) == (expected, expected)


def test_accumulation_weights_tokens():
    batch = np.float32([[4, 9, 9], [0, 0, 0]]), np.array([[1, 0, 0], [1, 1, 1]], bool)
    result = scaled(lambda w, b: (w * b[0]).mean(where=b[1]), batch, microbatches=2).step(batch)
    assert (result.loss, result.grad_norm) == (1, 1)


def test_a_contrastive_loss_sees_every_negative():
    def loss(w, x):
        return -jnp.diag(jax.nn.log_softmax(w * x @ x.T)).mean()

    batch = np.ones((4, 2), np.float32)
    free = scaled(loss, batch, data=2, microbatches=None)
    assert free.plan.microbatches == 1
    close(free.step(batch).loss, np.log(4))
    pinned = scaled(loss, batch, microbatches=2)
    close(pinned.step(batch).loss, np.log(4))
    assert not any("row-weighted mean" in note for note in pinned.plan.notes)


def test_padding_rows_are_not_evaluated():
    right = np.float32([1, 1, 1, 0, 0])
    close(scaled(lambda w, x: (w * x).mean(), right, data=4).evaluate(right).loss, 0.6)


def test_masks_differ_between_rows_and_agree_within_a_tensor_group():
    def loss(w, x, key):
        kept = jax.random.bernoulli(key, 0.5, x.shape) * x * w["w"]
        return kept.mean(), kept

    task = mw.Task(lambda: {"w": jnp.ones(64)}, loss, SGD, np.ones((2, 64), np.float32))
    assert_matches(task, [task.batch], data=2, tensor=2, layouts={"w": P("tensor")})
    first, second = mw.Trainer(task, plan_for(task, data=2)).step(task.batch).aux
    assert (first != second).any()
