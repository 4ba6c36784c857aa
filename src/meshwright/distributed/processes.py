"""`mw.initialize`: joining a job with `jax.distributed`, and setting up the backend first."""

import contextlib
import functools
import importlib
import importlib.util
import os
import signal
import sys
import warnings
from typing import Any

import jax

from meshwright.distributed import (
    accelerators,
    compilation,
    hosts,
    membership,
    schedulers,
    transfers,
    tuning,
    watchdog,
)
from meshwright.distributed.agreement import exchange
from meshwright.errors import Error, whole_number
from meshwright.hardware import cuda_plugin, gpu_memory

# How much later than the first the last host may start, besides the wait before a restart.
_MEETING_SECONDS = 300

_joined = False
# The GPUs that this process took, until the processes have compared theirs.
_unchecked: list[list[int] | None] = []


def initialize(cpu_devices: int | None = None) -> None:
    """Join the other processes, if a launcher or scheduler started several; tune the platform.

    Call it before anything that computes with JAX or asks for its devices. Calling it again
    is harmless. With `cpu_devices`, this process runs on that many simulated CPU devices.
    """
    if cpu_devices is not None:
        cpu_devices = whole_number("cpu_devices", cpu_devices)
        _simulate_devices(cpu_devices)
    compilation.cache_every_program()
    member = membership.current()
    scheduler = None if member or jax.distributed.is_initialized() else schedulers.find(os.environ)
    alone = not (member or scheduler or jax.distributed.is_initialized())
    tuning.reserve_threads(cpu_devices or 1, alone)
    if _will_run_on_cpu():
        tuning.keep_freed_memory()
        if member or scheduler:
            tuning.wake_without_preempting()
    elif cuda_plugin.installed():
        # Before joining, as afterwards the job's other processes hold their GPUs.
        gpu_memory.raise_share()
    if member and not jax.distributed.is_initialized():
        join(member)
    elif scheduler:
        _join_scheduled(scheduler)
    elif jax.distributed.is_initialized() and not _joined:
        _adopt()


def join(member: membership.Member) -> None:
    """Meet the other processes that `launch` started. On one host, every port is on loopback."""
    if member.hosts == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # gRPC would send even loopback traffic to a proxy named in the environment, and hang.
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    first_host = member.coordinator.partition(":")[0]
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt, first_host]))  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    here = member.count // member.hosts
    _connect(
        accelerators.Neighbours(member.index % here, here),
        coordinator_address=member.coordinator,
        coordinator_bind_address=member.coordinator,
        num_processes=member.count,
        process_id=member.index,
        cluster_detection_method="deactivate",
    )
    _prepare(member.address, several=member.count > 1)


def settle() -> None:
    """What takes all the processes and a running backend. All must call this."""
    compilation.resume_cache_if_shared()
    while _unchecked:
        shares = exchange(accelerators.identities(own) if (own := _unchecked.pop()) else [[], []])
        accelerators.check_shares(shares, speak=jax.process_index() == 0)


def _adopt() -> None:
    """Prepare as far as is still possible in a job that the user has joined."""
    address = None
    with contextlib.suppress(Error):  # Only a pipeline on some backends needs it, and then says so.
        address = hosts.own_address()
    _prepare(address, several=True)


def _join_scheduled(scheduler: schedulers.Scheduler) -> None:
    if _will_run_on_cpu():
        hosts.own_address()  # Collectives need it, and the others should not be kept waiting.
    _connect(scheduler.neighbours(os.environ), cluster_detection_method=scheduler.method)
    _adopt()
    show = sys.excepthook

    def show_and_leave(*error: Any) -> None:
        # At exit JAX waits for the other processes, which are waiting for this one's next step.
        show(*error)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(128 + signal.SIGINT if error[0] is KeyboardInterrupt else 1)

    sys.excepthook = show_and_leave


def _connect(neighbours: accelerators.Neighbours | None, **arguments: Any) -> None:
    # That service swallows SIGTERM. Without it the signal ends a process, or makes `fit` save.
    jax.config.update("jax_enable_preemption_service", False)
    if neighbours:
        with contextlib.suppress(Error) if _will_run_on_cpu() else contextlib.nullcontext():
            arguments["local_device_ids"] = accelerators.own_gpus(neighbours)
    if not _will_run_on_cpu():
        _unchecked.append(arguments.get("local_device_ids"))
    heartbeat = arguments["heartbeat_timeout_seconds"] = membership.heartbeat_seconds()
    arguments["initialization_timeout"] = _MEETING_SECONDS + heartbeat
    try:
        jax.distributed.initialize(**arguments)
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise Error(
            "JAX had already started when mw.initialize() was called, so this process cannot join "
            "the others. Move the call above the first line that makes an array or lists devices."
        ) from None


def _prepare(address: str | None, several: bool) -> None:
    """JAX reads most of this as its backend starts."""
    global _joined
    _joined, on_cpu = True, _will_run_on_cpu()
    if address:
        _bind_collectives(address)
        with contextlib.suppress(OSError):  # The host's name may stand for no address of its own.
            transfers.accept(address, on_cpu)
    if several:
        compilation.suspend_cache()
    if several and not on_cpu:
        compilation.tune_alone()
    watchdog.enable(several)


def _simulate_devices(count: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        devices = jax.local_devices()
        if (len(devices), devices[0].platform) != (count, "cpu"):
            raise Error(
                f"Cannot use {count} CPU devices: JAX has already started with {len(devices)} "
                f"({devices[0].platform}). Call mw.initialize(cpu_devices={count}) above the first "
                "line that makes an array or lists devices."
            ) from None
    jax.config.update("jax_platforms", "cpu")


def _will_run_on_cpu() -> bool:
    # Asking JAX would start its backend, after which the device count could not be set.
    if platforms := jax.config.values["jax_platforms"]:
        return str(platforms).split(",")[0] == "cpu"
    return not (cuda_plugin.may_find_devices() or importlib.util.find_spec("libtpu"))


def _bind_collectives(address: str) -> None:
    # Gloo listens, without authentication, on the address of the host's name. jaxlib takes another
    # address but JAX has no setting for it, so this is the one private name that we touch.
    try:
        binding = importlib.import_module("jaxlib._jax")
        bound = functools.partial(binding.make_gloo_tcp_collectives, hostname=address)
    except (ImportError, AttributeError):
        warnings.warn(
            f"With this jaxlib, CPU collectives listen at the host's name, not on {address}.",
            stacklevel=2,
        )
    else:
        vars(binding)["make_gloo_tcp_collectives"] = bound
