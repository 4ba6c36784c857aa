import contextlib
import json
import os
import signal
import subprocess
import textwrap
import time

import commands
import psutil
import pytest

import meshwright as mw
from meshwright.distributed import launcher as launcher_module

pytestmark = pytest.mark.slow

PREAMBLE = """
import json, os, subprocess, sys, time
import meshwright as mw
from meshwright.distributed import membership
index = membership.current().index
"""

# Each worker starts a child of its own, says who they are, and waits.
WAITING = """
child = subprocess.Popen(["sleep", "200"])
print(json.dumps([index, os.getpid(), child.pid]))
time.sleep(200)
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "my script.py"
        path.write_text(PREAMBLE + textwrap.dedent(body))
        return path

    return write


@contextlib.contextmanager
def running(path):
    """The launcher, its workers in order, and everything that it or they started."""
    with subprocess.Popen(
        [*commands.COMMAND, "launch", "-n", "2", path],
        env=commands.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            lines = sorted(json.loads(launcher.stdout.readline()) for _ in range(2))
            everyone = psutil.Process(launcher.pid).children(recursive=True)
            assert {pid for _, *pids in lines for pid in pids} <= {p.pid for p in everyone}
            yield launcher, [line[1] for line in lines], everyone
        finally:
            launcher.kill()


def survivors(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def test_a_script_runs_as_python_would_run_it(script, tmp_path):
    (tmp_path / "beside.py").write_text("value = 7")
    path = script("import beside; print(json.dumps([index, __name__, beside.value, sys.argv]))")
    arguments = ["-n", "3", "--help", "a b", "$HOME"]
    done = commands.run("launch", "-n", 2, path, *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(map(json.loads, done.stdout.splitlines())) == [
        [index, "__main__", 7, [str(path), *arguments]] for index in range(2)
    ]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins processes")
def test_processes_share_out_the_cores(script):
    done = commands.run("launch", "-n", 2, script("print(sorted(os.sched_getaffinity(0)))"))
    first, second = (set(json.loads(line)) for line in done.stdout.splitlines())
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


@pytest.mark.parametrize(
    ("fault", "status", "message", "tracebacks"),
    [
        ("raise KeyError('[red]lost')", 1, "KeyError: '[red]lost'", 1),
        ("raise mw.Error('Too few rows.')", 2, "Error: Too few rows.", 0),
        ("sys.exit('Giving up.')", 1, "Giving up.", 0),
        ("sys.exit(7)", 7, "exited with status 7", 0),
        ("os._exit(5)", 5, "exited with status 5", 0),
    ],
)
@pytest.mark.parametrize("who", ["index == 1", "True"])
def test_a_failure_ends_the_job_and_is_shown_once(script, who, fault, status, message, tracebacks):
    done = commands.run("launch", "-n", 2, script(f"if {who}: {fault}\ntime.sleep(500)"))
    assert done.returncode == status
    shown = [line for line in done.stderr.splitlines() if not line.startswith(" ")]
    assert sum(message in line for line in shown) == 1
    assert done.stderr.count("Traceback") == tracebacks
    assert "runpy" not in done.stderr


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_nothing_outlives_the_launcher(script, name):
    number = signal.Signals[name]
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with {name} ignored")
    with running(script(WAITING)) as (launcher, _, everyone):
        launcher.send_signal(number)
        assert not survivors(everyone)
        assert launcher.wait() == (-number if name == "SIGKILL" else 128 + number)
        assert "Traceback" not in launcher.stderr.read()


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_joined_worker_ends_the_job(script, victim):
    with running(script("mw.initialize()" + WAITING)) as (launcher, workers, everyone):
        os.kill(workers[victim], signal.SIGKILL)
        assert not survivors(everyone)
        assert launcher.wait() == 128 + signal.SIGKILL
        assert f"Process {victim} of 2 was ended by signal 9" in launcher.stderr.read()


def test_a_failure_during_a_collective_brings_no_other_errors(script):
    done = commands.run(
        "launch",
        "-n",
        2,
        script("""
        mw.initialize()
        from jax.experimental.multihost_utils import sync_global_devices
        sync_global_devices("first")
        assert index == 0, "the only cause"
        sync_global_devices("second")
        """),
    )
    assert done.returncode == 1
    assert done.stderr.startswith("Process 1 of 2 failed.\nTraceback")
    assert done.stderr.endswith("AssertionError: the only cause\n")


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="the policy is Linux's")
def test_joined_processes_wake_their_threads_without_preempting(script):
    body = "mw.initialize(); assert os.sched_getscheduler(0) == os.SCHED_BATCH"
    assert commands.run("launch", "-n", 2, script(body)).returncode == 0


def test_a_script_that_never_joins_earns_a_warning(script):
    done = commands.run("launch", "-n", 2, script("import jax"))
    assert (done.returncode, done.stderr.count("mw.initialize()")) == (0, 1)


def test_joining_too_late_names_the_fix(script):
    done = commands.run("launch", "-n", 2, script("import jax; jax.devices(); mw.initialize()"))
    assert (done.returncode, done.stderr.count("Move the call above")) == (2, 1)


@pytest.mark.parametrize(
    ("fault", "restarts", "starts", "status"),
    [
        ("if starts < 3: os._exit(5)", 5, 3, 0),
        ("raise KeyError", 2, 3, 1),
        ("raise mw.Error('Too few rows.')", 2, 1, 2),
        ("sys.exit(143)", 2, 1, 143),
    ],
)
def test_restarts_follow_faults_but_not_bad_input(
    script, tmp_path, fault, restarts, starts, status
):
    body = "with open(sys.argv[1], 'a') as log: log.write('x')\n"
    body += f"starts = os.path.getsize(sys.argv[1])\n{fault}"
    done = commands.run("launch", "-n", 1, "--restarts", restarts, script(body), tmp_path / "log")
    assert (done.returncode, (tmp_path / "log").read_text()) == (status, "x" * starts)


@pytest.mark.parametrize(("again", "output"), [(False, "saved\n" * 2), (True, "")])
def test_a_process_that_is_saving_is_given_time_until_a_later_signal(script, again, output):
    body = f"""
    from meshwright.distributed.signals import stop_requests
    with stop_requests() as requests, membership.saving_before_stopping():
        print(json.dumps([index, os.getpid()]))
        while not requests:
            time.sleep(0.01)
        time.sleep({200 if again else launcher_module._GRACE_SECONDS + 1})
        print("saved")
    """
    with running(script(body)) as (launcher, _, _):
        launcher.terminate()
        while again and launcher.poll() is None:
            launcher.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(3)
        assert (launcher.stdout.read(), launcher.wait()) == (output, 128 + signal.SIGTERM)


def test_a_module_runs_as_python_would_run_it(script, tmp_path, monkeypatch):
    script("print(sys.argv[1:])").rename(tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    done = commands.run("launch", "-n", 1, "-m", "mine", "-m", "x")
    assert (done.returncode, done.stdout) == (0, "['-m', 'x']\n")


def test_a_plan_that_every_process_prints_shows_once(script):
    path = script("""
        plan = mw.Plan(data=2)
        print(plan)
        print(index, "has", len(str(plan).splitlines()), "lines")
    """)
    lines = commands.run("launch", "-n", "2", path).stdout.splitlines()
    own = ["0 has 2 lines", "1 has 2 lines"]
    assert sorted(lines) == sorted([*own, *str(mw.Plan(data=2)).splitlines()])
