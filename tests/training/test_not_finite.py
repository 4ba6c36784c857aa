"""A step that is not finite changes nothing, and float16 scales its loss."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import by_path, close, host, plain_loop, plan_for
from training import resumable

import meshwright as mw
from meshwright.training import stepping

PLANS = {
    "one device": {},
    "sharded": {"data": 2, "shard": "weights"},
    "stages": {"stages": 2, "data": 2, "shard": "optimizer"},
}


class Rooted(nnx.Module):
    """With statistics and dropout. A row whose `gate` is negative gives `last` a NaN gradient."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)


def rooted_loss(model, batch):
    out = model.last(model.drop(model.norm(model.first(batch["x"]))))
    h = batch["gate"] * (1 + model.last.bias[0] ** 2)
    return (out**2).mean() + jnp.where(h > 0, jnp.sqrt(h), 0).mean()


def rows(seed, **odd):
    x = np.random.default_rng(seed).standard_normal((4, 4), np.float32)
    return {"x": x, "gate": np.ones(4, np.float32), **odd}


BAD_GRADIENT = rows(9, gate=np.array([1, 1, 1, -1], np.float32))
BAD_LOSS = rows(9, x=np.full((4, 4), np.nan, np.float32))
GOOD = [rows(seed) for seed in range(4)]


def rooted(optimizer=None):
    return mw.Task(Rooted, rooted_loss, optimizer or optax.sgd(0.1, momentum=0.9), GOOD[0])


def state(trainer):
    arrays = {**trainer.variables, **trainer.slots}
    return trainer.steps, {path: host(array).tobytes() for path, array in arrays.items()}


def assert_model(trainer, arrays):
    for path, array in by_path(trainer.model()).items():
        close(array, arrays[path], path)


@pytest.mark.parametrize("plan", PLANS)
def test_bad_steps_change_nothing_and_fit_saves_the_last_good_one(plan, tmp_path):
    task = rooted()
    trainer = mw.Trainer(task, plan_for(task, **PLANS[plan]))
    expected, arrays = plain_loop(task, GOOD)
    # Nothing is read in between, so the third is dispatched before the second is seen.
    results = [trainer.step(batch) for batch in (GOOD[0], BAD_GRADIENT, GOOD[1])]
    assert np.isfinite(results[1].loss)
    assert np.isnan(results[1].grad_norm)
    close(results[2].loss, expected[1][0])
    before = state(trainer)
    assert np.isnan(trainer.step(BAD_LOSS).loss)
    assert state(trainer) == before
    assert trainer.steps == 2

    data = iter([GOOD[2], BAD_GRADIENT, GOOD[3]])
    with pytest.raises(mw.Error, match=r"(?s)nan at step 4.*not finite for 'last/bias'\. "):
        trainer.fit(data, checkpoints=tmp_path, progress=False)
    record = json.loads((tmp_path / "000001-step-3" / "checkpoint.json").read_text())
    assert (trainer.steps, record["data"]["batches"]) == (3, 1)
    trainer.fit(data, progress=False)  # The batch that was dispatched in vain is still there.
    assert_model(trainer, arrays)


@pytest.mark.parametrize("plan", ["sharded", "stages"])
@pytest.mark.parametrize(
    "wrap", [lambda o: optax.apply_if_finite(o, 3), lambda o: optax.chain(optax.zero_nans(), o)]
)
def test_an_optimizer_that_deals_with_it_works_as_in_the_plain_loop(plan, wrap):
    task = rooted(wrap(optax.sgd(0.1, momentum=0.9)))
    batches = [GOOD[0], BAD_GRADIENT, GOOD[1], GOOD[2], BAD_GRADIENT]
    trainer = mw.Trainer(task, plan_for(task, **PLANS[plan]))
    history = trainer.fit(batches, progress=False)
    expected, arrays = plain_loop(task, batches)
    assert [record["step"] for record in history] == [1, 2, 3, 4, 5]
    close([record["loss"] for record in history], [loss for loss, _, _ in expected])
    assert_model(trainer, arrays)


def scalar_task(optimizer, loss=lambda w, x: (w["w"] * x).sum(), **options):
    init = lambda: {"w": np.ones(2, np.float32)}  # noqa: E731
    return mw.Task(init, loss, optimizer, np.ones((1, 2), np.float32), **options)


def filled(*values):
    return [np.full((1, 2), value, np.float32) for value in values]


@pytest.mark.parametrize(
    ("optimizer", "last_good"),
    [(optax.apply_if_finite(optax.sgd(0.1), 1), 2), (optax.MultiSteps(optax.sgd(0.1), 4), 1)],
)
def test_an_optimizer_that_gives_up_or_only_stores_the_gradient_is_stopped(optimizer, last_good):
    trainer = mw.Trainer(scalar_task(optimizer), mw.Plan())
    with pytest.raises(mw.Error, match=f"loss is nan at step {last_good + 1}"):
        trainer.fit(filled(1, np.nan, np.nan, 1), progress=False)
    assert trainer.steps == last_good
    assert all(np.isfinite(x).all() for x in (trainer.variables | trainer.slots).values())


def test_an_infinite_loss_stops_fit_though_its_gradient_is_finite():
    task = scalar_task(optax.sgd(0.1), lambda w, x: w["w"].sum() + x.sum())
    trainer = mw.Trainer(task, mw.Plan())
    with pytest.raises(mw.Error, match="loss is inf at step 2"):
        trainer.fit(filled(1, np.inf), progress=False)
    close(trainer.model()["w"], [0.9, 0.9])


def test_a_finite_gradient_whose_norm_overflows_is_applied():
    trainer = mw.Trainer(scalar_task(optax.sgd(1e-26)), mw.Plan())
    assert trainer.fit(filled(1e25), progress=False)[0]["grad_norm"] == np.inf
    close(trainer.model()["w"], [0.9, 0.9])


def test_weights_that_an_update_spoilt_are_named():
    trainer = mw.Trainer(scalar_task(optax.sgd(np.nan)), mw.Plan())
    with pytest.raises(mw.Error, match="weights 'w' were not finite before"):
        trainer.fit(filled(1, 1), progress=False)


@pytest.mark.parametrize("plan", [{}, {"data": 2, "microbatches": 2}, {"stages": 2}])
def test_float16_keeps_gradients_that_would_vanish(plan):
    def tiny(model, batch):
        x = jnp.tanh(batch["x"] @ model["tied"]) @ model["blocks"][0]
        penalty = (model["tied"].astype("float32") ** 2).sum()
        return 1e-8 * (((x - batch["y"]).astype("float32") ** 2).mean() + penalty / 10)

    arguments = resumable.init, tiny, optax.sgd(1e7), resumable.batch(0)
    half, batches = mw.Task(*arguments, compute_dtype="float16"), list(resumable.batches(2))
    trainer = mw.Trainer(half, plan_for(half, **plan))
    history = trainer.fit(batches, progress=False)
    expected, arrays = plain_loop(mw.Task(*arguments), batches)
    norms = [record["grad_norm"] for record in history]
    np.testing.assert_allclose(norms, [norm for *_, norm in expected], rtol=1e-2)
    for path, array in trainer.model().items():
        np.testing.assert_allclose(array, arrays[path], atol=2e-3)


def test_float16_moves_nearly_all_of_a_large_vocabulary():
    def init(key):
        return {"table": 0.02 * jax.random.normal(key, (50257, 2))}

    def loss(model, ids):
        logits = model["table"][ids] @ model["table"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), ids).mean()

    ids = np.random.default_rng(0).integers(50257, size=(8, 256))
    task = mw.Task(init, loss, optax.adam(1e-2, eps=1e-12), ids, compute_dtype="float16")
    trainer = mw.Trainer(task, mw.Plan(microbatches=8))
    before = np.array(trainer.variables["table"])
    trainer.step(ids)
    assert (trainer.model()["table"] != before).mean() > 0.9


def test_kerass_mixed_float16_is_scaled_too():
    import keras

    def task(policy):
        def init():
            return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, dtype=policy)])

        def loss(model, batch):
            return 1e-9 * (model(batch["x"]).astype("float32") ** 2).mean()

        return mw.Task(init, loss, optax.sgd(0.1), GOOD[0])

    half, full = (
        mw.Trainer(task(p), mw.Plan()).step(GOOD[0]) for p in ("mixed_float16", "float32")
    )
    np.testing.assert_allclose(half.grad_norm, full.grad_norm, rtol=2e-2)


def half_task(optimizer):
    return scalar_task(optimizer, lambda w, x: (x @ w["w"]).sum(), compute_dtype="float16")


def test_an_overflow_skips_its_step_and_the_scale_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(stepping, "_STEPS_BEFORE_DOUBLING", 2)
    task = half_task(optax.sgd(2**-10))

    def scale():
        return json.loads(max(tmp_path.glob("0*/checkpoint.json")).read_text())["loss_scale"][
            "log2"
        ]

    trainer = mw.Trainer(task, mw.Plan())
    # The first finds the scale, 2**12, and loses nothing. The second needs 2**11.
    data = filled(8, 16, 16, 16)
    history = trainer.fit(data, 2, tmp_path, progress=False)
    assert [np.isfinite(record["grad_norm"]) for record in history] == [True, False]
    close(trainer.model()["w"], 1 - 8 / 1024)
    assert (trainer.steps, scale()) == (2, 11)
    resumed = mw.Trainer(task, mw.Plan())
    resumed.fit(data, 4, tmp_path, progress=False)
    close(resumed.model()["w"], 1 - 40 / 1024)
    assert scale() == 12


def test_an_overflow_at_the_least_scale_is_a_bad_step():
    def loss(w, x):
        return (x @ (w["w"] - 1)).astype("float32").sum() * 1e3

    trainer = mw.Trainer(scalar_task(optax.sgd(0.0), loss, compute_dtype="float16"), mw.Plan())
    with pytest.raises(mw.Error, match=r"(?s)at step 8,.*'w'.*try bfloat16"):
        trainer.fit(filled(1, *[100] * 20), progress=False)
    assert trainer.steps == 7  # The first found 2**6, and six were skipped on the way to 1.
