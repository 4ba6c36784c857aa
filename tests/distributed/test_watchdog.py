import re
from pathlib import Path

import commands
import pytest

from meshwright.distributed.watchdog import Status, verdict


def run(tmp_path, processes, where, victim):
    script = Path(__file__).with_name("stalling.py")
    flags = ["-n", processes, "--restarts", 1]
    done = commands.run("launch", *flags, script, tmp_path, where, victim, MESHWRIGHT_WATCHDOG="3")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("weights [-14.0, -14.0]") == processes
    return done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "where", "victim", "message"),
    [
        (2, "data", 1, r"Process 1 of 2 is stuck in the data, at:.*in batches.*in stall"),
        (1, "data", 0, r"Process 0 of 1 is stuck in the data, at:.*in stall"),
        (2, "loop", 0, r"Process 0 of 2 is stuck in the script.*in stall"),
        (2, "stopped", 1, "Process 1 of 2 is not answering"),
        (2, "save", 0, "Process 0 of 2 is not answering"),
    ],
)
def test_a_stuck_process_is_named_and_the_job_starts_again(
    tmp_path, processes, where, victim, message
):
    errors = run(tmp_path, processes, where, victim)
    assert re.search(f"no progress for 3 s.*{message}.*Starting again", errors, re.DOTALL), errors
    assert errors.count(" of 2 is") == processes - 1


@pytest.mark.slow
def test_native_code_that_keeps_the_gil_ends_a_lone_process(tmp_path):
    assert re.search("Timeout.*in stall.*Starting again", run(tmp_path, 1, "frozen", 0), re.DOTALL)


@pytest.mark.slow
def test_a_long_compilation_or_save_on_another_process_is_waited_for(tmp_path):
    assert "Starting again" not in run(tmp_path, 2, "nowhere", 1)


def test_if_all_wait_the_few_that_wait_elsewhere_come_first():
    statuses = {i: Status(None, "  in a send" if i == 17 else "  in a step") for i in range(64)}
    assert verdict(statuses, 64, 60).splitlines()[1:4] == [
        "Process 17 of 64 is waiting for devices or processes, at:",
        "  in a send",
        "Processes 0, 1, 2, 3, 4, 5, 6, 7, ... of 64 are waiting for devices or processes, at:",
    ]
