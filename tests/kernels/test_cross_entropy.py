"""A loss in tiles trains as the plain loop does, however it is written and whatever the plan."""

import jax
import numpy as np
import optax
import pytest
from kernel_plans import PLANS, equations, largest_array, notes_after_matching
from loss_forms import FORMS, WORDS, batch_of, integer_labels, task_of
from oracle import assert_matches_when_rounded, close, plain_loop, plan_for

import meshwright as mw


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_fused(name):
    notes = notes_after_matching(task_of(FORMS[name], batch_of()))
    assert "Fused cross-entropy: 1 call, in tiles" in notes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * len(FORMS)))
def test_drawn_shapes_and_plans(seed):
    random, criterion = np.random.default_rng(seed), list(FORMS.values())[seed // 2]
    batch = batch_of(int(random.integers(5, 9)), 4 * int(random.integers(2, 5)), seed)
    task = task_of(criterion, batch, tied=seed % 2)
    assert "in tiles" in notes_after_matching(task, **PLANS[seed % len(PLANS)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits(dtype):
    task = task_of(FORMS["masked"], batch_of(), compute_dtype=dtype)
    assert "in tiles" in " ".join(assert_matches_when_rounded(task, task.batch).plan.notes)


def test_an_evaluation():
    task = task_of(FORMS["accuracy"], batch_of(5))
    found = mw.Trainer(task, plan_for(task, data=2, tensor=2)).evaluate(task.batch)
    ((loss, aux, _),), _ = plain_loop(task, [task.batch])
    close(found.loss, loss)
    close(found.aux["accuracy"], aux["accuracy"])


@pytest.mark.parametrize("name", ["smoothed", "accuracy", "shifted", "preferences"])
def test_no_array_is_tokens_by_words(name):
    task = task_of(FORMS[name], batch_of(4, 32))
    assert largest_array(task, plan_for(task)) < 4 * 31 * WORDS
    assert largest_array(task, plan_for(task, fuse=False)) >= 4 * 32 * WORDS


@pytest.mark.parametrize("pins", [{}, {"data": 2, "microbatches": 2, "remat": "full"}], ids=str)
@pytest.mark.parametrize(("name", "matmuls"), [("masked", 3), ("smoothed", 3), ("preferences", 4)])
def test_the_matmul_is_repeated_only_if_the_cotangents_depend_on_it(name, matmuls, pins):
    task = task_of(FORMS[name], batch_of())
    dots = (x for x in equations(task, plan_for(task, **pins)) if x.primitive.name == "dot_general")
    assert sum(any(WORDS in v.aval.shape for v in x.invars) for x in dots) == matmuls


def test_a_z_loss_needs_no_second_matmul():
    test_the_matmul_is_repeated_only_if_the_cotangents_depend_on_it("z_loss", 3, {})


def test_logits_that_are_returned_run_as_written():
    task = task_of(lambda x, batch: (integer_labels(x, batch), x), batch_of())
    assert "because the whole array is returned" in notes_after_matching(task)


def test_a_derivative_of_its_own_is_kept():
    def criterion(logits, batch):
        hot = jax.nn.one_hot(batch["labels"], WORDS)
        return optax.losses.safe_softmax_cross_entropy(logits, hot).mean()

    assert "a derivative of its own" in notes_after_matching(task_of(criterion, batch_of()))


def test_a_teachers_probabilities_are_whole():
    def loss(w, x):
        teacher = jax.nn.softmax(jax.lax.stop_gradient(x @ w["teacher"]))
        return optax.softmax_cross_entropy(x @ w["student"], teacher).mean()

    def init(key):
        return dict(zip(["student", "teacher"], jax.random.normal(key, (2, 8, WORDS)), strict=True))

    x = np.random.default_rng(0).standard_normal((4, 32, 8), np.float32)
    task = mw.Task(init, loss, optax.sgd(1.0), x)
    assert "mul reads the whole array" in notes_after_matching(task, data=2, tensor=2)
