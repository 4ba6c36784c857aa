"""What `with_layouts` and `with_mesh` share: a subclass that takes more keyword arguments."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any


def is_subclass(cls: object, module: str, *names: str) -> bool:
    """Whether `cls` derives from one of a framework's classes, without importing the framework."""
    if module not in sys.modules or not isinstance(cls, type):
        return False
    return issubclass(cls, tuple(getattr(sys.modules[module], name) for name in names))


def extend(cls: Any, keywords: Iterable[str], members: dict[str, Any]) -> Any:
    """A subclass under the same name, whose `members["__init__"]` shows `keywords` too."""
    old = inspect.signature(cls.__init__)
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in keywords
        if name not in old.parameters
    ]
    parameters = sorted([*old.parameters.values(), *added], key=lambda parameter: parameter.kind)

    @functools.wraps(cls.__init__)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # Keras records a constructor's arguments as the object's config. Ours are no part of it.
        config = getattr(vars(self).get("_auto_config"), "config", {})
        for parameter in added:
            config.pop(parameter.name, None)
        members["__init__"](self, *args, **kwargs)

    init.__signature__ = old.replace(parameters=parameters)  # type: ignore[attr-defined]
    identity = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    # An NNX class that opted out of being a pytree has to say so again in each subclass.
    options = {} if getattr(cls, "_pytree__is_pytree", True) else {"pytree": False}
    namespace = {**members, **identity, "__init__": init, "__signature__": _InitSignature()}
    return type(cls)(cls.__name__, (cls,), namespace, **options)


class _InitSignature:
    """Makes `inspect.signature(cls)` read `__init__`, not a metaclass's `__call__`."""

    def __get__(self, instance: Any, owner: Any) -> inspect.Signature | None:
        if instance is not None:
            return None
        signature = inspect.signature(owner.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def stems(cls: Any, suffix: str) -> list[str]:
    """The constructor's parameters that end in the pattern `suffix`, without it."""
    names = (re.fullmatch(f"(.+){suffix}", name) for name in parameters(cls))
    return [match[1] for match in names if match]


def parameters(cls: Any) -> list[str]:
    """The names that a constructor takes, with those that `**kwargs` hands to a base class."""
    names: list[str] = []
    for init in _methods(cls.__mro__, "__init__"):
        found = inspect.signature(init).parameters
        names += found
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values()):
            break
    return names


def assigned(classes: Sequence[Any], methods: Iterable[str], makers: Collection[str]) -> list[str]:
    """The attributes that these methods set in a statement that names one of `makers`.

    A signature is needed before any instance exists, and source text may not exist at all, so
    this reads the bytecode. What it misses is still accepted, only not shown.
    """
    names = []
    for method in (method for name in methods for method in _methods(classes, name)):
        making = False
        for step in dis.get_instructions(method):
            if step.opname == "STORE_ATTR":
                names += [step.argval.lstrip("_")] * making
                making = False
            elif step.opcode in dis.hasname and step.argval in makers:
                making = True
    return names


def _methods(classes: Sequence[Any], name: str) -> Iterator[Callable[..., Any]]:
    for base in classes:
        if name in vars(base) and inspect.isfunction(method := inspect.unwrap(vars(base)[name])):
            yield method
