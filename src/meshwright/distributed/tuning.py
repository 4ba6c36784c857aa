"""Allocator and thread settings that make XLA's CPU backend fast, and free of deadlocks."""

import contextlib
import ctypes
import functools
import os
import platform
import sys

from meshwright.distributed import cores

#: The most programs that are queued on a device at once.
PROGRAMS_IN_FLIGHT = 4

# Two threads, spelt as no user would, so that a later call for more devices may raise it.
_ONE_SPARE = "02"

# The numbers of mallopt's parameters, from glibc's <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

# Each setting, its value, and the name under which a user sets it in the environment.
_MALLOC_SETTINGS = (
    (_M_MMAP_MAX, 0, "mmap_max"),
    (_M_TRIM_THRESHOLD, 2**31 - 1, "trim_threshold"),
    (_M_ARENA_MAX, 1, "arena_max"),
)


@functools.cache
def keep_freed_memory() -> bool:
    """Make glibc reuse freed memory, and return whether the C library is glibc.

    By default it maps each large buffer afresh and unmaps it when freed, so every step pays
    a page fault for every page of its temporaries. A setting that the user made in the
    environment (`MALLOC_ARENA_MAX`, `GLIBC_TUNABLES`) is left alone.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    for parameter, value, name in _MALLOC_SETTINGS:
        if not _set_by_user(name):
            libc.mallopt(parameter, value)
    return True


def reserve_threads(devices: int = 1, alone: bool = True) -> None:
    """Give the CPU client threads to spare. It reads this once, when JAX's backend starts.

    A device that waits in a collective holds a thread, so a pool sized by the cores deadlocks
    as soon as the programs in flight outnumber it. More than that cost speed, since XLA splits
    each matmul among all the threads. One device needs only one more, and only in a job of several
    processes: its send to another may still need a thread while it waits for that one.
    """
    if has_reserved_threads():
        return
    if devices > 1:
        os.environ["PJRT_NPROC"] = str(max(PROGRAMS_IN_FLIGHT * devices, len(cores.available())))
    elif not alone and len(cores.available()) == 1:
        os.environ["PJRT_NPROC"] = _ONE_SPARE


def has_reserved_threads() -> bool:
    """Whether the user, or a call for several devices, has sized the CPU client's pool."""
    return os.environ.get("PJRT_NPROC", _ONE_SPARE) != _ONE_SPARE


def wake_without_preempting() -> None:
    """Let a running thread finish its turn when another wakes. Later threads inherit this.

    Gloo's network thread spins while another thread holds a connection's lock. If it wakes on
    that thread's core and displaces it, it spins through a whole time slice for each message.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # Some sandboxes forbid it, and it only saves time.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _set_by_user(name: str) -> bool:
    variable = f"MALLOC_{name.upper()}"
    return (
        variable in os.environ
        or f"{variable}_" in os.environ
        or f"glibc.malloc.{name}" in os.environ.get("GLIBC_TUNABLES", "")
    )
