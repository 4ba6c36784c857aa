"""Checks against transformers, on the CPU. `make test-hub` runs them."""

import json
import os
import subprocess
import sys

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def train(tmp_path):
    def run(line):
        command = [sys.executable, "-m", "meshwright", "train", *line.split(), "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run
