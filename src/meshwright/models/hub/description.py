"""Which format a model has, and the model again from what a checkpoint says of it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright.adapters.factors import Adapters
from meshwright.errors import Error, listing
from meshwright.models.hub import files
from meshwright.models.hub.architectures import FORMATS
from meshwright.models.hub.formats import Format
from meshwright.models.hub.variables import Origin, Source, outline, stored_variables
from meshwright.models.llama_config import LlamaConfig
from meshwright.storage import mirror
from meshwright.storage.places import locate

if TYPE_CHECKING:
    from meshwright.training.checkpoints.reading import Opened


def format_of(model: Any) -> Format:
    """The format that the model came in if it still has its settings, or the first that has."""
    forms = [form for form in FORMATS if isinstance(model, form.model)]
    if not forms:
        known = listing(list(dict.fromkeys(form.model.__name__ for form in FORMATS)))
        raise TypeError(f"save takes one of {known} or its Trainer, not {type(model).__name__}.")
    own = _original(model).get("model_type")
    for form in sorted(forms, key=lambda form: form.model_type != own):
        with contextlib.suppress(Error):
            if len(forms) == 1 or _kind(form.read(form.write(model.config, {}))) == _kind(
                model.config
            ):
                return form
    raise Error(
        "No architecture of transformers has this model's mix of settings, so it cannot be "
        f"exported. Keep to those of one of {listing([x.model_type for x in forms], len(forms))}."
    )


def _kind(config: LlamaConfig) -> dict[str, Any]:
    """The settings that only some formats can state, with those that follow from others."""
    size = config.head_size or config.width // config.heads
    found = dataclasses.asdict(config) | {"score_variance": config.score_variance or size}
    found["expert_width"] = config.experts and (config.expert_width or config.mlp_width)
    everywhere = ("context", "key_heads", "head_size", "rotary_scaling")
    return {name: value for name, value in found.items() if name not in everywhere}


def _original(model: Any) -> dict[str, Any]:
    origin = getattr(model, "origin", None)
    return json.loads(origin.settings) if origin else {}


def describe(model: Any) -> dict[str, Any] | None:
    """A model without its weights, as plain data. `None` if it could not be exported."""
    try:
        settings = format_of(model).write(model.config, _original(model))
    except Error:
        return None
    origin, source = getattr(model, "origin", None), getattr(model, "source", None)
    return {
        "settings": settings,
        "origin": origin and str(mirror.original(origin.folder)),
        "source": source and [str(mirror.original(source.folder)), source.digest],
    }


@dataclasses.dataclass(frozen=True)
class Stored:
    """A checkpoint's model, whose weights are read one at a time."""

    outline: Any
    adapters: Adapters | None
    checkpoint: "Opened"

    @classmethod
    def of(cls, checkpoint: "Opened") -> "Stored":
        about: Mapping[str, Any] | None = checkpoint.record.model
        if about is None:
            raise Error(
                f"The checkpoint '{checkpoint.path}' does not say what model it holds: that is no "
                "model of mw.models, or an earlier release saved it. Restore it into a Trainer, "
                "and call mw.models.save."
            )
        settings, lora = about["settings"], checkpoint.record.adapters
        form = next(form for form in FORMATS if form.model_type == settings["model_type"])
        model = outline(form, form.read(settings))
        saved = checkpoint.record.arrays["variables"]
        for path, variable in stored_variables(model).items():
            if not saved.get(path, "").endswith(str(list(variable.shape))):
                raise Error(
                    f"'{path}' in the checkpoint '{checkpoint.path}' is not as its model's config "
                    "describes it. Restore it into a Trainer whose model.config matches."
                )
        if about["origin"]:
            place = locate(about["origin"])
            with contextlib.suppress(Error):  # Whoever needs its files says that they are gone.
                mirror.local(place, lambda name: name.partition("/")[0] in files.COMPANIONS)
            model.origin = Origin(mirror.path_of(place), json.dumps(settings))
        if about["source"]:
            model.source = Source(mirror.path_of(locate(about["source"][0])), about["source"][1])
        return cls(model, Adapters.from_json(lora) if lora else None, checkpoint)

    def whole(self, path: str) -> np.ndarray:
        """A variable, with its adapter merged in."""
        read = self.checkpoint.variable
        return np.asarray(self.adapters.merged(path, read) if self.adapters else read(path))
