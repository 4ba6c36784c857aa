import jax
import pytest

from meshwright.hardware import compiler_options
from meshwright.hardware.targets import Target


def test_flags_that_the_user_set_win_over_the_options_for_gpus(monkeypatch):
    name = "xla_gpu_enable_latency_hiding_scheduler"
    monkeypatch.setenv("XLA_FLAGS", "")
    options = Target("gpu", 8).compiler_options
    assert options.pop(name) is True
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_hlo_as_text --{name}=false")
    assert Target("gpu", 8).compiler_options == options


@pytest.mark.parametrize("flag", ["--{}=false", "--no{}"])
def test_flags_that_the_user_set_win_over_the_options_for_tpus(monkeypatch, flag):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(compiler_options, "accepted", dict)
    name, options = "xla_enable_async_all_gather", Target("tpu", 4).compiler_options
    assert options.pop(name) == "true"
    monkeypatch.setenv("LIBTPU_INIT_ARGS", flag.format(name))
    assert Target("tpu", 4).compiler_options == options


def test_an_option_that_the_compiler_refuses_is_left_out(monkeypatch):
    known = {"xla_backend_optimization_level": 1}
    refused = {"xla_tpu_no_such_option": "true", "xla_cpu_enable_fast_math": "perhaps"}
    assert compiler_options.accepted(known | refused) == known
    # The CPU's compiler stands for a libtpu that knows none of the names.
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert Target("tpu", 4).compiler_options == {}
