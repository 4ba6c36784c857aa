"""Tracing attention as plain matmuls, whichever kernel a model or its framework asks for.

So the graph is the same on every machine, and lowering chooses the kernel. JAX refuses to trace
cuDNN's call where cuDNN could not run, so the request is changed before JAX sees it.
"""

import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util

Arguments = dict[str, Any]

_JAX_ATTENTION = jax.nn.dot_product_attention
# It belongs to a thread and to `jit`'s key, so a function's two traces are never mixed up.
_plain = jax.make_user_context(False)
_lock = threading.Lock()
_users: dict[types.FunctionType, int] = {}
source_info_util.register_exclusion(__file__)


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Inside, `jax.nn` and Keras call neither cuDNN nor Splash. It is a decorator too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_intercepted(_JAX_ATTENTION, _without_cudnn))
        if keras := sys.modules.get("keras.src.backend.jax.ops.nn"):
            stack.enter_context(_intercepted(keras.dot_product_attention, _without_flash))
        stack.enter_context(_plain(True))
        yield


def _without_cudnn(given: Arguments) -> None:
    if given.get("implementation") == "cudnn":
        given["implementation"] = "xla"


def _without_flash(given: Arguments) -> None:
    if given.get("attn_logits_soft_cap") is None:  # Keras has a cap only in Splash.
        given["flash_attention"] = False


@contextlib.contextmanager
def _intercepted(function: Any, change: Callable[[Arguments], None]) -> Iterator[None]:
    """Change the arguments of a function's calls, while any thread is inside.

    A model may hold the function under any name, or in a `partial`. So what is replaced is the
    function's code, and not a module's attribute.
    """
    with _lock:
        if function not in _users:
            _redirect(function, change)
        _users[function] = _users.get(function, 0) + 1
    try:
        yield
    finally:
        with _lock:
            _users[function] -= 1
            if not _users[function]:
                stock = vars(function).pop("__wrapped__")
                function.__code__, function.__kwdefaults__ = stock.__code__, stock.__kwdefaults__
                del _users[function]


def _redirect(function: Any, change: Callable[[Arguments], None]) -> None:
    stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    signature = inspect.signature(stock)

    def changed(*args: Any, **kwargs: Any) -> Any:
        if not _plain.value:
            return stock(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        change(bound.arguments)
        return stock(*bound.args, **bound.kwargs)

    function.__wrapped__ = stock  # Linen reads the signature.
    function.__kwdefaults__ = {**(stock.__kwdefaults__ or {}), "_to": changed}
    function.__code__ = _forward.__code__


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)
