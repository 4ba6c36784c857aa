"""cuDNN and tiles on a real GPU, against the model's own code in float32."""

import attention_forms
import jax
import loss_forms
import numpy as np
import pytest
from oracle import by_path, plain_loop, plan_for

import meshwright as mw
from meshwright.kernels import sizes

ATTENTIONS = (
    "unmasked causal window two_sided_window strictly_causal padding_as_bert packed cross "
    "repeated_keys one_key_head by_jax_with_lengths soft_cap learned_bias dropout scanned"
)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sizes, "AS_WRITTEN_BYTES", 0)
    monkeypatch.setattr(sizes, "TILE_BYTES", dict.fromkeys(sizes.TILE_BYTES, 2**15))
    monkeypatch.setattr(sizes, "QUERIES", dict.fromkeys(sizes.QUERIES, 64))


def notes_after_matching(task_with, dtype, **pins):
    """Assert that each array moves as in the plain loop, to the error that `mw.verify` allows."""
    with jax.default_matmul_precision("highest"):
        _, expected = plain_loop(task := task_with(), [task.batch])
    with jax.default_matmul_precision("highest" if dtype == "float32" else None):
        task = task_with(compute_dtype=dtype)
        trainer = mw.Trainer(task, plan_for(task, **pins))
        before = by_path(trainer.model())
        trainer.step(task.batch)
    tolerance = 1e-4 if dtype == "float32" else 5e-2
    for path, array in by_path(trainer.model()).items():
        error, moved = (np.linalg.norm(x - expected[path]) for x in (array, before[path]))
        assert error <= tolerance * moved, path
    return " ".join(trainer.plan.notes)


def attention(name, tokens=130):
    form, batch = attention_forms.FORMS[name], attention_forms.batch_of(3, tokens)
    return lambda **options: attention_forms.task_of(form, batch, **options)


@pytest.mark.parametrize("name", ATTENTIONS.split())
def test_attention_in_bfloat16(name):
    notes = notes_after_matching(attention(name), "bfloat16")
    assert ("in tiles" if name in attention_forms.UNUSUAL else "by cuDNN") in notes


@pytest.mark.parametrize(
    ("name", "dtype", "remat"),
    [
        ("causal", "bfloat16", "selective"),
        ("packed", "float16", "full"),
        ("packed", "float32", "none"),
        ("window", "float32", "full"),
    ],
)
def test_attention_over_an_odd_length(name, dtype, remat):
    notes = notes_after_matching(attention(name, 131), dtype, remat=remat)
    assert ("in tiles" if dtype == "float32" else "by cuDNN") in notes


@pytest.mark.parametrize(
    ("name", "dtype"), [("accuracy", "float32"), ("z_loss", "bfloat16"), ("preferences", "float32")]
)
def test_cross_entropy(name, dtype):
    form, batch = loss_forms.FORMS[name], loss_forms.batch_of(4, 250)
    notes = notes_after_matching(lambda **x: loss_forms.task_of(form, batch, **x), dtype)
    assert "in tiles" in notes
