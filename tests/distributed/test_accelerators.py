"""Which GPUs each process takes. `nvidia-smi` and the call that joins are stand-ins."""

import os
import types

import jax
import pytest

import meshwright as mw
from meshwright.distributed import accelerators, compilation, membership, processes, transfers

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.fixture
def joined(monkeypatch, tmp_path):
    """What `mw.initialize` gives to JAX under these variables, on a host with so many GPUs."""

    monkeypatch.setattr(membership, "current", membership.current.__wrapped__)

    def join(variables, installed=8):
        (smi := tmp_path / "nvidia-smi").write_text(
            "#!/bin/sh\n"
            + "".join(f"echo 'GPU {i}: H100 (UUID: GPU-{i})'\n" for i in range(installed))
        )
        smi.chmod(0o755)
        calls = []
        monkeypatch.setattr(os, "environ", os.environ.copy() | variables)
        monkeypatch.setattr(os, "get_exec_path", lambda _: [str(tmp_path)])
        monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
        monkeypatch.setattr(processes, "_will_run_on_cpu", lambda: False)
        monkeypatch.setattr(processes, "_prepare", lambda *_, **__: None)
        monkeypatch.setattr("sys.excepthook", None)
        monkeypatch.setattr(processes, "_unchecked", [])
        mw.initialize()
        return calls[0]

    return join


def srun(tasks, index, node=0, visible=EIGHT, **more):
    step = {"STEP_NODELIST": "127.0.0.1", "PROCID": 0, "NTASKS": 16, "NODEID": node, **more}
    step |= {"STEP_TASKS_PER_NODE": tasks, "LOCALID": index}
    return {f"SLURM_{k}": str(x) for k, x in step.items()} | {"CUDA_VISIBLE_DEVICES": visible}


def mpirun(ranks, index, **more):
    sizes = {"SIZE": 16, "LOCAL_SIZE": ranks, "LOCAL_RANK": index}
    return {f"OMPI_COMM_WORLD_{k}": str(x) for k, x in sizes.items()} | MPI_4 | more


def launch(count, index, hosts=1, **more):
    place = {"count": count * hosts, "index": index, "hosts": hosts}
    return membership.Member(coordinator="127.0.0.1:1", cores=[], **place).environment() | more


MPI_4 = {"OMPI_MCA_orte_hnp_uri": ""}


@pytest.mark.parametrize(
    ("variables", "installed", "expected"),
    [
        (srun("1(x2)", 0), 8, list(range(8))),
        (srun("8(x2)", 5), 8, [5]),
        (srun("4(x2),2", 1, node=2), 8, [4, 5, 6, 7]),
        (srun("8(x2)", 5, visible="0", GPUS_PER_TASK=1), 1, [0]),
        (srun("2", 1, visible="0,1", GPUS_PER_TASK="h100:2"), 2, [0, 1]),
        (srun("8", 5, GPUS_PER_TASK=1, GPU_BIND="none"), 8, [5]),
        (srun("8", 5, visible="0", TRES_BIND="gres/gpu:single:1"), 1, [0]),
        (srun("8", 5, visible="0", GPUS_ON_NODE=8), 1, [0]),
        (srun("2", 1, GPUS_ON_NODE=8), 8, [4, 5, 6, 7]),
        (srun("", 0, STEP_NUM_NODES=16), 8, list(range(8))),
        (launch(2, 1, ROCR_VISIBLE_DEVICES="0,1,2,3"), 0, [2, 3]),
        (srun("2", 1, visible="0,1", TRES_PER_TASK="cpu=8,gres/gpu:h100=2"), 2, [0, 1]),
        (mpirun(2, 1), 8, [4, 5, 6, 7]),
        (mpirun(8, 3, CUDA_VISIBLE_DEVICES="3"), 8, [0]),
        (launch(2, 1), 8, [4, 5, 6, 7]),
        (launch(2, 2, hosts=2, CUDA_VISIBLE_DEVICES="GPU-a,GPU-b,-1,7"), 8, [0]),
        (launch(2, 1, JAX_LOCAL_DEVICE_IDS="3"), 8, None),
        (launch(2, 1), 0, [1]),
    ],
)
def test_the_visible_gpus_are_divided(joined, variables, installed, expected):
    assert joined(variables, installed)["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("variables", "installed", "message"),
    [
        (launch(2, 0), 1, "2 processes cannot share 1 GPU.*--cpu-devices"),
        (launch(2, 0, CUDA_VISIBLE_DEVICES="5"), 8, "cannot share 1 GPU"),
        (srun("3(x2)", 0), 8, "Start 1, 2, 4, 8 on each host"),
        (srun("8", 0, visible="0"), 1, "8 processes cannot share 1 GPU"),
        (launch(2, 0, TPU_ML_PLATFORM="JAX"), 0, "TPU chips. Start one"),
        (launch(1, 0, MESHWRIGHT_HEARTBEAT="soon"), 1, "HEARTBEAT=soon is no time"),
    ],
)
def test_what_cannot_be_divided_is_refused(joined, variables, installed, message):
    with pytest.raises(mw.Error, match=message):
        joined(variables, installed)


def test_the_processes_find_out_together_that_gpus_are_idle_or_shared(joined):
    def shares(*visible):
        for index, seen in enumerate(visible):
            given = joined(mpirun(len(visible), index, CUDA_VISIBLE_DEVICES=seen))
            yield accelerators.identities(given["local_device_ids"])

    with pytest.warns(UserWarning, match="uses 4 of the 8 GPUs"):
        accelerators.check_shares([*shares("0,1,2,3", "4,5,6,7")], speak=True)
    with pytest.raises(mw.Error, match="only 1 GPUs, and share some"):
        accelerators.check_shares([*shares("3", "3")], speak=True)
    assert [own for _, own in shares("3", "5")] == [["GPU-3"], ["GPU-5"]]


def test_the_heartbeat_is_a_setting(joined):
    assert joined(launch(1, 0, hosts=2))["heartbeat_timeout_seconds"] == 100
    slow = joined(srun("8", 0) | {"MESHWRIGHT_HEARTBEAT": "600"})
    assert slow["heartbeat_timeout_seconds"] == 600 < slow["initialization_timeout"]


@pytest.mark.parametrize("slices", [1, 2])
def test_accelerators_get_sockets_and_wait_for_a_stage_that_compiles(monkeypatch, slices):
    values = dict(jax.config.values)
    config = types.SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(transfers, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", str(slices))
    transfers.accept("127.0.0.1", on_cpu=False)
    assert set(values["jax_cross_host_transport_addresses"].split(",")) == {"127.0.0.1:0"}
    assert values["jax_cross_host_transfer_timeout_seconds"] > 3600
    assert values["jax_force_dcn_cross_host_transfers"] == (slices > 1)


def test_each_process_tunes_its_own_kernels_unless_the_user_chose(monkeypatch):
    for given, expected in [("--a", "--a --{}=false"), ("--{}=true", "--{}=true")]:
        monkeypatch.setenv("XLA_FLAGS", given.format("xla_gpu_shard_autotuning"))
        compilation.tune_alone()
        assert os.environ["XLA_FLAGS"] == expected.format("xla_gpu_shard_autotuning")
