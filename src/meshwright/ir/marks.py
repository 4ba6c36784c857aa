"""Named scopes that record which layer made each operation, while a model is traced.

No framework leaves a layer's path in a trace, so for that time each class of layer has a
`__call__` that opens a named scope. A transform such as `nnx.scan` calls a copy of the layer,
which is marked by its class alone: `owners` tells from the variables that it reads which it is.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from meshwright.frontends.layers import layers_of

PREFIX = "meshwright "
PATH, COPY, INSIDE = "path", "copy", "inside"

_numbers = itertools.count()
_patching = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Mark:
    """One call. `text` is a `PATH`, the class of a `COPY`, or a path `INSIDE` the last copy."""

    kind: str
    text: str
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))

    def __str__(self) -> str:
        return f"{PREFIX}{self.kind} {self.number} {self.text}"

    @classmethod
    def read(cls, name: str) -> "Mark":
        kind, number, text = name.removeprefix(PREFIX).split(" ", 2)
        return cls(kind, text, int(number))


def marks_in(source: Any) -> tuple[Mark, ...]:
    """The marks that were open at one of an operation's `calls`, from the outermost."""
    stack = source.name_stack.stack
    return tuple(_read(entry.name) for entry in stack if entry.name.startswith(PREFIX))


_read = functools.lru_cache(maxsize=256)(Mark.read)


@dataclasses.dataclass(frozen=True)
class _Call:
    layer: Any
    mark: Mark
    inside: dict[int, str]
    """The layers of the innermost copy that is being called, by identity."""


class Recorder:
    """What the layers of a model did while it was traced."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        self.classes: dict[str, str] = {}
        """The name of each layer's class, by path."""
        self.results: dict[Mark, Any] = {}
        """What `describe` said of the result of each call."""
        self._failure: tuple[BaseException, str] | None = None
        self._describe = describe
        self._paths: dict[int, str] = {}
        self._open: list[_Call] = []

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Inside, calls of the model's layers on this thread are marked."""
        layers = layers_of(model)
        self.classes = {path: type(layer).__name__ for path, layer in layers.items()}
        self._paths = {id(layer): path for path, layer in reversed(layers.items())}
        classes = {type(layer) for layer in layers.values() if callable(layer)}
        with _patching, contextlib.ExitStack() as undo:
            for cls, method in [(c, inspect.getattr_static(c, "__call__")) for c in classes]:
                if "__call__" in vars(cls):
                    undo.callback(type.__setattr__, cls, "__call__", method)
                else:
                    undo.callback(type.__delattr__, cls, "__call__")
                type.__setattr__(cls, "__call__", self._marking(method))
            yield

    def blamed(self, error: BaseException) -> str | None:
        """The innermost layer that an exception, or one that it replaced, came from."""
        cause: BaseException | None = error
        while cause is not None and self._failure is not None:
            if cause is self._failure[0]:
                return self._failure[1]
            cause = cause.__context__
        return None

    def _marking(self, method: Any) -> Callable[..., Any]:
        thread = threading.get_ident()

        @functools.wraps(method)
        def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = method.__get__(layer, type(layer))
            if threading.get_ident() != thread or (self._open and self._open[-1].layer is layer):
                return bound(*args, **kwargs)
            self._open.append(call := self._identify(layer))
            try:
                with jax.named_scope(str(call.mark)):
                    result = bound(*args, **kwargs)
            except Exception as error:
                if self.blamed(error) is None and self._label():
                    self._failure = (error, f"'{self._label()}' ({type(layer).__name__})")
                raise
            finally:
                self._open.pop()
            self.results[call.mark] = self._describe(result)
            return result

        return __call__

    def _identify(self, layer: Any) -> _Call:
        inside = self._open[-1].inside if self._open else {}
        if (path := self._paths.get(id(layer))) is not None:
            return _Call(layer, Mark(PATH, path), inside)
        if (path := inside.get(id(layer))) is not None:
            return _Call(layer, Mark(INSIDE, path), inside)
        inside = {id(inner): path for path, inner in layers_of(layer).items()}
        return _Call(layer, Mark(COPY, type(layer).__name__), inside)

    def _label(self) -> str:
        """The path of the innermost open call, with `*` where it could be one of several."""
        path = copy = ""
        for mark in (call.mark for call in self._open):
            if mark.kind == COPY:
                found = [p.split("/") for p in candidates(self.classes, mark.text, path) or [path]]
                columns = zip(*found, strict=True)
                path = copy = "/".join(c[0] if len(set(c)) == 1 else "*" for c in columns)
            else:
                path = mark.text if mark.kind == PATH else join(copy, mark.text)
        return path


def join(*paths: str) -> str:
    return "/".join(filter(None, paths))


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or lies below it."""
    return not outer or path == outer or path.startswith(outer + "/")


def candidates(classes: dict[str, str], name: str, outer: str) -> list[str]:
    """The outermost layers of a class below `outer`."""
    found = [p for p, cls in classes.items() if cls == name and p != outer and is_within(p, outer)]
    depth = min((path.count("/") for path in found), default=0)
    return [path for path in found if path.count("/") == depth]
