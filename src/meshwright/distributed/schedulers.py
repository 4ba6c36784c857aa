"""Detecting a job started by Slurm, Kubernetes or the like, from the environment alone.

JAX's own detection then finds the others. It is not asked first, because it takes any pod for
part of a job and may query the Kubernetes API or a cloud's metadata server to find out.
"""

import dataclasses
import importlib.util
import re
from collections.abc import Callable, Mapping

from meshwright.distributed.accelerators import Neighbours
from meshwright.errors import Error

Environment = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """`method` is JAX's name for its detection, if it has one, and `package` what that imports."""

    name: str
    started: Callable[[Environment], bool]
    method: str | None = None
    package: str | None = None
    neighbours: Callable[[Environment], Neighbours | None] = lambda _: None
    """The processes on this host, if the scheduler may start several and says how many."""


def _number(environment: Environment, *names: str) -> int | None:
    text = next((environment[name] for name in names if name in environment), "")
    return int(text) if text.isdecimal() else None


def _several(environment: Environment, *counts: str) -> bool:
    return (_number(environment, *counts) or 0) > 1


def _ranks(environment: Environment) -> Neighbours | None:
    index, count = (_number(environment, f"OMPI_COMM_WORLD_LOCAL_{x}") for x in ("RANK", "SIZE"))
    return Neighbours(index, count, scheduled=True) if count and index is not None else None


def _tasks(environment: Environment) -> Neighbours | None:
    # Such as "2(x3),1": two tasks on each of three nodes, and one on the last.
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE", environment.get("SLURM_TASKS_PER_NODE"))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "")
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node, index = _number(environment, "SLURM_NODEID") or 0, _number(environment, "SLURM_LOCALID")
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 0
    nodes = _number(environment, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    count = counts[node] if node < len(counts) else nodes and -(-tasks // nodes)
    if not count or index is None:
        return None
    return Neighbours(index, count, _gpus_of_a_task(environment, count), scheduled=True)


def _gpus_of_a_task(environment: Environment, tasks: int) -> int:
    """By `--gpus-per-task=[type:]N`, by the binding that other flags ask for, or by the node's."""
    binding = environment.get("SLURM_GPU_BIND", "") + environment.get("SLURM_TRES_BIND", "")
    given = re.findall(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))
    given += re.findall(r"gpu\S*?[=:](\d+)(?:,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
    given += re.findall(r"per_task:(\d+)", binding)
    if given or re.search("single|map", binding):
        return int(given[0]) if given else 1
    return (_number(environment, "SLURM_GPUS_ON_NODE") or 0) // tasks


def _mpirun(environment: Environment) -> bool:
    return _several(environment, "OMPI_COMM_WORLD_SIZE")


def _srun(environment: Environment) -> bool:
    # A batch script has the job's task count too, but only `srun` starts a step.
    step = {"SLURM_STEP_NODELIST", "SLURM_PROCID"} <= environment.keys()
    return step and _several(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def _tpu_hosts(environment: Environment) -> bool:
    # Importing JAX sets the first where it finds TPU chips, and the last where it finds none.
    if "TPU_ML_PLATFORM" not in environment:
        return False
    if hosts := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts or _several(environment, "MEGASCALE_NUM_SLICES")
    return "TPU_PROCESS_ADDRESSES_PATH" in environment or "TPU_SKIP_MDS_QUERY" not in environment


def _indexed_job(environment: Environment) -> bool:
    return {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys()


# In the order in which JAX tries them, as one may run inside another.
_SCHEDULERS = (
    Scheduler(
        "Open MPI 4", lambda e: _mpirun(e) and "OMPI_MCA_orte_hnp_uri" in e, "ompi", None, _ranks
    ),
    Scheduler("Open MPI 5", _mpirun, "mpi4py", "mpi4py", _ranks),
    Scheduler("SLURM", _srun, "slurm", None, _tasks),
    Scheduler("Cloud TPU", _tpu_hosts),
    Scheduler("Kubernetes", _indexed_job, package="kubernetes"),
)


def find(environment: Environment) -> Scheduler | None:
    """The scheduler whose job this process should join."""
    if environment.get("MESHWRIGHT_ALONE", "0") not in ("", "0"):
        return None
    found = next((each for each in _SCHEDULERS if each.started(environment)), None)
    if found and found.package and not importlib.util.find_spec(found.package):
        raise Error(
            f"To join a job of {found.name}, JAX needs the package '{found.package}'. Install it, "
            "or set MESHWRIGHT_ALONE=1 if each process is a job of its own."
        )
    return found
