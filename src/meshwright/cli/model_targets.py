"""Presets and published models as targets: the task, the data that suits it, and its export."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright import models
from meshwright.cli import image_settings
from meshwright.cli.recipe import Data, Recipe, Target
from meshwright.data.images import image_folder, image_split
from meshwright.data.order import Split
from meshwright.data.text import text_split
from meshwright.data.tokenizing import BYTE_VOCABULARY, BYTES, load_tokenizer, tokenizer_folder
from meshwright.errors import Error, listing
from meshwright.models.hub import download
from meshwright.models.hub.architectures import read_config
from meshwright.models.hub.variables import Origin
from meshwright.models.presets import PRESETS, Preset
from meshwright.spec import Spec
from meshwright.task import Task

_PRESET_STEPS = 100
_FINE_TUNING_SEQUENCE = 256
_SAMPLE_PROMPT, _SAMPLE_TOKENS = "The ", 300


@dataclasses.dataclass(frozen=True)
class _Source:
    """A preset, or with a `folder` a published model and the settings to fine-tune it with."""

    name: str
    preset: Preset
    recipe: Recipe
    folder: Path | None = None
    weights: bool = False

    def task(self, config: Any, inputs: Spec, targets: Spec, adapt: Callable[..., None]) -> Task:
        """The task for a model of `config`. `adapt` changes a new model to suit the data."""
        chosen = self.recipe.given("learning_rate", "warmup_steps", "compute_dtype")
        preset = dataclasses.replace(self.preset, config=config, **chosen)
        # A warm-up starts at the rate divided by its steps, so one step is none.
        plain = dataclasses.replace(preset, warmup_steps=max(preset.warmup_steps, 1)).task()

        def init(key: jax.Array) -> Any:
            if self.folder is None:
                model = plain.init(key)
            else:
                model = models.load(self.name, weights=self.weights, rngs=nnx.Rngs(key))
            adapt(model, key)
            model.train()
            return model

        batch = {"inputs": inputs, "targets": targets}
        return dataclasses.replace(plain, init=init, batch=batch, **self.recipe.given("seed"))

    @property
    def rows(self) -> int:
        return self.recipe.rows or self.preset.rows

    def data(self, split: Split, unit: str) -> Data:
        seed, count, held = self.recipe.seed or 0, split.training.count, split.held_out.count
        one_pass = -(-count // self.rows)
        summary = f"Data: {count:,} {unit}, {one_pass:,} steps for each pass"
        summary += f", and {held:,} held out" * bool(held)
        return Data(
            split.batches(self.rows, seed, evaluation=False),
            split.batches(self.rows, seed, evaluation=True) if held else None,
            _PRESET_STEPS if self.folder is None else one_pass,
            "\n  ".join([summary, *split.notes]),
        )


def model_target(name: str, recipe: Recipe, weights: bool) -> Target:
    """The target for a preset, a Hugging Face folder, or a name on the Hub."""
    source = _Source(name, PRESETS[name], recipe) if name in PRESETS else None
    source = source or _published(name, recipe, weights)
    config = source.preset.config
    if isinstance(config, models.ResNetConfig):
        recipe.refuse(["sequence", "tokenizer", "field"], f"'{name}' takes images")
        return _classifier(source, config)
    recipe.refuse(["image_size"], f"'{name}' takes text")
    return _language_model(source, config)


def _published(name: str, recipe: Recipe, weights: bool) -> _Source:
    # A misspelt preset should not be looked for on the Hub.
    if "/" not in name and not Path(name).is_dir():
        raise Error(
            f"Unknown target '{name}'. Give a preset ({listing(list(PRESETS), len(PRESETS))}), a "
            "model's folder, a Hugging Face name with its owner (distilbert/distilgpt2), or a "
            "Python file (.py) that defines `task`."
        )
    folder = download.with_config(name)
    _, config, _ = read_config(folder)
    if weights:
        download.fetch_rest(name, folder)
    rows, rate = (32, 1e-4) if isinstance(config, models.ResNetConfig) else (8, 5e-5)
    return _Source(name, Preset(config, rows, rate, warmup_steps=10), recipe, folder, weights)


def _language_model(source: _Source, config: Any) -> Target:
    recipe, published = source.recipe, source.folder is not None
    length = recipe.sequence or config.context
    if published:
        length = recipe.sequence or min(config.context, _FINE_TUNING_SEQUENCE)
        if length > config.context:
            raise Error(
                f"--sequence {length} is longer than the context of '{source.name}'. "
                f"Use {config.context} or less."
            )
    named = None if recipe.tokenizer in (None, "bytes") else tokenizer_folder(recipe.tokenizer)
    own = source.folder if recipe.tokenizer is None else None
    if own and config.vocabulary == BYTE_VOCABULARY and not (own / "tokenizer.json").exists():
        own = None  # An export of a preset that reads bytes.
    tokenizer = functools.cache(lambda: load_tokenizer(named or own))
    if not published:
        vocabulary = max(config.vocabulary, tokenizer().vocabulary)
        config = dataclasses.replace(
            config, context=max(config.context, length), vocabulary=vocabulary
        )

    def data() -> Data:
        if published and not recipe.files:
            raise Error(f"Give the text to train '{source.name}' on: --data notes.txt.")
        if tokenizer().vocabulary > config.vocabulary:
            raise Error(
                f"The tokenizer has {tokenizer().vocabulary} ids, and '{source.name}' only "
                f"{config.vocabulary}. Give the model's own with --tokenizer."
            )
        field, share = recipe.field or "text", recipe.held_out or 0
        split = text_split(recipe.files, length, tokenizer(), field, share)
        return source.data(split, f"rows of {length} tokens")

    def adapt(model: Any, _: jax.Array) -> None:
        if named:  # An export takes its tokenizer from the model's origin.
            model.origin = Origin(named, model.origin.settings if published else "{}")
        elif published and recipe.tokenizer == "bytes":
            del model.origin

    tokens = Spec((source.rows, length), "int32")
    return Target(
        task=source.task(config, tokens, tokens, adapt),
        data=data,
        predicts_tokens=True,
        sample=_sample_bytes if not published and tokenizer() is BYTES else None,
    )


def _classifier(source: _Source, config: models.ResNetConfig) -> Target:
    recipe = source.recipe
    if len(recipe.files or ()) > 1:
        raise Error(f"'{source.name}' takes one folder of images, with a folder for each class.")
    images = image_folder(recipe.files[0]) if recipe.files else None
    classes, labels = list(images.classes if images else ()), image_settings.labels(source.folder)
    processor = image_settings.settings(source.folder, recipe.image_size)
    preparation = image_settings.read(source.folder, recipe.image_size)
    config = dataclasses.replace(config, classes=len(classes) or config.classes)

    def data() -> Data:
        if images is None:
            raise Error(f"Give the images to train '{source.name}' on: --data FOLDER.")
        if config.channels != 3:
            raise Error(f"'{source.name}' takes {config.channels} channels, and --data gives RGB.")
        return source.data(image_split(images, preparation, recipe.held_out or 0), "images")

    def adapt(model: Any, key: jax.Array) -> None:
        if source.folder is None or not classes or classes == labels:
            return
        # So that the export's weights never stand beside the old names, even for a moment.
        renamed = json.loads(model.origin.settings) | image_settings.naming(classes)
        model.origin = Origin(model.origin.folder, json.dumps(renamed))
        if sorted(classes) == sorted(labels):  # The head knows them, by other numbers.
            order = np.array([labels.index(name) for name in classes])
            for weight in (model.head.kernel, model.head.bias):
                weight.set_value(weight[...][..., order])
        else:
            # From zero, a new head sends no noise back into the layers that are trained already.
            model.config = config
            model.head = nnx.Linear(
                config.widths[-1],
                config.classes,
                kernel_init=nnx.initializers.zeros,
                rngs=nnx.Rngs(key),
            )

    inputs = Spec((source.rows, *preparation.shape, config.channels))
    return Target(
        task=source.task(config, inputs, Spec((source.rows,), "int32"), adapt),
        data=data,
        describe_export=functools.partial(image_settings.write, classes, processor),
    )


def _sample_bytes(model: Any) -> str:
    prompt = _SAMPLE_PROMPT.encode()
    tokens = models.generate(
        model, prompt, _SAMPLE_TOKENS, temperature=0.7, vocabulary=BYTE_VOCABULARY
    )
    text = (prompt + bytes(tokens)).decode(errors="replace")
    # A young model writes any byte, and a terminal would obey the control characters.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
