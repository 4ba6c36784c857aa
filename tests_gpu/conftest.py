"""One real GPU, with JAX's default precision and XLA's optimisations, as a user has them."""

import os

# The tests are small, and the GPU may have other work.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU. For an NVIDIA card, install jax[cuda13].")
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
