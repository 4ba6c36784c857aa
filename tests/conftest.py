"""Eight simulated devices and a compilation cache, set before JAX starts."""

import gc
import os
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = os.environ.get("MESHWRIGHT_TEST_PLATFORM", "cpu")
os.environ["KERAS_BACKEND"] = "jax"
# With fewer threads than devices, XLA's CPU collectives can deadlock.
os.environ["PJRT_NPROC"] = "64"
# What Cluster.local() measures under the load of a test run must not reach the user's own cache.
os.environ["MESHWRIGHT_CACHE"] = str(Path(__file__).parents[1] / ".cache" / "meshwright")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
# The models are tiny, so compiling is nearly all the time. This skips only LLVM's passes.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
# These halve the time to compile. Processes that the tests start compile as a user's do.
QUICK_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
with mock.patch.dict(os.environ, XLA_FLAGS=f"{QUICK_FLAGS} {os.environ.get('XLA_FLAGS', '')}"):
    jax.jit(abs)(1)  # XLA reads its flags once.
# Tracing makes many objects, and few cycles.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture
def default_emitters(monkeypatch):
    """Steps compile as a user's do, for a test of what XLA's passes make of them."""
    from meshwright.hardware.targets import Target

    if "fusion_emitters" in QUICK_FLAGS:
        monkeypatch.setattr(Target, "compiler_options", {"xla_cpu_use_fusion_emitters": True})


@pytest.fixture
def compiled_step(default_emitters):
    """The text of the program that a plan with one stage runs for the task's example."""
    from meshwright.hardware.targets import Target
    from meshwright.runtime.dry_run import dry_run
    from meshwright.task import traced

    def text(task, plan, optimised=True):
        devices = jax.devices()[: plan.devices]
        (step,) = dry_run(traced(task), plan, devices, Target.of(devices)).programs
        return (step.compiled if optimised else step.traced.lower()).as_text()

    return text
