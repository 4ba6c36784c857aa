"""Derived tensor layouts at work: one device's results, and no more traffic than Megatron's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_matches, close, plan_for
from tensor_models import (
    WIDTH,
    attention_task,
    cross_entropy,
    function_task,
    fused_task,
    language,
    signals,
    text,
    traffic,
)
from toys import language_task, token_losses, tokens

import meshwright as mw

pytestmark = pytest.mark.timeout(300)


def test_llama_equals_one_device_where_key_heads_vocabulary_and_rows_do_not_divide():
    task = language("Llama", text(rows=3, vocabulary=33), key_heads=2, vocabulary=33)
    assert_matches(task, [task.batch], data=2, tensor=4, sequence_parallel=True)


@pytest.mark.parametrize(
    ("model", "pins"),
    [
        ({"scanned": True}, {"microbatches": 2, "remat": "full", "shard": "optimizer"}),
        ({"layers": 1, "dropout": 0.5}, {"shard": "weights", "regather": True}),
        ({"layers": 1}, {"stages": 2, "microbatches": 2}),
    ],
)
def test_split_sequences_combine_with_other_settings(model, pins):
    task = language_task(lambda model, batch: token_losses(model, batch)[0].mean(), **model)
    assert_matches(task, [tokens(8, length=4)], data=2, tensor=2, sequence_parallel=True, **pins)


@pytest.mark.parametrize(("cut", "rows"), [("split", 8), ("slices", 1), ("indexed", 8)])
def test_a_fused_projection_equals_one_device(cut, rows):
    task = fused_task(cut, signals(rows))
    assert_matches(task, [task.batch], tensor=4)


def test_convolutions_with_batch_statistics_equal_one_device():
    def init():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs),
            nnx.relu,
            nnx.Conv(8, 4, (1, 1), rngs=rngs),
        )

    batch = signals(4, (4, 4, 3))
    task = mw.Task(init, lambda m, b: jnp.square(m(b["x"])).mean(), optax.sgd(0.1), batch)
    trainer = assert_matches(task, [batch], data=2, tensor=2)
    assert trainer.variables["layers/1/mean"].addressable_shards[0].data.shape == (4,)


@pytest.mark.parametrize("seed", range(3))
def test_any_pinned_layouts_equal_one_device(seed):
    def fn(w, x):
        gate, up = jnp.split(x @ w["a"], 2, axis=-1)
        return (x + (jnp.tanh(gate) * up) @ w["b"]) @ w["c"]

    rng = np.random.default_rng(seed)
    task = function_task(fn, a=(WIDTH, 24), b=(12, WIDTH), c=(WIDTH, 6))
    layouts = {name: (P(), P("tensor"), P(None, "tensor"))[rng.integers(3)] for name in "abc"}
    pins = {"data": 1 + seed % 2, "tensor": 2, "sequence_parallel": seed > 0}
    assert_matches(task, [task.batch], layouts=layouts, **pins)


def test_one_key_head_is_replicated_and_the_query_heads_are_split():
    task = attention_task(heads=4, key_heads=1)
    trainer = assert_matches(task, [task.batch], tensor=2)
    held = {path: x.addressable_shards[0].data.shape for path, x in trainer.variables.items()}
    assert held == {"q": (WIDTH, 2 * 2), "k": (WIDTH, 2), "v": (WIDTH, 2), "o": (2 * 2, WIDTH)}


def test_three_heads_stay_whole_on_two_devices_and_the_notes_say_why():
    task = attention_task(heads=3, key_heads=1)
    trainer = assert_matches(task, [task.batch], tensor=2)
    assert all(x.is_fully_replicated for x in trainer.variables.values())
    assert any("'q'" in note and "3 heads" in note for note in trainer.plan.notes)


def seven_words():
    def loss(w, batch):
        logits = w["table"][batch["inputs"]] @ w["head"]
        return cross_entropy(lambda _: logits, batch), logits

    weights = {"table": np.ones((7, 4), np.float32), "head": np.zeros((4, 7), np.float32)}
    return mw.Task(lambda: weights, loss, optax.sgd(0.1), text())


def test_a_vocabulary_of_seven_on_two_devices_has_seven_logits():
    task = seven_words()
    result = mw.Trainer(task, plan_for(task, tensor=2)).step(task.batch)
    close(result.loss, math.log(7))
    assert result.aux.shape[-1] == 7


def test_a_pinned_layout_that_cannot_divide_names_the_weight():
    with pytest.raises(mw.Error, match=r"'head'.* 7, which 2 devices"):
        plan_for(seven_words(), tensor=2, layouts={"head": P(None, "tensor")})


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_an_index_outside_a_split_table_reads_what_it_does_on_one_device(mode):
    def loss(table, batch):
        found = table.at[batch["ids"]].get(mode=mode, fill_value=9.0, wrap_negative_indices=False)
        return jnp.square(found).mean()

    batch = {"ids": np.array([[-3, 0, 3, 4], [7, 8, 50, 5]], np.int32)}
    table = np.arange(16, dtype=np.float32).reshape(8, 2)
    task = mw.Task(lambda: {"t": table}, lambda w, b: loss(w["t"], b), optax.sgd(0.1), batch)
    trainer = assert_matches(task, [batch], tensor=2, sequence_parallel=True)
    assert trainer.plan.layouts["t"] == P("tensor", None)


@pytest.mark.parametrize("data", [1, 2])
def test_sums_in_bfloat16_compile(data, compiled_step):
    def loss(w, batch):
        return jnp.square(jnp.tanh(batch["x"] @ w["a"]) @ w["b"]).mean()

    weights = dict.fromkeys("ab", np.ones((WIDTH, WIDTH), np.float32))
    task = mw.Task(lambda: weights, loss, optax.sgd(0.1), signals(), compute_dtype="bfloat16")
    plan = plan_for(task, data=data, tensor=2, sequence_parallel=True)
    assert traffic(compiled_step(task, plan), 2)["reduce-scatter"] > 0


MEGATRON = mw.LayoutMap(
    {
        ".*(query|key|value|up|gate|head)/kernel": P(None, "tensor"),
        ".*(query|key|value|up|gate)/bias": P("tensor"),
        ".*(out|down)/kernel|tokens/embedding": P("tensor", None),
    }
)


def by_hand(task, degree):
    """The compiled gradient under Megatron's layouts, in plain JAX."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:degree]), ("tensor",))
    graphdef, state = nnx.split(nnx.eval_shape(task.init))
    state = nnx.as_pure(state)

    def layout(keys, _):
        return NamedSharding(mesh, MEGATRON[jax.tree_util.keystr(keys, simple=True, separator="/")])

    layouts, whole = jax.tree.map_with_path(layout, state), NamedSharding(mesh, P())
    step = jax.value_and_grad(lambda state, batch: task.loss(nnx.merge(graphdef, state), batch))
    jitted = jax.jit(step, in_shardings=(layouts, whole), out_shardings=(whole, layouts))
    return jitted.lower(state, task.batch).compile().as_text()


@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_traffic_is_within_a_tenth_of_megatrons(name, compiled_step):
    rows, length, width, degree = 4, 32, 32, 4
    task = language(name, text(rows, length), width=width)
    # Shoeybi et al. (2019): four all-reduces for a layer, one for the embedding, one for the head.
    on_paper = (4 + 2) * 2 * (degree - 1) / degree * rows * length * width * 4
    written = sum(traffic(by_hand(task, degree), degree).values())
    for sequence_parallel in (False, True):
        plan = plan_for(task, tensor=degree, sequence_parallel=sequence_parallel)
        sent = traffic(compiled_step(task, plan), degree)
        assert on_paper <= sum(sent.values()) <= 1.1 * min(on_paper, written)
        assert (sent["reduce-scatter"] > 0.4 * on_paper) == sequence_parallel


def test_a_fused_projection_moves_its_weight_and_not_its_activations(compiled_step):
    task = fused_task("split", signals(64))
    sent = traffic(compiled_step(task, plan_for(task, tensor=4)), 4)
    assert sum(sent.values()) - sent["all-reduce"] < 3 * WIDTH * WIDTH * 4


def test_selective_recomputation_does_not_repeat_a_sum(compiled_step):
    task = language_task(layers=1)
    task = mw.Task(task.init, task.loss, task.optimizer, tokens(8, length=4))
    plans = [
        plan_for(task, tensor=2, sequence_parallel=True, remat=remat)
        for remat in ("none", "selective")
    ]
    plain, selective = (compiled_step(task, p, False).count("reduce_scatter") for p in plans)
    assert selective == plain > 0
