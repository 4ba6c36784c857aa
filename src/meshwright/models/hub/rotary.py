"""Rotary positions in a `config.json`."""

import dataclasses

from meshwright.errors import Error, listing
from meshwright.models.hub.formats import Settings
from meshwright.models.llama_config import LlamaConfig
from meshwright.models.rotary import RotaryScaling, yarn_amplitude

_ORIGINAL = "original_max_position_embeddings"
# The settings of `RotaryScaling` that each kind reads, beyond its factor and original context.
_ROTARY_KEYS = {
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_slow", "beta_fast", "truncate", "attention_factor"),
}


def read_rotary(settings: Settings, usual_base: float = 1e4) -> Settings:
    """The fields of `LlamaConfig` for rotary positions."""
    # Version 5 of transformers moved both rope_scaling and rope_theta into rope_parameters.
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise Error(f"The rotary settings {given!r} are no JSON object. Mend them.")
    rope = {key: value for key, value in given.items() if value is not None}
    base = rope.pop("rope_theta", settings.get("rope_theta") or usual_base)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    context = settings["max_position_embeddings"]
    original = settings.get(_ORIGINAL, rope.pop(_ORIGINAL, context))
    scaling = None
    if kind != "default":
        # Made first with a stand-in for the factor, so that an unknown kind is the first fault.
        scaling = RotaryScaling(kind=kind, factor=1, original_context=original)
        if "factor" not in rope and kind != "yarn":
            raise Error(f"The rotary scaling {kind!r} has no factor. Add it.")
        rest = {key: rope.pop(key) for key in _ROTARY_KEYS.get(kind, ()) if key in rope}
        rest["factor"] = rope.pop("factor", context / original)
        if kind == "dynamic":
            rest["original_context"] = context
        if kind == "yarn":
            rope.pop("finetuned", None)
            weights = rope.pop("mscale", 0), rope.pop("mscale_all_dim", 0)
            if all(weights):
                above, below = (yarn_amplitude(rest["factor"], weight) for weight in weights)
                rest.setdefault("attention_factor", above / below)
        scaling = dataclasses.replace(scaling, **rest)
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    if rope:
        raise Error(
            f"The rotary settings {listing(list(rope))} are not implemented for the kind "
            f"{kind!r}. Use a model without them."
        )
    return {"rotary_base": base, "rotary_scaling": scaling}


def write_rotary(config: LlamaConfig, settings: Settings) -> Settings:
    """`settings` with those, in the older form, which every version of transformers reads."""
    scaling, rope = config.rotary_scaling, None
    settings = {k: v for k, v in settings.items() if k not in ("rope_parameters", _ORIGINAL)}
    if scaling is not None:
        rope = {"rope_type": scaling.kind, "factor": float(scaling.factor)}
        if scaling.kind in _ROTARY_KEYS:
            own = {key: getattr(scaling, key) for key in _ROTARY_KEYS[scaling.kind]}
            rope |= {key: value for key, value in own.items() if value is not None}
            rope[_ORIGINAL] = scaling.original_context
        if scaling.kind == "dynamic":
            settings["max_position_embeddings"] = scaling.original_context
    return settings | {"rope_theta": float(config.rotary_base), "rope_scaling": rope}
