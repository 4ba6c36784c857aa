"""`mw.check`: compiling a plan's step for a cluster ahead of time, and reading what came of it."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping

import jax

from meshwright.errors import Error
from meshwright.hardware import compile_targets, cuda_plugin
from meshwright.hardware.cluster import Cluster
from meshwright.hardware.gpu_memory import share_notes
from meshwright.hardware.targets import Target
from meshwright.plans.plan import Plan
from meshwright.runtime.check import hlo
from meshwright.runtime.check.collectives import Collective, collectives
from meshwright.runtime.check.kernels import CUDNN_ATTENTION, kernels
from meshwright.runtime.check.result import SEND, Check, Traffic
from meshwright.runtime.dry_run import DryRun, dry_run
from meshwright.runtime.start import require_trainable
from meshwright.task import Task, traced


def check(task: Task, plan: Plan, cluster: Cluster | None = None) -> Check:
    """Compile every program of a step as `Trainer` would on the cluster, allocating no weights.

    `cluster` defaults to the devices at hand. NVIDIA's presets compile with no GPU, given the
    `cuda` extra. Other devices that are not at hand are simulated by CPUs.
    """
    found = traced(task)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be an mw.Plan, not {type(plan).__name__}. Call mw.plan(task).")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise TypeError(f"cluster must be an mw.Cluster, not {type(cluster).__name__}.")
    if cluster is not None and cluster.devices < plan.devices:
        raise Error(
            f"The plan is for {plan.devices} devices, and the cluster has {cluster.devices}. "
            "Pass the cluster that it was made for."
        )
    require_trainable(found, plan)
    cluster = cluster or Cluster.local()
    devices = compile_targets.compile_devices(cluster, plan.devices)
    on_gpus, at_hand = devices[0].platform == "gpu", devices[0] in cluster.members
    described = on_gpus and not at_hand
    device = devices[0].device_kind if at_hand or on_gpus else "simulated CPU devices"
    # Machine code that will never run need not be fast.
    options = None if at_hand or on_gpus else {"xla_backend_optimization_level": 0}
    with compile_targets.deviceless() if described else contextlib.nullcontext(), _refusals(device):
        run = dry_run(
            found, plan, devices, Target.of(devices), lambda x: x.lower().compile(options)
        )
    traffic, launches = _read(run, plan.axes)
    notes = [] if at_hand or on_gpus else [_why_on_cpus(cluster, plan), _CPU_LIMITS]
    if described:
        notes += _deviceless_notes(cluster, max(run.peak_bytes), launches)
    estimate = plan.estimate
    return Check(
        platform="cuda" if on_gpus and cuda_plugin.installed() else devices[0].platform,
        device=device,
        programs=[each.compiled for each in run.programs],
        stage_bytes=tuple(map(int, run.peak_bytes)),
        estimated_bytes=tuple(sum(x.values()) for x in estimate.memory) if estimate else None,
        memory=cluster.memory if plan.devices <= cluster.devices else None,
        collectives=tuple(traffic),
        kernels=launches,
        notes=tuple(notes),
    )


@contextlib.contextmanager
def _refusals(device: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        hint = "Check any kernels that the model calls by name, and XLA_FLAGS."
        if "CustomSPMDPartitioning" in str(error):
            hint = "Import meshwright before JAX first computes, or set JAX_PLATFORMS=cpu."
        raise Error(f"The step does not compile for {device}: {error}\n{hint}") from error


def _read(run: DryRun, mesh: Mapping[str, int]) -> tuple[list[Traffic], dict[str, int]]:
    """The traffic of each part of the step, and the kernels of them all."""
    parts: dict[str, collections.Counter[Collective]] = collections.defaultdict(collections.Counter)
    launches: collections.Counter[str] = collections.Counter()
    for program in run.programs:
        runs = list(hlo.runs(program.compiled.as_text() or "", program.calls))
        parts[program.name] += collectives(runs, mesh)
        launches += kernels(runs)
    for send, calls in run.sends.items():
        parts[send.program][Collective(SEND, "stages", "", send.nbytes, False)] += calls
    return [x for name, calls in parts.items() for x in _totals(name, calls)], dict(launches)


def _totals(part: str, calls: Mapping[Collective, int]) -> Iterable[Traffic]:
    alike: dict[tuple[str, str, str], list[Collective]] = collections.defaultdict(list)
    for each in calls:
        if each.axis:  # Otherwise each device is a group of its own.
            alike[each.kind, each.axis, each.dtype].append(each)
    for key, members in sorted(alike.items()):
        exposed = sum(calls[x] * x.nbytes for x in members if not x.overlapped)
        yield Traffic(
            part,
            *key,
            calls=sum(calls[x] for x in members),
            nbytes=sum(calls[x] * x.nbytes for x in members),
            exposed_bytes=None if SEND in key else exposed,
        )


_CPU_LIMITS = (
    "A CPU's compiler shows that the step builds, but not an accelerator's memory, kernels or "
    "overlap. It widens 16-bit values, may all-reduce where a GPU would reduce-scatter, overlaps "
    "nothing, and has tiles in place of cuDNN or Splash."
)


def _why_on_cpus(cluster: Cluster, plan: Plan) -> str:
    if cluster.members:
        return (
            f"The plan is for {plan.devices} devices, more than are at hand. To compile for GPUs, "
            f"pass their cluster, such as mw.Cluster('h100', {plan.devices})."
        )
    if cluster.platform != "gpu":
        return "Only NVIDIA's GPUs can be compiled for where they are not at hand."
    if cluster.preset not in compile_targets.CARDS:
        return (
            "The cluster's file names no card to compile for. Start it from the nearest one, such "
            "as preset = \"h100\", and install the cuda extra: pip install 'meshwright[cuda]'."
        )
    return (
        f"To compile for the {cluster.preset.upper()} itself, which takes no GPU, install the cuda "
        "extra on Linux: pip install 'meshwright[cuda]'."
    )


def _deviceless_notes(cluster: Cluster, peak: int, launches: Mapping[str, int]) -> Iterator[str]:
    if CUDNN_ATTENTION in launches:
        yield (
            "cuDNN's attention compiled as a stand-in call with the same operands and results. "
            "cuDNN accepts a call, and sizes its workspace, only on a GPU."
        )
    elif jax.default_backend() != "gpu":
        yield (
            "The model was traced with no GPU at hand. Code that picks its kernels by the device "
            "may pick others on the cluster."
        )
    if peak <= cluster.memory:
        yield from share_notes(peak, compile_targets.card_memory(cluster))
