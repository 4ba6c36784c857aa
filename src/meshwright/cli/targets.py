"""Turning a command's TARGET into a task, with its data."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import meshwright as mw
from meshwright.cli.recipe import Data, Recipe, Target
from meshwright.errors import Error


@contextlib.contextmanager
def opened(
    name: str, recipe: Recipe, cpu_devices: int | None = None, *, weights: bool = True
) -> Iterator[Target]:
    """Initialize and load a target. Inside, a fault in the user's file becomes an `Error`.

    Without `weights` the target is only to be planned or analysed, and none are fetched.
    """
    mw.initialize(cpu_devices)
    if not name.endswith(".py"):
        from meshwright.cli.model_targets import model_target

        yield model_target(name, recipe, weights)
        return
    allowed = [
        "compute_dtype",
        "seed",
        "steps",
        "lora",
        "lora_alpha",
        "lora_targets",
        *(() if weights else ("rows", "sequence")),
    ]
    recipe.allow(allowed, f"'{name}' gives its own `task` and `data`")
    with _blaming(name):
        module = _import(Path(name))
        mw.initialize(cpu_devices)  # The flag wins over a call in the file.
        target = _from_module(name, vars(module), recipe.steps)
        yield dataclasses.replace(target, task=_adjusted(name, target.task, recipe))


def _adjusted(name: str, task: "mw.Task", recipe: Recipe) -> "mw.Task":
    from meshwright.cli.symbolic_task import resized_example, sequence_length
    from meshwright.task import traced

    changes = recipe.given("compute_dtype", "seed")
    if recipe.sequence and not sequence_length(task):
        raise Error(f"The example in '{name}' has no array of token ids. Leave --sequence out.")
    if recipe.rows or recipe.sequence:
        rows = recipe.rows or traced(task).example.rows
        changes["batch"] = resized_example(task, rows, recipe.sequence or sequence_length(task))
    return recipe.adapted(dataclasses.replace(task, **changes) if changes else task)


def _import(path: Path) -> ModuleType:
    # Its own name would hide a module of that name, and "__main__" would run its script part.
    spec = importlib.util.spec_from_file_location("__meshwright_target__", path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise Error(f"There is no file '{path}'. Check the path.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    # A file that parses its own arguments must not find ours.
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        # Compiled here, since Python's cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), str(path.resolve()), "exec"), vars(module))
    finally:
        sys.argv = arguments
    return module


def _from_module(name: str, names: Mapping[str, Any], steps: int | None) -> Target:
    task = names.get("task")
    if not isinstance(task, mw.Task):
        found = "no `task`" if task is None else f"`task` as a {type(task).__name__}"
        raise Error(f"'{name}' defines {found}. Add `task = mw.Task(...)` at its top level.")

    def data() -> Data:
        held_out = names.get("eval_data")
        if callable(held_out) and not isinstance(held_out, Iterable):  # Each call starts it anew.
            held_out = _Again(functools.partial(_batches, name, "eval_data", held_out))
        elif held_out is not None:
            held_out = _batches(name, "eval_data", held_out)
        return Data(_batches(name, "data", names["data"]), held_out, steps)

    return Target(
        task=task,
        data=None if names.get("data") is None else data,
        pins={"layouts": names["layouts"]} if "layouts" in names else {},
    )


@dataclasses.dataclass(frozen=True)
class _Again:
    batches: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches())


def _batches(name: str, key: str, data: Any) -> Iterable[Any]:
    from meshwright.sharding.batches import is_iterable

    batches = data() if callable(data) and not isinstance(data, Iterable) else data
    if not is_iterable(batches):
        raise Error(
            f"`{key}` in '{name}' is a {type(batches).__name__}. Make it an iterable of batches, "
            "such as a list or a generator."
        )
    return batches  # type: ignore[no-any-return]


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Give an exception that passed through the user's file as one message, with the line."""
    try:
        yield
    except Exception as error:
        path = str(Path(name).resolve())
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename == path:
            lines, cause = [error.lineno], f"SyntaxError: {error.msg}"
        if os.environ.get("MESHWRIGHT_TRACEBACK"):
            traceback.print_exc()
        if lines:
            raise Error(f"'{name}', line {lines[-1]}: {cause}") from error
        if isinstance(error, TypeError):
            raise Error(f"'{name}': {cause}") from error
        raise
