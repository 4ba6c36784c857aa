"""What a Keras model holds, and what in it a training loss may fail to honour."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import keras

from meshwright.errors import listing


def roots_in(model: Any) -> list[Any]:
    """The outermost layers and the loose variables. `model` may be a container of them."""
    return [x for x in jax.tree.leaves(model) if isinstance(x, keras.Layer | keras.Variable)]


def layers_in(model: Any) -> list[Any]:
    """Every layer, however deep, the outermost first."""
    roots = [root for root in roots_in(model) if isinstance(root, keras.Layer)]
    return [layer for root in roots for layer in root._flatten_layers()]


def variables_in(model: Any) -> list[Any]:
    """Every variable, once."""
    found = (v for root in roots_in(model) for v in getattr(root, "variables", [root]))
    return list({id(variable): variable for variable in found}.values())


def review(
    model: Any, variables: Mapping[str, Any], written: Collection[str], frozen: Collection[str]
) -> None:
    """Warn where a loss that wrote these paths trains otherwise than Keras's own loop."""
    changed = {id(variables[path]) for path in written}
    modal = [layer for layer in layers_in(model) if layer.trainable and _has_training_mode(layer)]
    if modal and not any(id(v) in changed for layer in modal for v in layer.variables):
        warnings.warn(
            f"The loss never runs {listing([layer.name for layer in modal])} in training mode, so "
            "dropout is off and batch statistics stay as they are. Give the loss a parameter "
            "`training`, and call model(x, training=training).",
            stacklevel=2,
        )


def _has_training_mode(layer: Any) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return True
    rates = [getattr(layer, name, 0) for name in ("rate", "dropout", "recurrent_dropout")]
    seeded = hasattr(layer, "seed_generator")
    return seeded and any(isinstance(rate, float) and rate > 0 for rate in rates)
