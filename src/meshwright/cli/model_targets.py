"""Presets and published models as targets: the task, the data that suits it, and its export."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright import models
from meshwright.cli import image_settings
from meshwright.cli.recipe import Data, Recipe, Target
from meshwright.data.chats import Chats, holds_conversations
from meshwright.data.conversations import MESSAGES
from meshwright.data.images import image_folder, image_split
from meshwright.data.order import Split
from meshwright.data.text import text_split
from meshwright.data.tokenizing import BYTE_VOCABULARY, BYTES, load_tokenizer, tokenizer_folder
from meshwright.errors import Error, listing
from meshwright.models.hub import download
from meshwright.models.hub.architectures import read_config
from meshwright.models.hub.loading import round_parameters
from meshwright.models.hub.variables import Origin
from meshwright.models.presets import PRESETS, Preset, chat_loss
from meshwright.spec import Spec
from meshwright.task import Task

_PRESET_STEPS = 100
_FINE_TUNING_SEQUENCE, _LONGEST_CHAT_SEQUENCE = 256, 2048
_LORA_RATE = 2e-4
_SAMPLE_PROMPT, _SAMPLE_TOKENS = "The ", 300


@dataclasses.dataclass(frozen=True)
class _Source:
    """A preset, or with a `folder` a published model and the settings to fine-tune it with."""

    name: str
    preset: Preset
    recipe: Recipe
    folder: Path | None = None
    weights: bool = False

    def task(
        self,
        config: Any,
        batch: Mapping[str, Spec],
        adapt: Callable[..., None],
        data: Callable[[], Data],
    ) -> Task:
        """The task for a model of `config`. `adapt` changes a new model to suit the data."""
        recipe = self.recipe
        chosen = recipe.given("learning_rate", "warmup_steps", "compute_dtype", "decay")
        chosen |= {"steps": data().steps} if recipe.decay else {}
        preset = dataclasses.replace(self.preset, config=config, **chosen)
        # A warm-up starts at the rate divided by its steps, so one step is none.
        plain = dataclasses.replace(preset, warmup_steps=max(preset.warmup_steps, 1)).task()

        def init(key: jax.Array) -> Any:
            if self.folder is None:
                model = plain.init(key)
                if recipe.lora and plain.compute_dtype is not None:  # As published weights are.
                    for dtype in (plain.compute_dtype, np.dtype("float32")):
                        round_parameters(model, dtype)
            else:
                model = models.load(self.name, weights=self.weights, rngs=nnx.Rngs(key))
            adapt(model, key)
            model.train()
            return model

        loss = chat_loss if "segments" in batch else plain.loss
        task = dataclasses.replace(plain, init=init, loss=loss, batch=batch, **recipe.given("seed"))
        # PEFT has no layer for a mixture's router.
        mixture = getattr(config, "experts", None)
        return recipe.adapted(task, r"blocks/\d+/(attention|mlp)/.*" if mixture else None)

    @property
    def rows(self) -> int:
        return self.recipe.rows or self.preset.rows

    def data(self, split: Split, unit: str) -> Data:
        seed, count, held = self.recipe.seed or 0, split.training.count, split.held_out.count
        one_pass = -(-count // self.rows)
        summary = f"Data: {count:,} {unit}, {one_pass:,} steps for each pass"
        summary += f", and {held:,} held out" * bool(held)
        usual = _PRESET_STEPS if self.folder is None else one_pass
        passes = self.recipe.epochs and math.ceil(self.recipe.epochs * count / self.rows)
        return Data(
            split.batches(self.rows, seed, evaluation=False),
            split.batches(self.rows, seed, evaluation=True) if held else None,
            int(self.recipe.steps or passes or usual),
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
    rate = _LORA_RATE if recipe.lora else rate
    return _Source(name, Preset(config, rows, rate, warmup_steps=10), recipe, folder, weights)


def _language_model(source: _Source, config: Any) -> Target:
    recipe, published = source.recipe, source.folder is not None
    if published and (recipe.sequence or 0) > config.context:
        raise Error(
            f"--sequence {recipe.sequence} is longer than the context of '{source.name}'. "
            f"Use {config.context} or less."
        )
    named = None if recipe.tokenizer in (None, "bytes") else tokenizer_folder(recipe.tokenizer)
    own = source.folder if recipe.tokenizer is None else None
    if own and config.vocabulary == BYTE_VOCABULARY and not (own / "tokenizer.json").exists():
        own = None  # An export of a preset that reads bytes.
    tokenizer = functools.cache(lambda: load_tokenizer(named or own))
    chats = _chats(source, named or own)
    length = recipe.sequence or _usual_length(source, config, chats)
    if not published:
        vocabulary = max(config.vocabulary, tokenizer().vocabulary)
        config = dataclasses.replace(
            config, context=max(config.context, length), vocabulary=vocabulary
        )

    @functools.cache
    def data() -> Data:
        if published and not recipe.files:
            raise Error(f"Give the text to train '{source.name}' on: --data notes.txt.")
        if tokenizer().vocabulary > config.vocabulary:
            raise Error(
                f"The tokenizer has {tokenizer().vocabulary} ids, and '{source.name}' only "
                f"{config.vocabulary}. Give the model's own with --tokenizer."
            )
        field, share = recipe.field or "text", recipe.held_out or 0
        if chats is not None:
            split = chats.split(length, share)
        else:
            split = text_split(recipe.files, length, tokenizer(), field, share)
        return source.data(split, f"rows of {length} tokens")

    def adapt(model: Any, _: jax.Array) -> None:
        if named:  # An export takes its tokenizer from the model's origin.
            model.origin = Origin(named, model.origin.settings if published else "{}")
        elif published and recipe.tokenizer == "bytes":
            del model.origin

    tokens = Spec((source.rows, length), "int32")
    batch = {"inputs": tokens, "targets": tokens}
    batch |= {} if chats is None else {"mask": Spec(tokens.shape, "bool"), "segments": tokens}
    return Target(
        task=source.task(config, batch, adapt, data),
        data=data,
        predicts_tokens=True,
        sample=_sample_bytes if not published and tokenizer() is BYTES else None,
    )


def _chats(source: _Source, tokenizer: Path | None) -> Chats | None:
    """The data's conversations, if that is what they hold."""
    files, field = source.recipe.files, source.recipe.field
    if not files or not (field == MESSAGES or (field is None and holds_conversations(files))):
        return None
    if tokenizer is None:
        raise Error(
            f"'{files[0]}' holds conversations, and bytes have no chat template. Name an "
            "instruction-tuned model's tokenizer with --tokenizer."
        )
    if not source.weights and tokenizer == source.folder:
        tokenizer = tokenizer_folder(source.name)  # So far only its configuration was fetched.
    return Chats.read(files, tokenizer, source.recipe.tokenizer or source.name)


def _usual_length(source: _Source, config: Any, chats: Chats | None) -> int:
    if source.folder is None:
        return int(source.preset.sequence or config.context)
    longest = 1 if chats is None else min(int(chats.lengths.max()), _LONGEST_CHAT_SEQUENCE)
    return int(min(config.context, max(_FINE_TUNING_SEQUENCE, 1 << (longest - 1).bit_length())))


def _classifier(source: _Source, config: models.ResNetConfig) -> Target:
    recipe = source.recipe
    if len(recipe.files or ()) > 1:
        raise Error(f"'{source.name}' takes one folder of images, with a folder for each class.")
    images = image_folder(recipe.files[0]) if recipe.files else None
    classes, labels = list(images.classes if images else ()), image_settings.labels(source.folder)
    processor = image_settings.settings(source.folder, recipe.image_size)
    preparation = image_settings.read(source.folder, recipe.image_size)
    config = dataclasses.replace(config, classes=len(classes) or config.classes)

    @functools.cache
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
        task=source.task(
            config, {"inputs": inputs, "targets": Spec((source.rows,), "int32")}, adapt, data
        ),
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
