"""`fit` resumes its own run, whatever may harmlessly have changed, and no other."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import close, plan_for
from training import resumable
from training.checkpoints import linen_run

import meshwright as mw

DATA = [np.full((2, 2), i, np.float32) for i in range(1, 9)]
ONES = np.ones(2, np.float32)


def trainer(init=lambda: {"w": ONES}, optimizer=None, **options):
    """Each step takes the rate times its batch's value from every weight."""

    def loss(model, x):
        return sum((w * x.mean()).sum() for w in jax.tree.leaves(model))

    return mw.Trainer(
        mw.Task(init, loss, optimizer or optax.sgd(1.0), DATA[0], **options), mw.Plan()
    )


def fit(trainer, steps, folder, data=DATA, **options):
    return [
        record["step"] for record in trainer.fit(data, steps, folder, progress=False, **options)
    ]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "other",
    [
        lambda: {"w": np.array([1, 2], np.float32)},
        lambda: {"w": jnp.asarray(2 * ONES, "bfloat16").astype("float32")},
        lambda key: {"w": jax.random.normal(key, (2,))},
    ],
)
def test_other_starting_weights_are_refused_until_restore_says_so(tmp_path, other):
    fit(trainer(), 2, tmp_path)
    stranger = trainer(other)
    before = np.array(stranger.variables["w"])
    for steps in (2, 3):
        with pytest.raises(mw.Error, match=r"(?s)other weights.*'w'.*trainer.restore"):
            fit(stranger, steps, tmp_path)
    assert (stranger.steps, names(tmp_path)) == (0, ["000001-step-2"])
    close(stranger.variables["w"], before)
    stranger.restore(tmp_path)
    assert fit(stranger, 3, tmp_path) == [3]
    assert fit(trainer(other), 4, tmp_path) == [4]


def test_a_large_memory_map_is_known_in_any_layout_and_type(tmp_path):
    weights = np.random.default_rng(0).standard_normal((300, 500)).astype(np.float16)
    np.save(tmp_path / "w.npy", weights.T.astype(np.float32))
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r").T
    fit(trainer(lambda: {"w": mapped}), 1, tmp_path / "run")
    same = trainer(lambda: {"w": jnp.asarray(weights).astype("float32")})
    assert fit(same, 2, tmp_path / "run") == [2]
    with pytest.raises(mw.Error, match="other weights"):
        fit(trainer(lambda: {"w": mapped[::-1]}), 3, tmp_path / "run")


@pytest.mark.parametrize(
    "inits",
    [
        [lambda key, s=s: {"w": jax.random.normal(key, (2,)) * s} for s in (1, 1 + 1e-6)],
        [lambda: {"w": np.random.default_rng().random(2, np.float32)}] * 2,
    ],
    ids=["rounded otherwise", "unseeded"],
)
def test_weights_that_init_computes_identify_nothing(tmp_path, inits):
    assert [fit(trainer(init), i, tmp_path) for i, init in enumerate(inits, 1)] == [[1], [2]]


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_the_runs_own_weights_count_as_its_source_under_any_plan(tmp_path, stored):
    first = resumable.init(jax.random.key(1))

    def start(weights, **pins):
        task = resumable.task(lambda: weights)
        return mw.Trainer(task, plan_for(task, **pins))

    run = start(first, stages=2, data=2, shard="weights")
    fit(run, 1, tmp_path, resumable.batches())
    export = jax.tree.map(lambda x: np.asarray(x.astype(stored), "f4"), run.model())
    fit(run, 2, tmp_path, resumable.batches(), keep=1)
    assert fit(start(export), 3, tmp_path, resumable.batches()) == [3]


def test_what_is_assigned_before_the_first_step_is_part_of_the_start(tmp_path):
    def assigned(value):
        made = trainer()
        made.assign({"w": value * ONES})
        return made

    assert [fit(assigned(2), steps, tmp_path) for steps in (1, 2)] == [[1], [2]]
    with pytest.raises(mw.Error, match="other weights"):
        fit(assigned(3), 3, tmp_path)


def test_another_batch_size_is_refused_and_loses_no_batch(tmp_path):
    fit(trainer(), 2, tmp_path)
    resumed, halves = trainer(), (batch[:1] for batch in DATA)
    with pytest.raises(mw.Error, match="rows in a batch: 2 there, 1 here"):
        fit(resumed, 3, tmp_path, halves)
    resumed.restore(tmp_path)
    with pytest.warns(UserWarning, match="read from their start"):
        fit(resumed, 3, tmp_path, halves)
    close(resumed.model()["w"], 1 - 1 - 2 - 1)


def test_edited_text_is_refused_and_moved_text_is_not(tmp_path):
    def run(file, steps, rows=2):
        batches = mw.data.text_batches(file, rows=rows, length=4)
        task = mw.Task(
            lambda: ONES,
            lambda w, b: w.sum() * b["inputs"].mean(),
            optax.sgd(1),
            next(iter(batches)),
        )
        return fit(mw.Trainer(task, mw.Plan()), steps, tmp_path / "run", batches.map(dict))

    (file := tmp_path / "a.txt").write_text("To be, or not to be.\n" * 9)
    run(file, 1)
    assert run(shutil.copy(file, tmp_path / "b.txt"), 2) == [2]
    with pytest.raises(mw.Error, match="rows in a batch: 2 there, 4 here"):
        run(file, 2, rows=4)
    file.write_text(file.read_text() + "That is the question.\n")
    with pytest.raises(mw.Error, match=r"other data:\n  the text"):
        run(file, 2)


@pytest.mark.parametrize("folders", [("a", "a"), ("a", "b")])
def test_a_program_of_two_phases_starts_again(tmp_path, folders):
    halves = [batch[:1] for batch in DATA[4:]]

    def program(last):
        made = trainer()
        steps = fit(made, 2, tmp_path / folders[0])
        return steps + fit(made, last, tmp_path / folders[1], halves), made.model()["w"]

    assert program(3)[0] == [1, 2, 3]
    steps, weights = program(4)
    assert steps == [4]
    close(weights, 1 - 1 - 2 - 5 - 6)


def test_fit_does_not_drop_what_was_restored(tmp_path):
    best, other, tuned = (tmp_path / name for name in ("best", "other", "tuned"))
    fit(trainer(), 3, best)
    for steps, message in [(1, "at step 1, and this trainer is at step 3"), (5, "has restored")]:
        fit(trainer(), steps, other)
        made = trainer()
        made.restore(best)
        with pytest.raises(mw.Error, match=message):
            fit(made, 8, other)
        assert made.steps == 3
    for steps in (4, 5):  # The same program, started again, finds its own run there.
        made = trainer()
        made.restore(best)
        assert fit(made, steps, tuned) == [steps]


def test_a_save_removes_only_checkpoints_of_its_own_run(tmp_path):
    fit(trainer(), 2, tmp_path, save_every=1)
    shutil.copytree(tmp_path / "000001-step-1", tmp_path / "1-step-500")
    (tmp_path / "7-step-9").mkdir()
    before, new = names(tmp_path), trainer()
    for batch in DATA[:4]:
        new.step(batch)
        if new.steps > 1:
            new.save(tmp_path, keep=1)
    assert names(tmp_path) == sorted([*before, "000005-step-4"])


def test_a_run_of_format_1_goes_on_in_its_folder(new_trainer, straight, tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    history = new_trainer().fit(resumable.batches(), 3, run, keep=1, progress=False)
    history += new_trainer().fit(resumable.batches(), 4, run, keep=1, progress=False)
    close([record["loss"] for record in history], straight(4)[2:])
    assert names(run) == ["000003-step-4"]


def test_format_1_drops_its_optimizer_state_for_linens_statistics(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-1-linen"), tmp_path / "run")
    resumed, straight = (mw.Trainer(linen_run.task(), mw.Plan()) for _ in range(2))
    assert fit(resumed, 3, run, [linen_run.BATCH] * 3) == [3]
    fit(straight, 3, None, [linen_run.BATCH] * 3)
    jax.tree.map(close, resumed.model()["params"], straight.model()["params"])
    close(resumed.model()["batch_stats"]["mean"], linen_run.BATCH.mean(0) / 2)


def test_format_2_still_opens_and_knows_its_start(tmp_path):
    """The fixture pins the digests too."""
    run = shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "run")
    with pytest.raises(mw.Error, match="other weights"):
        fit(trainer(lambda: {"w": 2 * ONES}), 3, run)
    resumed = trainer()
    assert fit(resumed, 3, run) == [3]
    close(resumed.model()["w"], 1 - 1 - 2 - 3)


def test_a_second_job_in_this_process_is_refused_but_may_restore(tmp_path):
    first, second = trainer(), trainer()

    def meanwhile(step, _):
        first.save(tmp_path)
        for action in (lambda: fit(second, 5, tmp_path), lambda: second.save(tmp_path)):
            with pytest.raises(mw.Error, match="Another job is using"):
                action()
        second.restore(tmp_path)

    fit(first, 1, tmp_path, on_step=meanwhile)
    assert fit(second, 2, tmp_path) == [2]


HOLDER = """
import pathlib, sys
from meshwright.training.checkpoints import lock
with lock.holding(None, pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(mw.Error, match="Another job is using"):
            fit(trainer(), 1, tmp_path)
        holder.kill()
    assert fit(trainer(), 1, tmp_path) == [1]


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate, momentum=0.5)


def halving_after(steps, rate):
    """Training itself changes the rate in the optimizer's state."""
    inner = injected(rate)

    def update(gradients, state, weights):
        updates, state = inner.update(gradients, state, weights)
        rate = state.hyperparams["learning_rate"] / jnp.where(state.count == steps, 2, 1)
        return updates, state._replace(hyperparams={**state.hyperparams, "learning_rate": rate})

    return optax.GradientTransformation(inner.init, update)


COOLING = optax.linear_schedule(1.0, 0.0, 8)
CHANGES = {
    "a new constant": (injected(1.0), injected(0.25), 0.25),
    "one that training may change": (halving_after(5, 1.0), halving_after(5, 0.25), 0.25),
    "one that training has changed": (halving_after(2, 1.0), halving_after(2, 0.25), 0.5),
    "to a schedule": (optax.sgd(1.0, 0.5), optax.sgd(COOLING, 0.5), 0.75),
    "to an injected schedule": (injected(1.0), injected(COOLING), 0.75),
    "to being injected": (optax.sgd(1.0, 0.5), injected(COOLING), 0.75),
    "from a schedule": (injected(COOLING), injected(0.25), 0.25),
    "to a longer chain": (
        optax.sgd(1.0, 0.5),
        optax.chain(optax.sgd(1.0, 0.5), optax.scale_by_schedule(COOLING)),
        0.75,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_takes_the_rate_in_the_code_and_keeps_the_momentum(tmp_path, change):
    before, after, rate = CHANGES[change]
    first, second = trainer(optimizer=before), trainer(optimizer=after)
    fit(first, 2, tmp_path)
    assert fit(second, 3, tmp_path) == [3]
    close(first.model()["w"] - second.model()["w"], rate * (3 + 2 / 2 + 1 / 4))


def test_a_new_schedule_inside_multi_steps_counts_updates(tmp_path):
    first, second = (trainer(optimizer=optax.MultiSteps(optax.sgd(r), 2)) for r in (1.0, COOLING))
    fit(first, 4, tmp_path)
    fit(second, 6, tmp_path)
    close(first.model()["w"] - second.model()["w"], 0.75 * 5.5)


def test_restoring_widens_16_bits_and_never_narrows(tmp_path):
    half = trainer(lambda: {"w": ONES.astype(jnp.bfloat16)}, optax.sgd(1.0, 0.5))
    fit(half, 2, tmp_path)
    wide = trainer(optimizer=optax.sgd(1.0, 0.5))
    assert fit(wide, 3, tmp_path) == [3]
    assert wide.variables["w"].dtype == np.float32
    close(wide.model()["w"], 1 - 1 - 2.5 - 4.25)
    with pytest.raises(mw.Error, match=r"float32\[2\] there, bfloat16\[2\] here"):
        half.restore(tmp_path)
