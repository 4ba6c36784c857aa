"""The decoders that are settings of `Llama`, a row for each. Defaults are those of transformers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshwright.errors import Error
from meshwright.models.hub.formats import Format, Layer, Settings
from meshwright.models.hub.rotary import read_rotary, write_rotary
from meshwright.models.llama import Llama
from meshwright.models.llama_config import LlamaConfig
from meshwright.models.settings import MAX_LAYERS, checked_size

Read = Callable[[Settings], Settings]
Write = Callable[[LlamaConfig], Settings]

_FULL, _SLIDING = "full_attention", "sliding_attention"
# The key of each field that has one.
_KEYS = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "tied_head": "tie_word_embeddings",
    "window": "sliding_window",
    "score_variance": "query_pre_attn_scalar",
    "score_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "experts": "num_local_experts",
    "active_experts": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "normalize_gates": "norm_topk_prob",
}
_SIZES = (
    "vocabulary",
    "context",
    "width",
    "mlp_width",
    "layers",
    "heads",
    "key_heads",
    "head_size",
)
_USUAL = {"norm_epsilon": 1e-6, "attention_dropout": 0.0, "tied_head": False}
_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/out": "self_attn.o_proj",
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "mlp/down": "mlp.down_proj",
}
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False, None),
}


def _decoder(
    model_type: str,
    name: str,
    sizes: Sequence[int | None],
    defaults: Settings,
    *,
    always: Settings | None = None,
    rotary: Read = read_rotary,
    rules: Sequence[tuple[Read, Write]] = (),
    block: Mapping[str, str] | None = None,
    fixed: Mapping[str, tuple[Any, ...]] = _FIXED,
    aliases: Mapping[str, str] | None = None,
) -> Format:
    """`sizes` and `defaults` are for the fields with keys. `always` has those that need none."""
    defaults = dict(zip(_SIZES, sizes, strict=True)) | _USUAL | defaults

    def read(settings: Settings) -> Settings:
        found = (always or {}) | rotary(settings)
        return found | {k: v for rule, _ in rules for k, v in rule(settings).items()}

    def write(config: LlamaConfig, settings: Settings) -> Settings:
        # Where transformers has a number for a default, it may take no null.
        size = config.head_size or config.width // config.heads
        known = {"key_heads": config.heads, "head_size": size, "score_variance": size}
        known["expert_width"] = config.mlp_width
        own = {_KEYS[k]: getattr(config, k) or x for k, x in known.items() if defaults.get(k)}
        own |= {k: v for _, rule in rules for k, v in rule(config).items()}
        written = write_rotary(config, settings) | own
        if written.get("head_dim") is None and model_type != "llama":
            written.pop("head_dim", None)
        # Older versions of transformers know Qwen's experts only by the alias.
        return written | {alias: written[key] for alias, key in (aliases or {}).items()}

    layers = {
        f"blocks/{{}}/{ours}": Layer(f"model.layers.{{}}.{theirs}", stacked="{}" in theirs)
        for ours, theirs in {**_BLOCK, **(block or {})}.items()
    }
    ends = {"tokens": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    return Format(
        model_type=model_type,
        model=Llama,
        config=LlamaConfig,
        architecture=f"{name}ForCausalLM",
        prefix="model.",
        layers=layers | {ours: Layer(theirs) for ours, theirs in ends.items()},
        ignored=r".*rotary_emb\.inv_freq",
        fields={field: (_KEYS[field], default) for field, default in defaults.items()},
        nullable=("key_heads", "window", "score_cap", "logit_cap"),
        aliases=aliases or {},
        fixed=fixed,
        read_rest=read,
        write_rest=write,
    )


def _layers(settings: Settings) -> range:
    return range(checked_size("layers", settings["num_hidden_layers"], MAX_LAYERS))


def _windows(slides: Callable[[Settings, int], bool]) -> tuple[Read, Write]:
    """`layer_types`. Without that key, `slides` tells which layers have a window."""

    def read(settings: Settings) -> Settings:
        layers = _layers(settings)
        if (kinds := settings.get("layer_types")) is None:
            return {"window_layers": [n for n in layers if slides(settings, n)]}
        if len(kinds) != len(layers) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise Error(
                f"layer_types={kinds!r:.200} is not implemented. Give each of the {len(layers)} "
                f"layers {_FULL!r} or {_SLIDING!r}."
            )
        return {"window_layers": [n for n in layers if kinds[n] == _SLIDING]}

    def write(config: LlamaConfig) -> Settings:
        kinds = [_SLIDING if config.has_window(n) else _FULL for n in range(config.layers)]
        return {"layer_types": kinds}

    return read, write


_SWITCHED_WINDOW: tuple[Read, Write] = (
    lambda settings: {} if settings.get("use_sliding_window") else {"window": None},
    lambda config: {"use_sliding_window": config.window is not None},
)
_QWEN_WINDOWS = (_windows(lambda x, n: n >= x.get("max_window_layers", 28)), _SWITCHED_WINDOW)
# transformers makes a mask for Gemma's window even if no layer has one.
_ANY_WINDOW: tuple[Read, Write] = lambda _: {}, lambda x: {"sliding_window": x.window or x.context}


def _read_dense_layers(settings: Settings) -> Settings:
    step = checked_size("decoder_sparse_step", settings.get("decoder_sparse_step", 1), MAX_LAYERS)
    named = settings.get("mlp_only_layers") or ()
    return {"dense_layers": [n for n in _layers(settings) if n in named or (n + 1) % step]}


def _write_dense_layers(config: LlamaConfig) -> Settings:
    return {"decoder_sparse_step": 1, "mlp_only_layers": list(config.dense_layers)}


def _gemma3_rotary(settings: Settings) -> Settings:
    """The layers with a window have positions of their own."""
    kinds = settings.get("rope_parameters") or {}
    if not isinstance(kinds, dict) or kinds.keys() - {_FULL, _SLIDING}:
        raise Error(f"rope_parameters={kinds!r} must have the keys {_FULL!r} and {_SLIDING!r}.")
    full = (kinds.get(_FULL) or {}) | (settings.get("rope_scaling") or {})
    found = read_rotary(settings | {"rope_scaling": full, "rope_parameters": None}, 1e6)
    own = {"rope_scaling": kinds.get(_SLIDING), "rope_theta": settings.get("rope_local_base_freq")}
    local = read_rotary(settings | own | {"rope_parameters": None}, 1e4)
    if local["rotary_scaling"] is not None:
        raise Error(f"A rotary scaling for {_SLIDING!r} is not implemented. Use a model without.")
    return found | {"window_rotary_base": local["rotary_base"]}


def _experts(module: str, gate: str, up: str, down: str) -> dict[str, str]:
    names = {"gate": gate, "up": up, "down": down}
    stacks = {f"experts/{ours}": f"{module}.experts.{{}}.{name}" for ours, name in names.items()}
    return stacks | {"experts/router": f"{module}.gate"}


_QWEN_SIZES = (151936, 32768, 4096, 22016, 32, 32, 32)
_MISTRAL_SIZES = (32000, 131072, 4096, 14336, 32, 32, 8, None)
_GEMMA_SIZES = (2304, 9216, 26, 8, 4, 256)
_GEMMA = {"tied_head": True, "attention_bias": False, "window": 4096, "score_variance": 256}
_GEMMA_BLOCK = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
_GEMMA_FIXED = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (False, None),
    "partial_rotary_factor": (1, None),
}
_EXPERT_ALIASES = {"num_experts": "num_local_experts"}

DECODERS = (
    _decoder(
        "llama",
        "Llama",
        (32000, 2048, 4096, 11008, 32, 32, None, None),
        {"attention_bias": False, "mlp_bias": False},
        fixed=_FIXED | {"sliding_window": (None,)},
    ),
    _decoder(
        "mistral",
        "Mistral",
        _MISTRAL_SIZES,
        {"window": 4096},
        fixed=_FIXED | {"layer_types": (None,)},
    ),
    _decoder(
        "qwen2",
        "Qwen2",
        (*_QWEN_SIZES, None),
        {"window": 4096},
        always={"query_key_value_bias": True},
        rules=_QWEN_WINDOWS,
    ),
    _decoder(
        "qwen3",
        "Qwen3",
        (*_QWEN_SIZES, 128),
        {"attention_bias": False, "window": 4096},
        always={"query_key_norm": True},
        rules=_QWEN_WINDOWS,
    ),
    _decoder(
        "gemma2",
        "Gemma2",
        (256000, 8192, *_GEMMA_SIZES),
        _GEMMA | {"score_cap": 50.0, "logit_cap": 30.0},
        always={"gemma": True},
        rules=[_windows(lambda _, n: n % 2 == 0), _ANY_WINDOW],
        block=_GEMMA_BLOCK,
        fixed=_GEMMA_FIXED,
    ),
    _decoder(
        "gemma3_text",
        "Gemma3",
        (262208, 131072, *_GEMMA_SIZES),
        _GEMMA | {"logit_cap": None},
        always={"gemma": True, "query_key_norm": True},
        rotary=_gemma3_rotary,
        rules=[
            _windows(lambda x, n: (n + 1) % (x.get("sliding_window_pattern") or 6) > 0),
            _ANY_WINDOW,
            (lambda _: {}, lambda config: {"rope_local_base_freq": config.window_rotary_base}),
        ],
        block=_GEMMA_BLOCK,
        fixed=_GEMMA_FIXED | {"attn_logit_softcapping": (None,)},
    ),
    _decoder(
        "mixtral",
        "Mixtral",
        _MISTRAL_SIZES,
        {"norm_epsilon": 1e-5, "window": None, "experts": 8, "active_experts": 2},
        rotary=functools.partial(read_rotary, usual_base=1e6),
        block=_experts("block_sparse_moe", "w1", "w3", "w2"),
        fixed=_FIXED | {"router_jitter_noise": (0,)},
        aliases=_EXPERT_ALIASES,
    ),
    _decoder(
        "qwen3_moe",
        "Qwen3Moe",
        (151936, 32768, 2048, 6144, 24, 32, 4, None),
        {"attention_bias": False, "window": 4096, "experts": 128, "active_experts": 8}
        | {"expert_width": 768, "normalize_gates": False},
        always={"query_key_norm": True},
        rules=[_SWITCHED_WINDOW, (_read_dense_layers, _write_dense_layers)],
        block=_experts("mlp", "gate_proj", "up_proj", "down_proj"),
        aliases=_EXPERT_ALIASES,
    ),
)
