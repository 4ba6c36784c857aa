import contextlib
import os
import shutil
import signal
import socket
import subprocess

import pytest
from oracle import plain_loop
from training import resumable
from training.jobs import PIPELINE, launched

import meshwright as mw
from meshwright.distributed.hosts import Hosts

ADDRESSES = ("10.99.0.1", "10.99.0.2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, None, "127.0.0.1:1"), "needs --rank"),
        ((2, 0, None), "needs --rank"),
        ((2, 2, "127.0.0.1:1"), "--rank 2 needs --hosts above"),
        ((2, 0, "127.0.0.1"), "is not HOST:PORT"),
        ((2, 0, "127.0.0.1:70000"), "is not HOST:PORT"),
        ((2, 0, ":80"), "is not HOST:PORT"),
    ],
)
def test_bad_hosts_are_refused(arguments, message):
    with pytest.raises(mw.Error, match=message):
        Hosts(*arguments)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        coordinator = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(mw.Error, match="already in use"):
            Hosts(2, 0, coordinator).addresses()
        assert Hosts(2, 1, coordinator).addresses() == (coordinator, "127.0.0.1")


@pytest.fixture
def two_hosts():
    """Prefixes for commands, in two new network namespaces with only a cable between them."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {missing}")
    with contextlib.ExitStack() as stack:

        def namespace(*command):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = subprocess.Popen([*command, "sh", "-c", "echo; read line"], **pipes)
            if not stack.enter_context(holder).stdout.readline():
                pytest.skip(f"cannot make a network namespace: {holder.stderr.read()}")
            enter = ["nsenter", "--user", "--net", "--preserve-credentials", "--target"]
            return [*enter, str(holder.pid)]

        first = namespace("unshare", "--map-root-user", "--net")
        second = namespace(*first, "unshare", "--net")
        cable = f"ip link add cable type veth peer name cable netns {second[-1]}"
        if (made := subprocess.run([*first, *cable.split()], capture_output=True)).returncode:
            pytest.skip(f"cannot link two network namespaces: {made.stderr}")
        for host, address in zip((first, second), ADDRESSES, strict=True):
            up = f"ip addr add {address}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*host, "sh", "-c", up], check=True)
        yield first, second


@pytest.mark.slow
def test_two_hosts_run_a_pipeline_and_both_start_again_after_a_kill(
    two_hosts, tmp_path, monkeypatch
):
    monkeypatch.setenv("MESHWRIGHT_HEARTBEAT", "6")
    steps = 14
    flags = ["-n", 1, "--hosts", 2, "--coordinator", f"{ADDRESSES[0]}:29500", "--restarts", 1]
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                launched([*flags, "--rank", rank], tmp_path, PIPELINE, steps, 1, prefix=host)
            )
            for rank, host in enumerate(two_hosts)
        ]
        os.kill(jobs[1].until(lambda line: line["step"] == 4)["pid"], signal.SIGKILL)
        endings = [job.finish() for job in jobs]
    results, _ = plain_loop(resumable.task(), resumable.batches(steps), resumable.MICROBATCHES)
    for rank, (job, (status, errors)) in enumerate(zip(jobs, endings, strict=True)):
        assert (status, errors.count("Starting again")) == (0, 1), errors
        assert {line["process"] for line in job.lines} == {rank}
        done = [line["step"] for line in job.lines]
        assert (set(done), done.count(1)) == (set(range(1, steps + 1)), 1)
        job.assert_losses(lambda count: [loss for loss, _, _ in results])
