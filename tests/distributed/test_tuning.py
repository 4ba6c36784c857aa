import os
import platform
import subprocess
import sys

import pytest

from meshwright.distributed import tuning

# Prints the page faults of allocating and filling 64 MiB for the second time.
FAULTS = """
import resource
from meshwright.distributed.tuning import keep_freed_memory
assert keep_freed_memory() and keep_freed_memory()
b"x" * (64 << 20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * (64 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_reused_unless_the_user_says_otherwise():
    def faults(**variables):
        command = [sys.executable, "-c", FAULTS]
        return int(subprocess.check_output(command, env=os.environ | variables, timeout=60))

    # Even in huge pages, a fresh mapping of that size takes 32.
    assert faults() < 16 < faults(MALLOC_MMAP_MAX_="65536")


def test_other_c_libraries_are_left_alone(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.delattr(tuning.ctypes, "CDLL")
    assert tuning.keep_freed_memory.__wrapped__() is False


def test_threads_outnumber_devices_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    tuning.reserve_threads(32)
    assert int(os.environ["PJRT_NPROC"]) >= 4 * 32
    monkeypatch.setenv("PJRT_NPROC", "3")
    tuning.reserve_threads(32)
    assert os.environ["PJRT_NPROC"] == "3"


def test_a_large_machine_keeps_a_thread_for_each_core(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setattr(tuning.cores, "available", lambda: list(range(96)))
    tuning.reserve_threads(2)
    assert os.environ["PJRT_NPROC"] == "96"


def test_a_process_on_one_core_keeps_a_thread_for_its_sends(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setattr(tuning.cores, "available", lambda: [0])
    tuning.reserve_threads(1, alone=True)
    assert "PJRT_NPROC" not in os.environ
    tuning.reserve_threads(1, alone=False)
    assert int(os.environ["PJRT_NPROC"]) == 2
    tuning.reserve_threads(4, alone=False)
    assert int(os.environ["PJRT_NPROC"]) == 16
