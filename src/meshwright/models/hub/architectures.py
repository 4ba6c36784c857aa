"""The translation of each architecture. Keys and defaults are those of transformers."""

from pathlib import Path
from typing import Any

from meshwright.errors import Error, listing
from meshwright.models.gpt2 import GPT2, GPT2Config
from meshwright.models.hub import files
from meshwright.models.hub.decoders import DECODERS
from meshwright.models.hub.formats import Format, Layer, Settings
from meshwright.models.resnet import ResNet, ResNetConfig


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

FORMATS = (_GPT2, *DECODERS, _RESNET)


def read_config(folder: Path) -> tuple[Format, Any, Settings]:
    """A folder's translation, its model's configuration, and all of its `config.json`."""
    settings = files.read_json(folder / files.CONFIG)
    try:
        for form in FORMATS:
            if form.model_type == settings.get("model_type"):
                return form, form.read(settings), settings
        raise Error(
            f"model_type={settings.get('model_type')!r} is not implemented. Use a model of the "
            f"type {listing([known.model_type for known in FORMATS], len(FORMATS))}."
        )
    except (Error, TypeError) as error:
        raise Error(f"'{folder / files.CONFIG}': {error}") from None
