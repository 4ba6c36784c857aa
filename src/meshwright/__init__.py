"""Train a JAX model written for one device on many, with the same result.

The public interface is `__all__` here and in the packages that it lists; the rest is private.
Names load on first use, so that importing the package is instant. It changes no global state, but
for one variable that quiets JAX's CUDA plugin on a machine with no GPU.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meshwright.hardware import cuda_plugin as _cuda_plugin

if TYPE_CHECKING:
    from meshwright import data, models, nn, schedules, sharding, strategy, variables
    from meshwright.cost.analysis import analyze
    from meshwright.cost.figures import Cost
    from meshwright.distributed.processes import initialize
    from meshwright.errors import Error
    from meshwright.finetuning import lora
    from meshwright.hardware.cluster import Cluster
    from meshwright.ir.rowwise import rowwise
    from meshwright.planner.search import plan
    from meshwright.plans.plan import Plan
    from meshwright.runtime.check.compiling import check
    from meshwright.sharding.layouts import LayoutMap
    from meshwright.sharding.meshes import mesh
    from meshwright.spec import Spec
    from meshwright.task import Task
    from meshwright.training.trainer import Trainer
    from meshwright.training.verify import verify

__version__ = "0.1.0"

__all__ = [
    "Cluster",
    "Cost",
    "Error",
    "LayoutMap",
    "Plan",
    "Spec",
    "Task",
    "Trainer",
    "analyze",
    "check",
    "data",
    "initialize",
    "lora",
    "mesh",
    "models",
    "nn",
    "plan",
    "rowwise",
    "schedules",
    "sharding",
    "strategy",
    "variables",
    "verify",
]

# Where each name is defined. The other public names are packages.
_MODULES = {
    "Cluster": "hardware.cluster",
    "Cost": "cost.figures",
    "Error": "errors",
    "LayoutMap": "sharding.layouts",
    "Plan": "plans.plan",
    "Spec": "spec",
    "Task": "task",
    "Trainer": "training.trainer",
    "analyze": "cost.analysis",
    "check": "runtime.check.compiling",
    "initialize": "distributed.processes",
    "lora": "finetuning",
    "mesh": "sharding.meshes",
    "plan": "planner.search",
    "rowwise": "ir.rowwise",
    "verify": "training.verify",
}

_cuda_plugin.skip_version_check()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'meshwright' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
