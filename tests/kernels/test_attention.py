"""Attention in tiles trains as the plain loop does, however it is written and whatever the plan."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from attention_forms import FORMS, batch_of, behind, mixed, scores_of, task_of
from flax import linen, nnx
from kernel_plans import PLANS, equations, largest_array, notes_after_matching
from oracle import assert_matches_when_rounded, plan_for

import meshwright as mw
from meshwright.kernels import sizes

SKIPPING = {"causal", "numpy_mask", "added_mask", "window", "packed", "by_jax", "by_nnx", "scanned"}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_fused(name):
    notes = notes_after_matching(task_of(FORMS[name], batch_of()))
    assert "Fused attention" in notes
    assert "in tiles" in notes
    assert "skip" in notes or name not in SKIPPING


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_drawn_shapes_and_plans(seed):
    random, name = np.random.default_rng(seed), list(FORMS)[seed]
    pins = PLANS[random.integers(len(PLANS))]
    batch = batch_of(int(random.integers(5, 9)), 4 * int(random.integers(2, 5)), seed)
    task = task_of(FORMS[name], batch, layers=pins.get("stages", 1))
    draws = pins.get("microbatches", 1) if "dropout" in name else 1
    assert "in tiles" in notes_after_matching(task, loop_microbatches=draws, **pins)


@pytest.mark.parametrize("pins", [{"data": 3}, {"data": 2, "tensor": 2}], ids=str)
def test_dropout_draws_as_on_one_device(pins):
    assert "in tiles" in notes_after_matching(task_of(FORMS["dropout"], batch_of(5)), **pins)


def test_in_16_bits():
    task = task_of(FORMS["packed"], batch_of(), compute_dtype="bfloat16")
    assert "in tiles" in " ".join(assert_matches_when_rounded(task, task.batch).plan.notes)


X = batch_of()["x"]
CAUSAL = np.tri(X.shape[1], dtype=bool)
LINEN = linen.MultiHeadDotProductAttention(4)
HAIKU = hk.without_apply_rng(
    hk.transform(
        lambda x: hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())(
            x, x, x, CAUSAL[None, None]
        )
    )
)
LAYERS = {
    "NNX": (
        lambda key: nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(key)),
        lambda layer, x: layer(x, mask=nnx.make_causal_mask(x[..., 0])),
    ),
    "Linen": (
        lambda key: LINEN.init(key, X),
        lambda w, x: LINEN.apply(w, x, mask=linen.make_causal_mask(x[..., 0])),
    ),
    "Haiku": (lambda key: HAIKU.init(key, X), HAIKU.apply),
    "Equinox": (
        lambda key: eqx.nn.MultiheadAttention(4, 32, key=key),
        lambda layer, x: jax.vmap(lambda row: layer(row, row, row, CAUSAL))(x),
    ),
    "Keras": (
        lambda key: keras.layers.MultiHeadAttention(4, 8),
        lambda layer, x: layer(x, x, use_causal_mask=True),
    ),
    "Keras, grouped": (
        lambda key: keras.layers.GroupQueryAttention(8, 4, 2),
        lambda layer, x: layer(x, x, use_causal_mask=True),
    ),
    "Keras, with dropout": (
        lambda key: keras.layers.MultiHeadAttention(4, 8, dropout=0.2),
        lambda layer, x: layer(x, x, use_causal_mask=True, training=True),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_frameworks_own_layers(name):
    init, call = LAYERS[name]
    task = mw.Task(init, lambda model, x: jnp.sin(call(model, x)).mean(), optax.sgd(1.0), X)
    plan = plan_for(task, data=2)
    assert "that skip" in " ".join(plan.notes)
    report = mw.verify(task, plan)
    assert report, str(report)


@pytest.mark.parametrize(
    "name", ["packed", "learned_bias", "bias_by_matmul", "two_terms", "dropout", "scanned"]
)
def test_no_array_is_tokens_by_tokens(name):
    batch = batch_of(2, tokens := 256)
    task = task_of(FORMS[name], {"x": batch["x"], "segments": batch["segments"]})
    assert largest_array(task, plan_for(task)) < tokens**2
    assert largest_array(task, plan_for(task, fuse=False)) > tokens**2


def test_selective_recomputation_keeps_the_output():
    def loops(remat):
        task = task_of(FORMS["unmasked"], batch_of(), layers=2)
        found = equations(task, plan_for(task, remat=remat))
        return sum(each.primitive.name == "while" for each in found)

    assert loops("none") == loops("selective") < loops("full")


def weights_of(q, k):
    return jax.nn.softmax(jnp.where(behind(q) >= 0, scores_of(q, k), -1e9))


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (lambda q, k, v: mixed(w := weights_of(q, k), v) + w[:, 0, 0].std(), "reads the whole"),
        (lambda q, k, v: mixed(w := weights_of(q, k), v) * mixed(w, k), "more than the values"),
        (lambda q, k, v: mixed(weights_of(q, k).cumsum(2), v), "cumsum reads the whole array"),
        (lambda q, k, v: mixed(nnx.softmax(scores_of(q, k).at[..., 0].set(0)), v), "scatter reads"),
    ],
)
def test_a_near_miss_runs_as_written_and_says_why(attend, reason):
    notes = notes_after_matching(task_of(attend, batch_of()))
    assert "Not fused: 1 call" in notes
    assert reason in notes


def test_small_scores_run_as_written(monkeypatch):
    monkeypatch.setattr(sizes, "AS_WRITTEN_BYTES", 2**20)
    task = task_of(FORMS["causal"], batch_of())
    assert "runs as written" in " ".join((plan := plan_for(task)).notes)
    assert all(each.primitive.name != "while" for each in equations(task, plan))
