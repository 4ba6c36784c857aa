import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import profile, report
from benchmarks.machine import Machine


def test_ratios_are_of_medians():
    seconds = {"matmul": [0.5], "meshwright-dp": [1, 1, 9], "jax-dp": [2, 2, 1]}
    line = report.table(seconds, dict.fromkeys(seconds, 2e9), 16).splitlines()[2]
    assert " ".join(line.split()) == "meshwright-dp 1000.0 1000.0-9000.0 50% 2.00 jax-dp 0.500"


def test_a_wrong_or_missing_loss_shows():
    losses = {"first": [4, 2], "same": [4, 2], "wrong": [4, 3], "nan": [4, float("nan")]}
    assert report.loss_differences(losses) == {"same": 0, "wrong": 0.5, "nan": float("inf")}


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([("cpu", "cpu")], "2 x cpu, float32, 16 rows"),
        ([("gpu", "H100")], "1 x H100, bfloat16, 512 rows"),
        ([("gpu", "H100")] * 8, "2 x H100, bfloat16, 512 rows"),
    ],
)
def test_a_gpu_is_used_in_bfloat16_where_there_is_one(devices, expected):
    assert str(Machine.of(devices)) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads CPU programs")
def test_a_profile_tells_matmuls_from_other_operations():
    def kinds(fn):
        program = jax.jit(fn).lower(np.ones((256, 256), np.float32))
        text = program.compile().as_text()
        found, entry = profile.kinds_in(text), text[text.index("ENTRY") :]
        return {kind for name, kind in found.items() if f"ROOT %{name} =" in entry}

    assert kinds(lambda x: x @ x) == {"matmuls and convolutions"}
    assert kinds(lambda x: jnp.tanh(x * x) + x) == {"elementwise"}
    assert kinds(lambda x: x.sum(0)) == {"reductions"}
