"""Each form of attention, handed to a library where it takes it, on simulated CPU devices."""

import cudnn_stand_in
import pytest
from attention_forms import FORMS, UNUSUAL, batch_of, task_of
from kernel_plans import PLANS, notes_after_matching

from meshwright.kernels import cudnn, kernel, splash


@pytest.fixture
def with_cudnn(monkeypatch):
    """In float32, whose digits show what 16 bits would hide."""
    cudnn_stand_in.install(monkeypatch, float32=True)
    monkeypatch.setattr(cudnn, "DTYPES", ("float32",))
    monkeypatch.setattr(kernel, "library_for", lambda target: cudnn.Cudnn(9))


@pytest.mark.usefixtures("with_cudnn")
@pytest.mark.parametrize("name", FORMS)
def test_cudnn_takes_each_form_or_says_why_not(name):
    notes = notes_after_matching(task_of(FORMS[name], batch_of()))
    assert (f"cuDNN does not take it: {UNUSUAL[name]}" if name in UNUSUAL else "by cuDNN") in notes


@pytest.mark.slow
@pytest.mark.usefixtures("with_cudnn")
@pytest.mark.parametrize("pins", PLANS, ids=str)
def test_cudnn_under_each_plan(pins):
    name = ["repeated_keys", "packed", "by_jax"][PLANS.index(pins) % 3]
    task = task_of(FORMS[name], batch_of(7, 12), layers=pins.get("stages", 1))
    assert "by cuDNN" in notes_after_matching(task, **pins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pins"),
    [("soft_cap", {}), ("repeated_keys", {"data": 2, "tensor": 2, "remat": "selective"})],
    ids=str,
)
def test_splash_interpreted(name, pins, monkeypatch):
    monkeypatch.setattr(kernel, "library_for", lambda target: splash.Splash())
    assert "by Splash" in notes_after_matching(task_of(FORMS[name], batch_of(2)), **pins)
