"""Steps, evaluation and `fit`."""

import gzip
import itertools
import json

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import by_path, close, plain_loop, plan_for
from toys import (
    Language,
    language_task,
    linear,
    linear_task,
    masked_mean,
    points,
    predict,
    tokens,
)

import meshwright as mw
from meshwright.text.figures import human_seconds


def trainer_for(task, **pins):
    return mw.Trainer(task, plan_for(task, **{"data": 2, **pins}))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_refused_batch_changes_nothing(stages):
    task = language_task(dropout=0.5)
    trainer = trainer_for(task, stages=stages)
    with pytest.raises(mw.Error, match=r"'ids' has 8 rows and 'mask' has 5"):
        trainer.step({**tokens(8), "mask": tokens(5)["mask"]})
    with pytest.raises(mw.Error, match="0 rows"):
        trainer.step(tokens(0))
    with pytest.raises(mw.Error, match="lacks 'mask'"):
        trainer.step({name: x for name, x in tokens(8).items() if name != "mask"})
    assert trainer.steps == 0
    close(trainer.step(tokens(8)).loss, plain_loop(task, [tokens(8)])[0][0][0])


def test_evaluation_is_in_inference_mode_and_changes_nothing():
    trainer = trainer_for(language_task(dropout=0.5), microbatches=2)
    before, model = by_path(trainer.model()), Language(dropout=0.5)
    model.eval()
    result = trainer.evaluate(tokens(7))
    jax.tree.map(close, (result.loss, result.aux), masked_mean(model, tokens(7)))
    jax.tree.map(np.testing.assert_array_equal, by_path(trainer.model()), before)
    assert trainer.steps == 0


def errors(p, b):
    return ((predict(p, b) - b["y"]) ** 2).sum(-1)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, b: (errors(p, b).mean() + (p["w"] ** 2).sum(), {"each": errors(p, b)}),
        lambda p, b: (errors(p, b).mean(where=b["mask"]), (errors(p, b).max(), b["mask"].sum())),
        lambda p, b: (
            errors(p, b).sum(),
            predict(p, b)[jnp.arange(len(b["x"])), b["label"]].mean(),
        ),
        lambda p, b: (jnp.sqrt(errors(p, b).mean()), None),
        lambda p, b: ((errors(p, b) * b["mask"] / b["mask"].sum()).sum(), jnp.median(errors(p, b))),
    ],
)
def test_a_data_set_is_evaluated_as_one_batch(loss):
    whole = points(9)
    batches = (jax.tree.map(lambda x, i=i: x[i : i + 4], whole) for i in (0, 4, 8))
    result = trainer_for(linear_task(loss)).evaluate(batches)
    jax.tree.map(close, (result.loss, result.aux), loss(linear(), whole))
    assert result.rows == 9


def test_a_data_set_of_several_lengths_is_weighted_by_tokens():
    def loss(model, batch):
        return jnp.square(model(batch["ids"])).mean()

    batches = [tokens(4, length=2), tokens(3, length=5)]
    result = trainer_for(language_task(loss)).evaluate(batches)
    close(result.loss, np.average([loss(Language(), b) for b in batches], weights=[8, 15]))


def test_a_data_set_whose_rows_interact_is_averaged_with_a_warning():
    def loss(p, b):
        return (errors(p, b) * jnp.roll(b["y"][:, 0], 1)).mean()

    batches = [points(4), points(2, 1)]
    with pytest.warns(UserWarning, match="row-weighted"):
        result = trainer_for(linear_task(loss)).evaluate(batches)
    close(result.loss, np.average([loss(linear(), b) for b in batches], weights=[4, 2]))


def test_batches_with_different_scalars_have_no_joint_value():
    first, second = ({**points(4), "scale": scale} for scale in (1.0, 2.0))
    task = mw.Task(linear, lambda p, b: errors(p, b).mean() * b["scale"], optax.sgd(0.1), first)
    with pytest.raises(mw.Error, match="differs between batches"):
        trainer_for(task).evaluate([first, second])


def test_many_shapes_earn_a_warning():
    trainer = trainer_for(linear_task(), data=1)
    for rows in range(1, 8):
        trainer.evaluate(points(rows))
    with pytest.warns(UserWarning, match="8 shapes"):
        trainer.evaluate(points(8))


BATCHES = [points(4, seed) for seed in range(4)]


def reusing_one_buffer():
    buffer = points(4)
    for batch in BATCHES:
        jax.tree.map(np.copyto, buffer, batch)
        yield buffer


@pytest.mark.parametrize(
    "source", [lambda: BATCHES, reusing_one_buffer, lambda: grain.MapDataset.source(BATCHES)]
)
def test_fit_takes_any_iterable(source):
    task = linear_task()
    history = trainer_for(task).fit(source(), progress=False)
    close([record["loss"] for record in history], [x[0] for x in plain_loop(task, BATCHES)[0]])


def test_fit_reads_no_batch_that_it_does_not_use():
    batches, trainer = iter(BATCHES), trainer_for(linear_task())
    trainer.fit(batches, steps=2, progress=False)
    assert trainer.steps == 2
    assert next(batches) is BATCHES[2]


def test_fit_shows_progress_and_evaluates(capsys):
    rate = optax.linear_schedule(0.5, 0.1, 2)
    task = language_task(optimizer=optax.inject_hyperparams(optax.sgd)(rate))
    trainer, seen = trainer_for(task), []
    history = trainer.fit(
        itertools.repeat(tokens(8)),
        steps=3,
        eval_batches=[tokens(8, 1)],
        on_step=lambda step, result: seen.append(step),
    )
    shown = capsys.readouterr()
    assert seen == [1, 2, 3]
    close([record["learning_rate"] for record in history], [0.5, 0.3, 0.1])
    close(history[-1]["eval_loss"], trainer.evaluate(tokens(8, 1)).loss)
    assert not shown.out
    for text in ("step 3/3", f"loss {history[-1]['loss']:.4f}", "lr 0.1", "tokens/s", "left"):
        assert text in shown.err


@pytest.mark.parametrize(("on_step", "lead"), [(None, [2, 3, 4, 4]), (print, [1, 2, 3, 4])])
def test_fit_reads_its_metrics_a_step_late_unless_it_has_on_step(on_step, lead):
    drawn, seen = [], []
    batches = (drawn.append(batch) or batch for batch in BATCHES)
    history = trainer_for(linear_task()).fit(
        batches, on_step=on_step, log=lambda record: seen.append((len(drawn), record)), prefetch=0
    )
    assert seen == list(zip(lead, history, strict=True))


@pytest.mark.parametrize("stages", [1, 2])
def test_each_batch_of_an_evaluation_draws_its_own_noise(stages):
    class Noisy(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)
            self.layers = nnx.Sequential(*(nnx.Linear(4, 4, rngs=self.rngs) for _ in range(2)))

    def loss(model, batch, key):
        noises = [jax.random.normal(k, batch["x"].shape) for k in (key, model.rngs.noise())]
        return model.layers(batch["x"] + sum(noises)).mean(), noises

    trainer = trainer_for(mw.Task(Noisy, loss, optax.sgd(0.1), points(4)), stages=stages)
    alone = trainer.evaluate(points(4)).aux
    for noise, first in zip(trainer.evaluate([points(4)] * 2).aux, alone, strict=True):
        close(noise[:4], first)
        assert not np.isclose(noise[4:], first).any()
    jax.tree.map(close, trainer.evaluate(points(4)).aux, alone)


def test_the_trainer_warns_of_interacting_rows_wherever_the_plan_came_from():
    def contrastive(p, b):
        return -jax.nn.log_softmax(predict(p, b) @ b["y"].T).diagonal().mean()

    def centred_midway(p, b):
        y = predict(p, b)
        return jnp.square((y - y.mean(0)) @ p["w"].T).mean()

    exact, inexact = linear_task(contrastive), linear_task(centred_midway)
    for plan in (mw.Plan(microbatches=4), plan_for(linear_task(), microbatches=4)):
        close(mw.Trainer(exact, plan).step(points(8)).loss, contrastive(exact.init(), points(8)))
        with pytest.warns(UserWarning, match="rows interact.*microbatches=4.*row-weighted"):
            trainer = mw.Trainer(inexact, plan)
        close(trainer.step(points(8)).loss, plain_loop(inexact, [points(8)], 4)[0][0][0])


def test_a_loss_that_is_not_finite_stops_fit():
    broken = {**points(4), "x": np.full((4, 4), np.nan, np.float32)}
    trainer = trainer_for(linear_task())
    with pytest.raises(mw.Error, match="nan at step 3"):
        trainer.fit([*BATCHES[:2], broken, *BATCHES], progress=False)


def test_a_bad_batch_stops_fit_in_its_turn():
    trainer = trainer_for(linear_task())
    with pytest.raises(mw.Error, match="0 rows"):
        trainer.fit([*BATCHES[:2], points(0), *BATCHES], progress=False)
    assert trainer.steps == 2


def test_fit_writes_a_profile_and_reports_its_speed(tmp_path, capsys):
    trainer, seen = trainer_for(linear_task()), []
    options = {"profile": tmp_path / "trace", "on_step": lambda step, _: seen.append(step)}
    history = trainer.fit([points(8)] * 5, progress=False, **options)
    (trace,) = (tmp_path / "trace").rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert any("hlo_op" in event.get("args", {}) for event in events)
    assert seen == [1, 2, 3, 4, 5]
    shown = capsys.readouterr().err
    assert f"Measured: step time {human_seconds(history[-1]['seconds'])}, MFU" in shown
    assert f"Estimated: step time {human_seconds(trainer.plan.estimate.step_seconds)}" in shown
    assert str(trace) in shown
    with pytest.raises(TypeError, match="profile must be"):
        trainer.fit([points(8)], profile=True)


def test_a_profile_names_its_own_trace_even_when_no_speed_is_measured(tmp_path, capsys):
    for other in ("sharded/plugins/profile/now", "plugins/profile/renamed"):
        (tmp_path / other).mkdir(parents=True)
        (tmp_path / other / "perfetto_trace.json.gz").touch()
    trainer = trainer_for(linear_task())
    trainer.fit([points(5)] * 2, progress=False, profile=tmp_path)
    (own,) = (t for t in tmp_path.rglob("perfetto_trace.json.gz") if t.stat().st_size)
    shown = capsys.readouterr().err
    assert "Give the task an example of the size" in shown
    assert f"Open '{own}'" in shown

    trainer.fit([points(8)], progress=False, profile=tmp_path)
    assert capsys.readouterr().err.endswith("Train for more steps.\n")
