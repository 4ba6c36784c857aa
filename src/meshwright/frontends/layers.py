"""Finding the objects in a model that are layers, by the paths that its variables have."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from meshwright.frontends.base import path_of

Found = Iterator[tuple[str, Any]]


def layers_of(model: Any) -> dict[str, Any]:
    """The layers of a model by path, its own being empty. A plain pytree has none."""
    finders = [finder for module, finder in _FINDERS.items() if module in sys.modules]
    return next((found for finder in finders if (found := dict(finder(model)))), {})


def normalizers_of(model: Any) -> list[str]:
    """The paths of the layers that normalise a weight in its own place, anew in every call."""
    names = {"flax.nnx": ["SpectralNorm", "WeightNorm"], "keras.layers": ["SpectralNormalization"]}
    kinds = tuple(getattr(sys.modules[m], n) for m in names if m in sys.modules for n in names[m])
    return [path for path, layer in layers_of(model).items() if isinstance(layer, kinds)]


def _nnx(model: Any) -> Found:
    nnx = sys.modules["flax.nnx"]
    for keys, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module):
            yield "/".join(map(str, keys)), node


def _equinox(model: Any, keys: tuple[Any, ...] = ()) -> Found:
    module = sys.modules["equinox"].Module
    if isinstance(model, module):
        yield path_of(keys), model
    children = jax.tree.leaves_with_path(model, lambda x: x is not model and isinstance(x, module))
    for inner, child in children:
        if child is not model and isinstance(child, module):
            yield from _equinox(child, (*keys, *inner))


def _keras(model: Any) -> Found:
    layer = sys.modules["keras"].Layer
    if isinstance(model, layer):
        yield "", model
        yield from _keras_layers(_children(model), "")
    else:
        yield from _keras_layers([x for x in jax.tree.leaves(model) if isinstance(x, layer)], "")


def _keras_layers(layers: Sequence[Any], outer: str) -> Found:
    """Keras leaves some models out of a path, so a layer without weights goes by its siblings."""
    paths = [_keras_path(layer) for layer in layers]
    prefix = next((path.rpartition("/")[0] for path in paths if path), outer)
    for layer, known in zip(layers, paths, strict=True):
        path = known or f"{prefix}/{layer.name}".removeprefix("/")
        yield path, layer
        yield from _keras_layers(_children(layer), path)


def _keras_path(layer: Any) -> str | None:
    for weight in layer.weights[:1]:
        before, name, _ = f"/{weight.path}".partition(f"/{layer.name}/")
        return f"{before}{name}".strip("/") if name else None
    return None


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


_FINDERS = {"keras": _keras, "flax.nnx": _nnx, "equinox": _equinox}
