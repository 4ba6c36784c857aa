"""What an export of a model, a task or a trainer holds, and where its tensors come from."""

import dataclasses
import json
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright.errors import Error, listing
from meshwright.models.hub import lineage, tensors
from meshwright.models.hub.description import Stored, format_of
from meshwright.models.hub.formats import Format, Place, Settings
from meshwright.models.hub.variables import Origin, Source, outline, stored_variables
from meshwright.sharding.placement import to_host
from meshwright.task import Task, traced
from meshwright.training.trainer import Trainer
from meshwright.variables.abstract_model import AbstractModel

Shapes = dict[str, jax.ShapeDtypeStruct]
#: Gives a variable whole, by its path. Every process must make the same calls.
Gather = Callable[[str], np.ndarray]

# A model that is trained in place stays itself, however far its weights move between exports.
_FIRST_SIGNS: weakref.WeakKeyDictionary[nnx.Module, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Contents:
    """A model as the tensors and settings of a folder."""

    form: Format
    config: Any
    origin: Origin | None
    source: Source | None
    shapes: Shapes
    #: The variables that make up each stored tensor, by path.
    parts: dict[str, dict[str, Place]]
    gather: Gather
    #: For a model without source weights: its `lineage.signs` at first, and perhaps now.
    signs: tuple[str, ...] = ()

    @property
    def digest(self) -> str | None:
        """That of the weights that the model was loaded from."""
        return self.source.digest if self.source else None

    def settings(self) -> Settings:
        """The `config.json`."""
        original = json.loads(self.origin.settings) if self.origin else {}
        dtype = max(self.shapes.values(), key=tensors.nbytes).dtype.name
        # Older versions of transformers read the second key.
        return self.form.write(self.config, original) | {"dtype": dtype, "torch_dtype": dtype}

    def paths(self, name: str) -> list[str]:
        """The variables of a stored tensor, in the order in which they are gathered and joined."""
        places = self.parts.get(name, {})
        return sorted(places, key=lambda path: places[path].layer.part)

    def tensor(self, name: str, gather: Gather) -> np.ndarray:
        """One stored tensor, from its variables."""
        if name not in self.parts:
            return np.zeros((), np.int64)
        places = self.parts[name]
        pairs = ((gather(path), places[path]) for path in self.paths(name))
        arrays = [x[place.index].transpose(np.argsort(place.axes)) for x, place in pairs]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)


def contents_of(subject: Any, dtype: Any = None) -> Contents:
    """Of a model, a `Trainer`, a `Task` before its first step, or a checkpoint's `Stored` model.

    Every process must call this.
    """
    model, abstract_model = subject, None
    if isinstance(subject, Task | Trainer):
        task = traced(subject) if isinstance(subject, Task) else subject._job.task
        model, abstract_model = task.outline, task.base_model
    elif isinstance(subject, Stored):
        model = subject.outline
    form, variables = format_of(model), stored_variables(model)
    _check_variables(variables, form, model.config)

    def gather(path: str) -> np.ndarray:
        if isinstance(subject, Trainer):
            return np.asarray(subject._job.whole(path))
        if isinstance(subject, Stored):
            return subject.whole(path)
        return _on_host(variables[path].get_value())

    origin, source = getattr(model, "origin", None), getattr(model, "source", None)
    found = Contents(form, model.config, origin, source, *_tensors(variables, form, dtype), gather)
    if found.digest:
        return found
    return dataclasses.replace(found, signs=_signs(found, subject, abstract_model))


def _signs(
    contents: Contents, subject: Any, abstract_model: AbstractModel | None
) -> tuple[str, ...]:
    # In the order of a folder's tensors, which are read without the prefix.
    names = {name.removeprefix(contents.form.prefix): name for name in contents.shapes}
    shapes = {short: contents.shapes[name].shape for short, name in names.items()}
    sampled = [names[short] for short in lineage.smallest_matrices(shapes)]

    def signs(gather: Gather) -> str:
        return lineage.signs(contents.tensor(name, gather) for name in sampled)

    if abstract_model is not None:
        initial = _initial(
            abstract_model, [path for name in sampled for path in contents.paths(name)]
        )
        first = signs(initial.__getitem__)
        return (first,) if isinstance(subject, Task) else (first, signs(contents.gather))
    if isinstance(subject, Stored):
        return (signs(contents.gather),)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(subject)):
        return ()
    now = signs(contents.gather)
    return _FIRST_SIGNS.setdefault(subject, now), now


def _check_variables(variables: dict[str, nnx.Variable[Any]], form: Format, config: Any) -> None:
    found, expected = (
        {(path, variable.shape) for path, variable in each.items()}
        for each in (variables, stored_variables(outline(form, config)))
    )
    if found != expected:
        raise Error(
            f"The variables {listing(sorted({path for path, _ in found ^ expected}))} are not as "
            "model.config describes them, so the folder could not be loaded. "
            "Set model.config to match, or undo the change to the model."
        )


def _tensors(
    variables: dict[str, nnx.Variable[Any]], form: Format, dtype: Any
) -> tuple[Shapes, dict[str, dict[str, Place]]]:
    shapes: Shapes = {}
    parts: dict[str, dict[str, Place]] = {}
    placed = ((p, x, place) for p, x in variables.items() for place in form.places(p, x.shape))
    for path, variable, place in placed:
        kept = dtype is None or not isinstance(variable, nnx.Param)
        shapes[place.name] = jax.ShapeDtypeStruct(place.shape, variable.dtype if kept else dtype)
        parts.setdefault(place.name, {})[path] = place
        if place.name.endswith(".running_mean"):
            # PyTorch's batch normalisation expects this counter, though it does not use it here.
            counter = place.name.replace("running_mean", "num_batches_tracked")
            shapes[counter] = jax.ShapeDtypeStruct((), np.int64)
    return shapes, parts


def _initial(abstract_model: AbstractModel, paths: list[str]) -> dict[str, np.ndarray]:
    """These variables as `init` makes them, on a device of this process."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("device",))
    layout = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return {
        p: np.asarray(x) for p, x in abstract_model.create(dict.fromkeys(paths, layout)).items()
    }


def _on_host(array: Any) -> np.ndarray:
    # JAX keeps the host's copy for as long as the array lives, so fetch from one that does not.
    return to_host(array.copy()) if isinstance(array, jax.Array) else np.asarray(array)
