"""Detecting a job started by Slurm, Kubernetes or the like, from the environment alone.

JAX's own detection then finds the others. It is not asked first, because it takes any pod for
part of a job and may query the Kubernetes API or a cloud's metadata server to find out.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping

from meshwright.errors import Error

Environment = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """`method` is JAX's name for its detection, if it has one, and `package` what that imports."""

    name: str
    started: Callable[[Environment], bool]
    method: str | None = None
    package: str | None = None


def _several(environment: Environment, *counts: str) -> bool:
    count = next((environment[name] for name in counts if name in environment), "")
    return count.isdecimal() and int(count) > 1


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
    Scheduler("Open MPI 4", lambda e: _mpirun(e) and "OMPI_MCA_orte_hnp_uri" in e, "ompi"),
    Scheduler("Open MPI 5", _mpirun, "mpi4py", "mpi4py"),
    Scheduler("SLURM", _srun, "slurm"),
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
