"""The translation of each architecture. Keys and defaults are those of transformers."""

import dataclasses
from pathlib import Path
from typing import Any

from meshwright.errors import Error, listing
from meshwright.models.gpt2 import GPT2, GPT2Config
from meshwright.models.hub import files
from meshwright.models.hub.formats import Format, Layer, Settings
from meshwright.models.llama import Llama, LlamaConfig
from meshwright.models.resnet import ResNet, ResNetConfig
from meshwright.models.rotary import RotaryScaling, yarn_amplitude


def _write_gpt2(config: GPT2Config, settings: Settings) -> Settings:
    inherited = [key for key in ("attn_pdrop", "embd_pdrop") if settings[key] is None]
    return settings | dict.fromkeys(inherited, config.dropout)


_GPT2 = Format(
    model_type="gpt2",
    model=GPT2,
    config=GPT2Config,
    architecture="GPT2LMHeadModel",
    prefix="transformer.",
    layers={
        "tokens": Layer("transformer.wte"),
        "positions": Layer("transformer.wpe"),
        "blocks/{}/attention_norm": Layer("transformer.h.{}.ln_1"),
        "blocks/{}/attention/query": Layer("transformer.h.{}.attn.c_attn", False, 0, 3),
        "blocks/{}/attention/key": Layer("transformer.h.{}.attn.c_attn", False, 1, 3),
        "blocks/{}/attention/value": Layer("transformer.h.{}.attn.c_attn", False, 2, 3),
        "blocks/{}/attention/out": Layer("transformer.h.{}.attn.c_proj", False),
        "blocks/{}/mlp_norm": Layer("transformer.h.{}.ln_2"),
        "blocks/{}/mlp/up": Layer("transformer.h.{}.mlp.c_fc", False),
        "blocks/{}/mlp/down": Layer("transformer.h.{}.mlp.c_proj", False),
        "norm": Layer("transformer.ln_f"),
        "head": Layer("lm_head"),
    },
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    fields={
        "vocabulary": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "width": ("n_embd", 768),
        "mlp_width": ("n_inner", None),
        "heads": ("n_head", 12),
        "layers": ("n_layer", 12),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    fixed={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    read_rest=lambda settings: {},
    write_rest=_write_gpt2,
)

_ORIGINAL = "original_max_position_embeddings"
# The settings of `RotaryScaling` that each kind reads, beyond its factor and original context.
_ROTARY_KEYS = {
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_slow", "beta_fast", "truncate", "attention_factor"),
}


def _read_rotary(settings: Settings) -> Settings:
    # Version 5 of transformers moved both rope_scaling and rope_theta into rope_parameters.
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise Error(f"The rotary settings {given!r} are no JSON object. Mend them.")
    rope = {key: value for key, value in given.items() if value is not None}
    base = rope.pop("rope_theta", settings.get("rope_theta") or 10_000.0)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    context = settings.get("max_position_embeddings", 2048)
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


def _write_rotary(config: LlamaConfig, settings: Settings) -> Settings:
    # The older form, which every version of transformers reads.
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


_LLAMA = Format(
    model_type="llama",
    model=Llama,
    config=LlamaConfig,
    architecture="LlamaForCausalLM",
    prefix="model.",
    layers={
        "tokens": Layer("model.embed_tokens"),
        "blocks/{}/attention_norm": Layer("model.layers.{}.input_layernorm"),
        "blocks/{}/attention/query": Layer("model.layers.{}.self_attn.q_proj"),
        "blocks/{}/attention/key": Layer("model.layers.{}.self_attn.k_proj"),
        "blocks/{}/attention/value": Layer("model.layers.{}.self_attn.v_proj"),
        "blocks/{}/attention/out": Layer("model.layers.{}.self_attn.o_proj"),
        "blocks/{}/mlp_norm": Layer("model.layers.{}.post_attention_layernorm"),
        "blocks/{}/mlp/gate": Layer("model.layers.{}.mlp.gate_proj"),
        "blocks/{}/mlp/up": Layer("model.layers.{}.mlp.up_proj"),
        "blocks/{}/mlp/down": Layer("model.layers.{}.mlp.down_proj"),
        "norm": Layer("model.norm"),
        "head": Layer("lm_head"),
    },
    ignored=r".*rotary_emb\.inv_freq",
    fields={
        "vocabulary": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "width": ("hidden_size", 4096),
        "mlp_width": ("intermediate_size", 11008),
        "layers": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "key_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "attention_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "tied_head": ("tie_word_embeddings", False),
    },
    fixed={
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1, None),
        "rope_interleaved": (False, None),
        "sliding_window": (None,),
    },
    read_rest=_read_rotary,
    write_rest=_write_rotary,
)


def _read_resnet(settings: Settings) -> Settings:
    labels = settings.get("id2label")
    return {
        "classes": settings.get("num_labels", 2 if labels is None else len(labels)),
        "bottleneck": settings.get("layer_type") != "basic",
    }


def _write_resnet(config: ResNetConfig, settings: Settings) -> Settings:
    settings = {key: value for key, value in settings.items() if key != "num_labels"}
    if len(settings.get("id2label") or ()) != config.classes:
        settings["id2label"] = {str(n): f"LABEL_{n}" for n in range(config.classes)}
        settings["label2id"] = {f"LABEL_{n}": n for n in range(config.classes)}
    return settings | {"layer_type": "bottleneck" if config.bottleneck else "basic"}


_UNITS = {
    "stem": "resnet.embedder.embedder",
    "stages/{}/{}/units/{}": "resnet.encoder.stages.{}.layers.{}.layer.{}",
    "stages/{}/{}/shortcut": "resnet.encoder.stages.{}.layers.{}.shortcut",
}

_RESNET = Format(
    model_type="resnet",
    model=ResNet,
    config=ResNetConfig,
    architecture="ResNetForImageClassification",
    prefix="resnet.",
    layers={
        **{f"{ours}/conv": Layer(f"{name}.convolution") for ours, name in _UNITS.items()},
        **{f"{ours}/norm": Layer(f"{name}.normalization") for ours, name in _UNITS.items()},
        "head": Layer("classifier.1"),
    },
    ignored=r".*\.num_batches_tracked",
    fields={
        "channels": ("num_channels", 3),
        "stem_width": ("embedding_size", 64),
        "widths": ("hidden_sizes", [256, 512, 1024, 2048]),
        "depths": ("depths", [3, 4, 6, 3]),
        "stride_first_stage": ("downsample_in_first_stage", False),
        "stride_first_convolution": ("downsample_in_bottleneck", False),
    },
    fixed={"hidden_act": ("relu",), "layer_type": ("bottleneck", "basic")},
    read_rest=_read_resnet,
    write_rest=_write_resnet,
)

FORMATS = (_GPT2, _LLAMA, _RESNET)


def read_config(folder: Path) -> tuple[Format, Any, Settings]:
    """A folder's translation, its model's configuration, and all of its `config.json`."""
    settings = files.read_json(folder / files.CONFIG)
    try:
        for form in FORMATS:
            if form.model_type == settings.get("model_type"):
                return form, form.read(settings), settings
        raise Error(
            f"model_type={settings.get('model_type')!r} is not implemented. Use a model of the "
            f"type {listing([known.model_type for known in FORMATS])}."
        )
    except (Error, TypeError) as error:
        raise Error(f"'{folder / files.CONFIG}': {error}") from None
