"""The same steps for TPUs. With no libtpu they are only lowered, by `jax.export`."""

import types

import jax
import pytest

from meshwright.hardware.compile_targets import compile_devices
from meshwright.hardware.targets import Target
from meshwright.runtime.dry_run import dry_run
from meshwright.runtime.stages import Stages
from meshwright.task import traced
from tests_compile.steps import PLANS, planned, task_with


@pytest.fixture
def exported(monkeypatch):
    """What an engine jits is also exported, for the arguments that it is traced with."""
    found, jit = [], Stages._jit

    def exporting(stages, fn, **options):
        jitted = jit(stages, fn, **options)

        def trace(*arguments):
            found.append(jax.export.export(jitted, platforms=["tpu"])(*arguments))
            return jitted.trace(*arguments)

        return types.SimpleNamespace(trace=trace)

    monkeypatch.setattr(Stages, "_jit", exporting)
    return found


@pytest.mark.parametrize("name", PLANS)
def test_every_program_of_a_step_is_exported(name, exported):
    task, plan, cluster = planned(task_with(), "tpu-v5p", **PLANS[name])

    def for_its_layouts(program):
        return program.lower().compile({"xla_backend_optimization_level": 0})

    target = Target("tpu", cluster.host_devices)
    run = dry_run(traced(task), plan, compile_devices(cluster), target, for_its_layouts)
    assert len(exported) >= len(run.programs) >= plan.stages
    assert {each.platforms for each in exported} == {("tpu",)}
    assert max(each.nr_devices for each in exported) == plan.devices // plan.stages
    assert sum(each.mlir_module().count("dot_general") for each in exported) >= 9 * plan.stages
    kernels = sum(each.mlir_module().count("@tpu_custom_call") for each in exported)
    assert kernels >= 3  # Splash's forward pass, and its two backward ones.
