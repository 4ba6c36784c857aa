"""XLA's GPU compiler with no GPU, even on a machine that has one. It needs the `cuda` extra."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import pytest


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
