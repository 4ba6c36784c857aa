"""Compiling in a job of several processes, where one that loads a program may hang another."""

import contextlib
import functools
import os
import secrets
import warnings
from pathlib import Path

import jax

from meshwright.distributed.agreement import exchange, from_first
from meshwright.hardware.compile_targets import use_cache
from meshwright.storage import places

_JAX_CACHES_FROM = 1.0
_SHARDED_TUNING = "xla_gpu_shard_autotuning"

# Whether the cache is off only until it is known to be safe.
_suspended = False


def cache_every_program() -> None:
    """JAX leaves out of its cache what compiles within a second, as most of a pipeline does."""
    name = "jax_persistent_cache_min_compile_time_secs"
    if jax.config.values[name] == _JAX_CACHES_FROM and name.upper() not in os.environ:
        jax.config.update(name, 0)


def tune_alone() -> None:
    """XLA shares out a GPU program's autotuning among all the job's processes, and waits for each.

    But a pipeline's stage is compiled only by its own. XLA reads the flag as JAX starts.
    """
    if _SHARDED_TUNING not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --{_SHARDED_TUNING}=false".strip()


def suspend_cache() -> None:
    """Use no compilation cache until `resume_cache_if_shared`."""
    global _suspended
    if jax.config.values["jax_enable_compilation_cache"]:
        _suspended = True
        use_cache(False)


def resume_cache_if_shared() -> None:
    """Only the first process writes the cache, so all must read that one. All must call this."""
    if jax.process_count() == 1:
        if _suspended:
            use_cache(True)
        return
    suspend_cache()
    # On CPUs only the first process finds its programs there even so. In JAX 0.12 a step that is
    # loaded on one process and compiled on another then deadlocks.
    if jax.default_backend() != "cpu":
        folder = jax.config.values["jax_compilation_cache_dir"] if _suspended else None
        if any(folders := exchange(folder and str(folder))) and _are_one(tuple(folders)):
            use_cache(True)


@functools.cache
def _are_one(folders: tuple[str | None, ...]) -> bool:
    first, own = folders[0] or "", folders[jax.process_index()] or ""
    if not all(folders) or any("://" in str(folder) for folder in folders):
        shared = len(set(folders)) == 1
    else:
        name = from_first(f".shared-{secrets.token_hex(8)}")
        with contextlib.suppress(OSError):
            if jax.process_index() == 0:
                places.write(Path(first, name), b"")
        exchange(None)
        seen = False
        with contextlib.suppress(OSError):
            seen = places.appears(Path(own, name))
        shared = all(exchange(seen))
        with contextlib.suppress(OSError):
            Path(own, name).unlink()
    if not shared and jax.process_index() == 0:
        warnings.warn(
            f"The compilation cache is off, as the hosts cannot all read what this one writes to "
            f"'{first}', and a restart could then hang. Give all of them one shared folder.",
            stacklevel=7,
        )
    return shared
