import os
import sys

import pytest
from jaxlib import xla_client

import meshwright as mw
from meshwright.distributed import processes
from meshwright.hardware import cuda_plugin

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="nvidia-smi is a shell script here")

IDLE, BUSY, SMALL = "81559, 80995", "81559, 70000", "24564, 24210"


@pytest.fixture
def fraction(monkeypatch, tmp_path):
    """The fraction that JAX would start with, on a machine whose nvidia-smi runs this script."""
    monkeypatch.setattr(processes, "_will_run_on_cpu", lambda: False)
    monkeypatch.setattr(cuda_plugin, "installed", lambda: True)
    before = dict(os.environ)
    for name in before:
        if name.startswith(("XLA_PYTHON_CLIENT", "XLA_CLIENT", "CUDA_VISIBLE")):
            del os.environ[name]

    def start(script, **variables):
        os.environ.update(variables, PATH=str(tmp_path))
        if script is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        mw.initialize()
        return xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction")

    yield start
    os.environ.clear()
    os.environ.update(before)


def test_jax_takes_more_of_large_idle_gpus(fraction):
    assert fraction(f"echo {IDLE}; echo {IDLE}") == 0.9


@pytest.mark.parametrize(
    "script",
    [f"echo {IDLE}; echo {BUSY}", f"echo {SMALL}", "echo '[N/A], [N/A]'", "exit 9", "", None],
)
def test_it_takes_no_more_unless_there_is_room(fraction, script):
    assert fraction(script) is None


def test_only_the_visible_gpus_count(fraction):
    script = f'case "$*" in *--id=1) ;; *) echo {BUSY} ;; esac; echo {IDLE}'
    assert fraction(script) is None
    assert fraction(script, CUDA_VISIBLE_DEVICES="1") == 0.9


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", ".4", 0.4),
        ("XLA_CLIENT_MEM_FRACTION", ".4", 0.4),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false", None),
    ],
)
def test_the_user_s_setting_wins(fraction, name, value, expected, later):
    if later:  # As in a file that a command imports.
        assert fraction(f"echo {IDLE}") == 0.9
    assert fraction(f"echo {IDLE}", **{name: value}) == expected
