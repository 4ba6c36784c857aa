"""Watching which collections a function gives to Linen's `apply`, and which of them change."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from meshwright.frontends.base import Arrays

Keys = tuple[Any, ...]

PARAMS = "params"

# A `jax.jit` around `apply` that has been traced before would not run the modules again.
_rehearsal = jax.make_user_context()


class Usage:
    """What Linen did while `watching`. `arrays` holds the model's own, by path.

    Arrays are followed by identity, which a JAX transformation around `apply` hides.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.given: set[str] = set()
        """The names of the collections that were passed to `apply`."""
        self.mutable: set[str] = set()
        self.written: set[str] = set()
        """Those in which a variable got a new value. What `sow` appends does not count."""
        self.passed_in: dict[str, str] = {}
        """By path, the collection in which Linen found an array."""
        self.latest: dict[str, Any] = {}
        """By path, the last value that Linen put in an array's place."""
        self._origins = {id(array): (path, array) for path, array in arrays.items()}
        self._inside = False

    def watching(self) -> contextlib.AbstractContextManager[None]:
        watcher: contextlib.AbstractContextManager[None] = linen.intercept_methods(self._intercept)
        return watcher

    def origin(self, array: Any) -> str | None:
        """The path of the model's array that this is, or is a new value of."""
        return self._origins.get(id(array), (None,))[0]

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        outermost = not self._inside and module.scope is not None
        if not outermost or context.method_name == "setup" or module.is_initializing():
            return method(*args, **kwargs)
        before, self._inside = dict(jax.tree.leaves_with_path(module.variables)), True
        names = {keys[0].key for keys in before}
        self.given |= names
        self.mutable.update(filter(module.is_mutable_collection, names))
        try:
            result = method(*args, **kwargs)
        finally:
            self._inside = False
        self._record(before, dict(jax.tree.leaves_with_path(module.variables)))
        return result

    def _record(self, before: dict[Keys, Any], after: dict[Keys, Any]) -> None:
        sown = set(map(_variable, after.keys() - before.keys()))
        for keys, old in before.items():
            name, new, path = keys[0].key, after.get(keys, old), self.origin(old)
            if path is not None:
                self.passed_in[path] = name
            if new is not old and _variable(keys) not in sown:
                self.written.add(name)
                if path is not None:
                    self.latest[path] = new
                    self._origins[id(new)] = path, new


def rehearse(fn: Callable[[Arrays], object], arrays: Arrays) -> Usage:
    """What `fn(arrays)` does with Linen, as far as it gets. Nothing is computed.

    It may work only in the task's `compute_dtype`. If it fails there too, that trace says why.
    """

    def run(arrays: Arrays) -> None:
        fn(arrays)

    with (usage := Usage({})).watching(), _rehearsal(object()), contextlib.suppress(Exception):
        jax.eval_shape(run, dict(arrays))
    return usage


def _variable(keys: Keys) -> Keys:
    """A leaf's keys as far as its variable, if that holds a tuple."""
    return tuple(itertools.takewhile(lambda k: not isinstance(k, jax.tree_util.SequenceKey), keys))
