"""Starting a plan: checks that all processes agree, the stages' meshes, and the engine."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from meshwright.distributed import processes
from meshwright.distributed.agreement import require_same
from meshwright.distributed.tuning import keep_freed_memory
from meshwright.errors import Error
from meshwright.hardware.targets import Target
from meshwright.ir.extract import extract
from meshwright.ir.graph import Graph
from meshwright.lowering.step import Step, lower
from meshwright.plans.plan import Plan
from meshwright.plans.settings import SETTINGS, Settings
from meshwright.runtime.engine import Engine
from meshwright.runtime.guard import optimizer_graph
from meshwright.runtime.pipeline.engine import Pipelined
from meshwright.runtime.spmd.engine import SingleStage
from meshwright.runtime.stages import Stages
from meshwright.runtime.update import check_optimizer
from meshwright.sharding.digests import summary
from meshwright.sharding.topology import device_grid, transfer_fault
from meshwright.task import TracedTask
from meshwright.variables.sources import constant_digests


def start(task: TracedTask, plan: Plan) -> Engine:
    """Check the plan, then make the model's variables and the optimizer state."""
    processes.settle()
    if jax.process_count() > 1:  # Processes that run different programs wait for ever.
        require_same(_facts(task, plan), "Every process must make the same task and plan.")
        require_same(
            _values(task),
            "Every process must load the same files and use the same settings. Draw random "
            "numbers from the key that init is given, or seed NumPy.",
        )
    require_trainable(task, plan)
    devices = _devices(plan)
    if fault := transfer_fault(devices, plan.stages):
        raise Error(fault)
    step = lower(task, plan, Target.of(devices))
    if step.target.platform == "cpu":
        keep_freed_memory()
    return engine_for(step, Stages(stage_meshes(plan, devices), step.target))


def require_trainable(task: TracedTask, plan: Plan) -> None:
    """Refuse another model's plan, and an optimizer that cannot run."""
    if plan.report.fingerprint not in (None, task.fingerprint):
        raise Error(
            "The plan was made for another model: the paths, shapes or types of the variables "
            "differ. Call mw.plan on this task."
        )
    check_optimizer(task)


def engine_for(step: Step, stages: Stages) -> Engine:
    return (Pipelined if step.staging.pipelined else SingleStage)(step, stages)


def stage_meshes(plan: Settings, devices: Sequence[jax.Device]) -> list[Mesh]:
    grid = device_grid(devices, plan.stages, *plan.axes.values())
    return [Mesh(stage, tuple(plan.axes)) for stage in grid]


def _facts(task: TracedTask, plan: Plan) -> dict[str, object]:
    """What the programs are made from, under the names that an error gives them."""
    trained = set(task.trained)
    counts = collections.Counter(op.name for op in _loss(task).walk())
    arrays: dict[str, Mapping[str, Any]] = {
        "the model's": task.abstract_model.shapes,
        "the optimizer's": {slot.path: slot for slot in task.slots},
        "the example batch's": {leaf.path: leaf for leaf in task.example.leaves},
    }
    return {
        **{
            f"{owner} '{path}'": f"{x.dtype}{list(x.shape)}"
            for owner, by_path in arrays.items()
            for path, x in by_path.items()
        },
        **{f"whether '{path}' is trained": path in trained for path in task.abstract_model.shapes},
        **{
            f"the task's {name}": getattr(task.task, name)
            for name in ("seed", "compute_dtype", "exact")
        },
        **{f"the number of '{name}' operations in the model": n for name, n in counts.items()},
        **{f"the plan's {name}": getattr(plan, name) for name in SETTINGS},
        "the plan's layouts": dict(plan.layouts),
        "the plan's devices": list(
            plan.report.device_ids or [d.id for d in jax.devices()[: plan.devices]]
        ),
    }


def _values(task: TracedTask) -> dict[str, object]:
    """Digests of the numbers that each process brings itself, which no collective makes equal."""
    model = task.abstract_model
    weights = zip(model.shapes, constant_digests(model.graph), strict=True)
    return {
        **{f"the starting value of '{path}'": f"the digest {found}" for path, found in weights},
        **{
            f"the constants in {name}": f"the digest {summary(constant_digests(graph))}"
            for name, graph in (("the loss", _loss(task)), ("the optimizer", optimizer_graph(task)))
        },
    }


def _loss(task: TracedTask) -> Graph:
    """One process alone may print, so only what leads to the loss counts."""
    loss = task.loss_graph(task.example, True)
    return extract(loss.graph, loss.graph.inputs, [loss.loss])


def _devices(plan: Plan) -> Sequence[jax.Device]:
    """The devices that the plan was made for, or else the first ones."""
    by_id = {device.id: device for device in jax.devices()}
    ids = plan.report.device_ids
    known = len(ids) == plan.devices and all(i in by_id for i in ids)
    chosen = [by_id[i] for i in ids] if known else jax.devices()[: plan.devices]
    if len(chosen) < plan.devices or len({d.process_index for d in chosen}) < jax.process_count():
        raise Error(
            f"The plan is for {plan.devices} devices, and this job has {len(by_id)} in "
            f"{jax.process_count()} process{'es' * (jax.process_count() > 1)}.\nCall mw.plan for "
            f"the devices at hand, or simulate them with mw.initialize(cpu_devices={plan.devices})."
        )
    return chosen
