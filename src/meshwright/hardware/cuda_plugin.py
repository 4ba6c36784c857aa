"""JAX's CUDA plugin on a machine with no GPU, where only its compiler is of use.

The plugin checks its libraries' versions as JAX starts. With no GPU that check fails, prints a
traceback, and leaves the compiler unregistered. This module does not import JAX.
"""

import functools
import importlib
import importlib.util
import os
import pkgutil

# JAX starts its CUDA backend only if one of these exists. The last is WSL's.
_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
_PREFIX = "xla_cuda"


def installed() -> bool:
    """Whether the `cuda` extra, or another CUDA build of JAX, is installed."""
    return any(name.startswith(_PREFIX) for name in _plugins())


def may_find_devices() -> bool:
    """Whether any plugin of JAX's may find an accelerator, told without starting a backend."""
    return any(_has_gpu() or not name.startswith(_PREFIX) for name in _plugins())


def skip_version_check() -> None:
    """Let the plugin load quietly if there is no GPU. It counts only before JAX starts."""
    if installed() and not _has_gpu():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def register() -> None:
    """Load the plugin again, after JAX has started and failed to."""
    newest = max(name for name in _plugins() if name.startswith(_PREFIX))
    importlib.import_module(f"jax_plugins.{newest}").initialize()


@functools.cache
def _plugins() -> tuple[str, ...]:
    package = importlib.util.find_spec("jax_plugins")
    folders = package.submodule_search_locations if package else None
    return tuple(module.name for module in pkgutil.iter_modules(folders or []))


def _has_gpu() -> bool:
    return any(map(os.path.exists, _DEVICE_FILES))
