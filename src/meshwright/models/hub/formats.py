"""How an architecture's settings and variables are named and shaped in transformers."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from meshwright.errors import Error

Settings = dict[str, Any]

_LEAVES = {"bias": "bias", "mean": "running_mean", "var": "running_var"}
# For a kernel of each rank, where its axes are in PyTorch's, which starts with (outputs, inputs).
_KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer's name in the files. Each `{}` stands for an index in its path."""

    name: str
    #: Whether the files have its kernel with the outputs first.
    transposed: bool = True
    #: It is number `part` of the `parts` that the files join along their last axis.
    part: int = 0
    parts: int = 1
    #: Whether it is a stack of kernels, which the files keep apart. Its last `{}` is their index.
    stacked: bool = False


@dataclasses.dataclass(frozen=True)
class Place:
    """Where the files keep one variable."""

    name: str
    #: The stored tensor's shape.
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    layer: Layer
    #: Which part of the variable it is: one entry of a stack, or all.
    index: tuple[int, ...] = ()

    def take(self, stored: np.ndarray) -> np.ndarray:
        """The variable, as a view of the stored tensor."""
        return np.split(stored, self.layer.parts, axis=-1)[self.layer.part].transpose(self.axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """One architecture's translation."""

    model_type: str
    model: Any
    config: Any
    #: The class in transformers, and the prefix that it puts before the names of its base model.
    architecture: str
    prefix: str
    layers: Mapping[str, Layer]
    #: Matches the names of stored tensors that are no weights, without their prefix.
    ignored: str
    #: For each field of the configuration that has a key of its own: that key, and its default.
    fields: Mapping[str, tuple[str, Any]]
    #: The fields whose keys may be null, whatever their default.
    nullable: Collection[str] = ()
    #: Other names for those keys, from the `attribute_map` of transformers. An alias wins.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: Keys that change the mathematics, with the values that are implemented, the default first.
    fixed: Mapping[str, tuple[Any, ...]]
    #: The other fields from the keys, and the keys that follow from a configuration.
    read_rest: Callable[[Settings], Settings]
    write_rest: Callable[[Any, Settings], Settings]

    def read(self, settings: Settings) -> Any:
        """The configuration that a `config.json` describes, or an `Error`."""
        base = re.sub("(For|LMHead).*", "Model", self.architecture)
        classes: tuple[Any, ...] = (None, [], [self.architecture], [base])
        fixed = {"architectures": classes, **_NEVER, **self.fixed}
        for key, allowed in fixed.items():
            if settings.get(key, allowed[0]) not in allowed:
                wanted = [self.architecture] if key == "architectures" else allowed[0]
                raise Error(
                    f"{key}={settings[key]!r} is not implemented. "
                    f"Use a model with {f'no {key}' if wanted is None else f'{key}={wanted!r}'}."
                )
        given = {key: alias for alias, key in self.aliases.items() if alias in settings}
        keys = {name: given.get(key, key) for name, (key, _) in self.fields.items()}
        fields = {
            name: _typed(settings, keys[name], default, name in self.nullable)
            for name, (_, default) in self.fields.items()
        }
        try:
            return self.config(**fields | self.read_rest(self._with_defaults(settings)))
        except (Error, OverflowError) as error:
            # The configuration names its own fields, and the user is looking at the file's keys.
            message = re.sub(r"\w+(?==)", lambda name: keys.get(name[0], name[0]), str(error))
            raise Error(message) from None

    def _with_defaults(self, settings: Settings) -> Settings:
        named = {key: settings[alias] for alias, key in self.aliases.items() if alias in settings}
        return dict(self.fields.values()) | settings | named

    def write(self, config: Any, original: Settings) -> Settings:
        """The `config.json` of `config`, with what else the `original` one held."""
        keys = {key: getattr(config, name) for name, (key, _) in self.fields.items()}
        kind = {"model_type": self.model_type, "architectures": [self.architecture]}
        rest = {key: value for key, value in original.items() if key not in self.aliases}
        return self.write_rest(config, rest | keys | kind)

    def places(self, path: str, shape: tuple[int, ...]) -> list[Place]:
        """Where the variable of this path and shape is stored."""
        if (layer := self.layers.get(re.sub(r"\d+", "{}", path))) is not None and layer.stacked:
            numbers, axes = re.findall(r"\d+", path), _KERNEL_AXES[2]
            names = (f"{layer.name.format(*numbers, n)}.weight" for n in range(shape[0]))
            return [Place(name, shape[:0:-1], axes, layer, (n,)) for n, name in enumerate(names)]
        owner, _, leaf = path.rpartition("/")
        layer = self.layers[re.sub(r"\d+", "{}", owner)]
        name = layer.name.format(*re.findall(r"\d+", owner))
        moved = leaf == "kernel" and layer.transposed
        axes = _KERNEL_AXES[len(shape)] if moved else tuple(range(len(shape)))
        *leading, last = (shape[axis] for axis in np.argsort(axes))
        stored = (*leading, last * layer.parts)
        return [Place(f"{name}.{_LEAVES.get(leaf, 'weight')}", stored, axes, layer)]


# Quantised weights, code of the model's own, heads that were cut out, and layers that differ.
_NEVER: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None, {}),
    "pruned_heads": (None, {}),
    "per_layer_config": (None, {}),
}


def _typed(settings: Settings, key: str, default: Any, nullable: bool) -> Any:
    if (value := settings.get(key, default)) is None and nullable:
        return None
    if default is not None and (
        value is None or isinstance(value, bool) != isinstance(default, bool)
    ):
        raise Error(f"{key}={value!r} has the wrong type. Give a value such as {default!r}.")
    return value
