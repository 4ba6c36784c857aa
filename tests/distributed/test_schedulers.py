"""The schedulers are imitated by their variables. Only those that name loopback reach JAX."""

import contextlib
import socket
import subprocess
import sys

import commands
import jax
import pytest

import meshwright as mw
from meshwright.distributed import schedulers

SRUN = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
TPU = {"TPU_ML_PLATFORM": "JAX"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({}, None),
        (SRUN, "SLURM"),
        (SRUN | {"MESHWRIGHT_ALONE": "1"}, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),
        (SRUN | MPI | {"OMPI_MCA_orte_hnp_uri": ""}, "Open MPI 4"),
        (MPI, "Open MPI 5"),
        ({"OMPI_COMM_WORLD_SIZE": "1"}, None),
        (POD, None),
        (POD | {"JOB_COMPLETION_INDEX": "0"}, "Kubernetes"),
        (TPU, "Cloud TPU"),
        (TPU | {"TPU_SKIP_MDS_QUERY": "1"}, None),
        (TPU | {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        (TPU | POD | {"TPU_WORKER_HOSTNAMES": "a,b", "JOB_COMPLETION_INDEX": "0"}, "Cloud TPU"),
    ],
)
def test_only_a_job_of_several_processes_is_joined(monkeypatch, environment, name):
    monkeypatch.setattr(schedulers.importlib.util, "find_spec", lambda _: True)
    assert getattr(schedulers.find(environment), "name", None) == name


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(schedulers.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(mw.Error, match="needs the package 'kubernetes'"):
        schedulers.find(POD | {"JOB_COMPLETION_INDEX": "0"})


def test_a_plain_machine_never_starts_the_detection(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
    monkeypatch.setattr("os.environ", dict(POD))
    mw.initialize()
    assert not calls


SCRIPT = """
import jax, meshwright as mw
from meshwright.distributed.agreement import exchange
mw.initialize()
mw.initialize()
print(exchange(jax.process_index()), flush=True)
assert jax.process_index() == 0 or not {fail}, "the cause"
"""


def slurm(index):
    return SRUN | {"SLURM_JOB_ID": "1", "SLURM_PROCID": index, "SLURM_LOCALID": index}


def open_mpi(index):
    ranks = {"OMPI_COMM_WORLD_RANK": index, "OMPI_COMM_WORLD_LOCAL_RANK": index}
    return MPI | ranks | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}


@contextlib.contextmanager
def scheduled(variables, script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    loopback = {
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "MESHWRIGHT_ADDRESS": "127.0.0.1",
        "no_grpc_proxy": "127.0.0.1",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in "01":
            environment = commands.environment(**loopback, **variables(index))
            process = subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


@pytest.mark.slow
@pytest.mark.parametrize("variables", [slurm, open_mpi])
def test_processes_join(variables):
    with scheduled(variables, SCRIPT.format(fail=False)) as processes:
        for process in processes:
            output, errors = process.communicate(timeout=120)
            assert (process.returncode, "[0, 1]" in output) == (0, True), errors


@pytest.mark.slow
def test_a_process_that_raises_ends_without_waiting_for_the_others():
    script = SCRIPT.format(fail=True) + "import time; time.sleep(200)"
    with scheduled(slurm, script) as (_, failing):
        _, errors = failing.communicate(timeout=60)
        assert failing.returncode == 1
        assert errors.endswith("AssertionError: the cause\n")
