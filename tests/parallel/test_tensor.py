"""The layouts that the planner derives, its notes, and what it tells the estimate."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from tensor_models import (
    CUTS,
    LENGTH,
    ROWS,
    WIDTH,
    attend,
    attention_task,
    derive,
    function_task,
    fused_task,
    language,
    signals,
    split_dims,
)
from toys import language_task

import meshwright as mw
from meshwright import models
from meshwright.task import traced


def note_on(path, found):
    (note,) = [note for note in found.notes if f"'{path}'" in note]
    return note


def module_task(init, batch=None):
    def loss(model, batch):
        return jnp.square(model(batch["x"])).mean()

    return mw.Task(init, loss, optax.sgd(0.1), batch or signals())


def test_gpt2_gets_megatrons_layouts():
    columns = ["attention/query", "attention/key", "attention/value", "mlp/up"]
    block = {f"{name}/kernel": 1 for name in columns} | {f"{name}/bias": 0 for name in columns}
    block |= {"attention/out/kernel": 0, "mlp/down/kernel": 0}
    expected = {f"blocks/{i}/{path}": axis for i in range(2) for path, axis in block.items()}
    assert split_dims(language("GPT2", layers=2), 4) == {**expected, "tokens/embedding": 0}


@pytest.mark.parametrize(("degree", "keys"), [(2, ["key", "value"]), (4, [])])
def test_llama_splits_its_key_heads_only_where_they_divide(degree, keys):
    columns = ["mlp/gate", "mlp/up", *(f"attention/{name}" for name in ["query", *keys])]
    expected = {f"blocks/0/{name}/kernel": 1 for name in columns}
    expected |= {"blocks/0/attention/out/kernel": 0, "blocks/0/mlp/down/kernel": 0}
    expected |= {"tokens/embedding": 0, "head/kernel": 1}
    task = language("Llama", key_heads=2)
    assert split_dims(task, degree) == expected
    assert any("2 key heads" in note for note in derive(task, degree).notes) == (not keys)


def test_grouped_queries_are_split_within_their_groups():
    task = attention_task(heads=8, key_heads=2)
    assert split_dims(task, 4) == {"q": 1, "o": 0}
    assert "2 key heads" in note_on("k", derive(task, 4))


def test_a_head_is_never_split_in_two():
    assert split_dims(attention_task(heads=2, key_heads=2, size=4), 4) == {}


@pytest.mark.parametrize("cut", CUTS)
def test_a_fused_projection_is_split_by_heads(cut):
    assert split_dims(fused_task(cut), 4) == {"qkv": 1, "bias": 0, "o": 0}
    assert split_dims(fused_task(cut), 8) == {}


def test_a_fused_projection_with_an_axis_for_its_parts():
    def fn(w, x):
        parts = jnp.einsum("bsd,dphk->bsphk", x, w["qkv"]) + w["bias"]
        mixed = jax.nn.dot_product_attention(*(parts[:, :, i] for i in range(3)))
        return jnp.einsum("bshk,hkd->bsd", mixed, w["o"])

    task = function_task(fn, qkv=(WIDTH, 3, 6, 2), bias=(3, 6, 2), o=(6, 2, WIDTH))
    assert split_dims(task, 3) == {"qkv": 2, "bias": 1, "o": 0}


@pytest.mark.parametrize(("heads", "axis"), [(4, 1), (3, None)])
def test_flaxs_attention_is_split_by_heads_or_not_at_all(heads, axis):
    task = module_task(
        lambda: nnx.MultiHeadAttention(heads, WIDTH, 4 * heads, decode=False, rngs=nnx.Rngs(0))
    )
    found = split_dims(task)
    assert [found.get(f"{name}/kernel") for name in ("query", "key", "value")] == [axis] * 3
    assert found.get("out/kernel") == (axis and 0)


def test_a_chain_of_layers_alternates_columns_and_rows():
    def fn(w, x):
        for name in "abcd":
            x = jnp.tanh(x @ w[name])
        return x

    task = function_task(fn, **dict.fromkeys("abcd", (WIDTH, WIDTH)))
    assert split_dims(task) == {"a": 1, "b": 0, "c": 1, "d": 0}


def test_layers_that_are_called_twice_or_share_a_bias_are_still_paired():
    def fn(w, x):
        for up, down in ("ab", "cd", "ab"):
            x = x + jnp.tanh(x @ w[up] + w["shared"]) @ w[down]
        return x

    shapes = dict.fromkeys("ac", (WIDTH, 4)) | dict.fromkeys("bd", (4, WIDTH))
    expected = {"a": 1, "b": 0, "c": 1, "d": 0, "shared": 0}
    assert split_dims(function_task(fn, shared=(4,), **shapes)) == expected


def test_a_scanned_stack_keeps_its_layers_whole():
    expected = {"blocks/up/kernel": 2, "blocks/up/bias": 1, "blocks/down/kernel": 1}
    assert split_dims(language_task(scanned=True)) == {**expected, "embed/embedding": 0}


def test_convolutions_are_split_by_channels_with_their_statistics():
    config = models.ResNetConfig(classes=5, stem_width=4, widths=(8, 16), depths=(1, 1))
    task = module_task(lambda: models.ResNet(config, rngs=nnx.Rngs(0)), signals(2, (8, 8, 3)))
    found, shapes = split_dims(task), traced(task).abstract_model.shapes
    kernels = [found.get(path) for path, array in shapes.items() if array.ndim == 4]
    assert set(kernels) == {2, 3}
    assert any(path.endswith("/mean") for path in found)


def test_a_depthwise_convolution_stays_inside_a_region():
    def init():
        rngs = nnx.Rngs(0)
        depthwise = nnx.Conv(32, 32, 3, feature_group_count=32, use_bias=False, rngs=rngs)
        up, down = (nnx.Conv(*n, 1, use_bias=False, rngs=rngs) for n in [(WIDTH, 32), (32, WIDTH)])
        return nnx.Sequential(up, depthwise, down)

    expected = {"layers/0/kernel": 2, "layers/1/kernel": 2, "layers/2/kernel": 1}
    assert split_dims(module_task(init)) == expected


def test_a_vocabulary_that_does_not_divide_is_stored_by_width_and_its_logits_are_split():
    task = language("GPT2", vocabulary=33)
    found = derive(task, 4)
    assert found.layouts["tokens/embedding"] == P(None, "tensor")
    assert "Pad to 36" in note_on("tokens/embedding", found)
    assert {axis for v, axis in found.split.items() if v.shape == (ROWS, LENGTH, 33)} == {2}


def test_pins_win_and_the_rest_follows_them():
    def fn(w, x):
        return jnp.tanh(jnp.tanh(x @ w["a"]) @ w["b"]) @ w["c"]

    task = function_task(fn, **dict.fromkeys("abc", (WIDTH, WIDTH)))
    assert split_dims(task, pinned={"b": P(None, "tensor")}) == {"a": 1, "c": 0}
    assert "b" not in split_dims(task, pinned={"b": P()})


def test_every_replicated_variable_has_a_note():
    task = language("Llama", key_heads=1, mlp_width=10, vocabulary=7, mlp_bias=True)
    plan = mw.plan(task, mw.Cluster.local(4), tensor=4)
    whole = [path for path in traced(task).abstract_model.shapes if path not in plan.layouts]
    assert all(note_on(path, plan) for path in whole)
    assert "Pad that to 12" in note_on("blocks/0/mlp/up/kernel", plan)


def test_a_sequence_that_does_not_divide_has_a_note():
    def fn(w, x):
        return x + attend(x @ w["q"], x @ w["q"], x @ w["q"], 4) @ w["o"]

    for length, noted in [(7, True), (8, False)]:
        task = function_task(fn, signals(4, (length, WIDTH)), q=(WIDTH, WIDTH), o=(WIDTH, WIDTH))
        notes = derive(task, sequence_parallel=True).notes
        assert any("sequence_parallel" in note for note in notes) == noted


@pytest.mark.parametrize(
    ("sequence_parallel", "kinds"),
    [(False, ["all_reduce"]), (True, ["all_gather", "reduce_scatter"])],
)
def test_the_estimate_sees_two_collectives_for_each_layer_and_pass(sequence_parallel, kinds):
    task = language("GPT2", layers=2)
    found = derive(task, 4, sequence_parallel=sequence_parallel)
    large = [c for c in found.collectives if c.value.size >= ROWS * LENGTH * WIDTH]
    # The embedding adds one in the forward pass, and the head one in the backward pass.
    counts = collections.Counter(c.kind for c in large)
    assert counts == dict.fromkeys(kinds, 2 * 4 + 2)
    assert sum(c.backward for c in large) == len(large) / 2
    ops = traced(task).loss_graph(traced(task).example, True).graph.ops
    assert all(op in found.divided for op in ops if op.name == "dot_general")
    norms = [op in found.divided for op in ops if op.name == "rsqrt"]
    np.testing.assert_array_equal(norms, [sequence_parallel] * 5)
