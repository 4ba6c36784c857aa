"""From a folder to a model whose weights are still on disk."""

import json
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.errors import Error, listing
from meshwright.frontends.nnx_modes import auto_mode
from meshwright.models.hub import download, files, lineage, tensors
from meshwright.models.hub.architectures import read_config
from meshwright.models.hub.formats import Format, Place
from meshwright.models.hub.variables import Origin, Source, outline, stored_variables, weight_type

Tensors = dict[str, np.ndarray]

# Under a trace, this leaves each device to convert its own shard. Without `jit`, newer versions of
# JAX would convert the whole array at once.
_convert = jax.jit(jax.lax.convert_element_type, static_argnums=1)
_stack = jax.jit(jnp.stack)


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: Any = "float32",
    *,
    weights: bool = True,
    rngs: nnx.Rngs | None = None,
) -> Any:
    """A `GPT2`, `Llama` or `ResNet` from a Hugging Face folder, or from its name on the Hub.

    The weights are memory maps, so as a task's `init` this reads little more than the files'
    headers, and each process later reads its own shards. Called directly, the model infers, as in
    transformers. A step runs it in training mode, unless it is wholly frozen or its `eval()` was
    called.

    Args:
        name_or_folder: A folder wins over a name on the Hub.
        dtype: The type of the parameters. "auto" is the one that they are stored in.
        weights: If false, only the configuration is fetched, and the weights are random.
        rngs: Seeds dropout, and random weights.
    """
    as_stored = isinstance(dtype, str) and dtype == "auto"
    dtype = None if as_stored else weight_type("float32" if dtype is None else dtype)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    folder = download.with_config(name_or_folder)
    form, config, settings = read_config(folder)
    if weights:
        download.fetch_rest(name_or_folder, folder)
        model = outline(form, config)
        stored = read_tensors(form, folder)
        model.source = Source(folder, lineage.digest(stored))
        _fill(model, form, folder, stored)
        _seed(model, rngs)
    else:
        model = form.model(config, rngs=rngs)
        model.source = Source(folder, None)
        # Rounded as the real weights are, so that a plan for these is one for those.
        kept = settings.get("dtype") or settings.get("torch_dtype")
        if kept in ("bfloat16", "float16"):
            round_parameters(model, weight_type(kept))
    if dtype is not None:
        round_parameters(model, dtype)
    for variable in stored_variables(model).values():
        if not isinstance(variable, nnx.Param):
            # Statistics are small, and are updated in place by steps too fine for 16 bits.
            variable.set_value(jnp.asarray(variable.get_value(), jnp.float32))
    model.origin = Origin(folder, json.dumps(settings))
    return auto_mode(model)


def round_parameters(model: Any, dtype: Any) -> None:
    """Convert a model's parameters in place."""
    for variable in stored_variables(model).values():
        if isinstance(variable, nnx.Param) and variable.dtype != dtype:
            variable.set_value(_convert(variable.get_value(), dtype))


def _fill(model: Any, form: Format, folder: Path, stored: Tensors) -> None:
    if getattr(model.config, "tied_head", False):
        _tie(stored, form, folder)
    variables = stored_variables(model)
    places = {path: form.places(path, variable.shape) for path, variable in variables.items()}
    names = {x.name.removeprefix(form.prefix): x for each in places.values() for x in each}
    faults = {
        "lack": [place.name for name, place in names.items() if name not in stored],
        "also hold": [n for n in stored if n not in names and not re.fullmatch(form.ignored, n)],
    }
    if found := [f"{verb} {listing(which)}" for verb, which in faults.items() if which]:
        raise Error(
            f"The weights in '{folder}' {', and '.join(found)}, so they are not those of the "
            f"{form.architecture} in its {files.CONFIG}. Fetch both again, from one model."
        )

    def taken(place: Place) -> np.ndarray:
        array = stored[place.name.removeprefix(form.prefix)]
        if array.shape != place.shape or not jnp.issubdtype(array.dtype, jnp.floating):
            raise Error(
                f"'{place.name}' in '{folder}' is {array.dtype}{list(array.shape)}, and its "
                f"{files.CONFIG} needs floating point of shape {list(place.shape)}. "
                "Fetch both again, from one model that is not quantised."
            )
        return place.take(array)

    for path, each in places.items():
        arrays = list(map(taken, each))
        variables[path].set_value(_stack(arrays) if each[0].index else arrays[0])


def read_tensors(form: Format, folder: Path) -> Tensors:
    """All the folder's tensors, by names without the prefix, which only some folders have."""
    stored: Tensors = {}
    for shard in files.shard_names(folder):
        for name, array in tensors.read(folder / shard).items():
            if stored.setdefault(name.removeprefix(form.prefix), array) is not array:
                raise Error(f"'{folder}' holds the tensor {name!r} twice. Fetch it again.")
    return stored


def _tie(stored: Tensors, form: Format, folder: Path) -> None:
    """Some folders keep a tied table under both its names, and some only as the head."""
    head, table = (f"{form.layers[layer].name}.weight" for layer in ("head", "tokens"))
    if (copy := stored.pop(head, None)) is None:
        return
    original = stored.setdefault(table.removeprefix(form.prefix), copy)
    # Training moves every row of a head that is not tied, so a few rows show it.
    rows = slice(None, None, max(1, len(copy) // 16))
    if not np.array_equal(original[rows], copy[rows]):
        raise Error(
            f"'{folder}' holds a '{head}' that differs from '{table}', though its {files.CONFIG} "
            "ties them. Set tie_word_embeddings to false there."
        )


def _seed(model: Any, rngs: nnx.Rngs) -> None:
    streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
    if streams:
        for stream, key in zip(
            streams, jax.random.split(rngs.dropout(), len(streams)), strict=True
        ):
            stream.key.set_value(key)
            stream.count.set_value(jnp.zeros(stream.count.shape, stream.count.dtype))
