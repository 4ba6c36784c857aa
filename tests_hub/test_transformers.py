import json

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import meshwright as mw
from meshwright.models.hub.architectures import FORMATS

PUBLISHED = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "microsoft/resnet-50",
]
TEXT = "A pipeline keeps every stage busy, but for a bubble at the start and end of each step."


def theirs(name):
    """The model as transformers loads it, with no weight left over or made up."""
    images = transformers.AutoConfig.from_pretrained(name).model_type == "resnet"
    kind = "AutoModelForImageClassification" if images else "AutoModelForCausalLM"
    model, report = getattr(transformers, kind).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits(model, inputs):
    if isinstance(model, nnx.Module):
        return np.asarray(nnx.jit(lambda model, inputs: model(inputs))(model, inputs))
    with torch.no_grad():
        tensor = torch.tensor(inputs)
        return model(tensor.permute(0, 3, 1, 2) if inputs.ndim == 4 else tensor).logits.numpy()


def images(side):
    return np.random.default_rng(0).standard_normal((2, side, side + 3, 3), np.float32)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_agree_and_their_exports_load(name, tmp_path):
    text = "resnet" not in name
    if text:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    inputs = np.array([tokens]) if text else images(224)
    expected = logits(theirs(name), inputs)
    found = logits(mw.models.load(name), inputs)
    print(f"\n{name}: logits differ by at most {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)

    mw.models.save(mw.models.load(name, "auto"), tmp_path, shard_bytes=60_000_000)
    exported = theirs(tmp_path)
    np.testing.assert_allclose(logits(exported, inputs), expected, rtol=0, atol=1e-3)
    if text:
        assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == tokens
        assert exported.config.eos_token_id == theirs(name).config.eos_token_id
    else:
        assert exported.config.id2label[1].startswith("goldfish")


def test_where_float32_cannot_settle_gpt2s_logits_float64_does():
    # Repeated and reversed text magnifies rounding: in float32, the two attention kernels of
    # transformers differ from each other by more than 1e-3 on it.
    name = "openai-community/gpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(f"{TEXT} " * 3).input_ids
    inputs = np.array([tokens, tokens[::-1]])
    with jax.enable_x64():
        found = logits(jax.tree.map(widen, mw.models.load(name)), inputs)
    expected = logits(theirs(name).double(), inputs)
    print(f"\n{name}: float64 logits differ by at most {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


def widen(array):
    return np.asarray(array, np.float64) if array.dtype == np.float32 else array


def llama(**settings):
    sizes = {"hidden_size": 64, "intermediate_size": 40, "num_attention_heads": 4}
    rest = {"vocab_size": 50, "num_hidden_layers": 2, "max_position_embeddings": 32}
    return transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes | rest | settings)


def scaled(kind, **settings):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    return llama(rope_parameters=rope | settings, num_key_value_heads=2)


def gpt2(**settings):
    sizes = {"vocab_size": 50, "n_positions": 48, "n_embd": 16, "n_head": 2, "n_layer": 2}
    return transformers.GPT2LMHeadModel, transformers.GPT2Config(**sizes | settings)


def resnet(**settings):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 5}
    return transformers.ResNetForImageClassification, transformers.ResNetConfig(**sizes | settings)


def decoder(name, **settings):
    sizes = llama()[1].to_diff_dict()
    sizes = {key: sizes[key] for key in ("hidden_size", "intermediate_size", "vocab_size")}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    config = getattr(transformers, f"{name}{'Text' * (name == 'Gemma3')}Config")(**sizes | settings)
    return getattr(transformers, f"{name}ForCausalLM"), config


WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 20}
MIXED = ["full_attention", "sliding_attention", "sliding_attention"]
ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
ORIGINAL = {"original_max_position_embeddings": 16}
SMALL = {
    "llama": llama(),
    "llama-one-key-head": llama(num_key_value_heads=1, head_dim=6, tie_word_embeddings=True),
    "llama-biases": llama(attention_bias=True, mlp_bias=True, attention_dropout=0.2),
    "linear": scaled("linear"),
    "dynamic": scaled("dynamic"),
    "llama3": scaled("llama3", low_freq_factor=0.5, high_freq_factor=2.0, **ORIGINAL),
    "yarn": scaled("yarn", **ORIGINAL),
    "yarn-ramp": scaled("yarn", beta_fast=2.0, beta_slow=0.3, truncate=False, **ORIGINAL),
    "yarn-mscale": scaled("yarn", mscale=2.0, mscale_all_dim=0.5, **ORIGINAL),
    "mistral": decoder("Mistral", sliding_window=7, head_dim=6),
    "mistral-whole": decoder("Mistral", sliding_window=None),
    "qwen2": decoder("Qwen2", tie_word_embeddings=True),
    "qwen2-window": decoder("Qwen2", max_window_layers=1, **WINDOW),
    "qwen3": decoder("Qwen3", head_dim=8, attention_bias=True, layer_types=MIXED, **WINDOW),
    "gemma2": decoder("Gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **GEMMA),
    "gemma2-whole": decoder("Gemma2", head_dim=8, layer_types=["full_attention"] * 3),
    "gemma3": decoder("Gemma3", layer_types=MIXED, rope_parameters=ROPES, **GEMMA),
    "gemma3-pattern": decoder("Gemma3", sliding_window_pattern=2, **GEMMA),
    "mixtral": decoder("Mixtral", num_local_experts=4, sliding_window=9),
    "qwen3-moe": decoder("Qwen3Moe", head_dim=8, mlp_only_layers=[0], **QWEN_EXPERTS, **WINDOW),
    "qwen3-moe-step": decoder(
        "Qwen3Moe", decoder_sparse_step=2, norm_topk_prob=True, **QWEN_EXPERTS
    ),
    "gpt2": gpt2(),
    "gpt2-untied": gpt2(tie_word_embeddings=False, n_inner=24, attn_pdrop=0.0),
    "resnet": resnet(),
    "resnet-basic": resnet(layer_type="basic", num_labels=2),
    "resnet-strides": resnet(downsample_in_first_stage=True, downsample_in_bottleneck=True),
}


@pytest.mark.parametrize("name", SMALL)
def test_each_setting_means_what_it_does_in_transformers(name, tmp_path):
    kind, config = SMALL[name]
    torch.manual_seed(0)
    model = kind(config).eval()
    # Fresh weights are so small, and so regular, that a mistake would not show.
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if key.endswith("running_var") else tensor.normal_(0, 0.4)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    # Longer than Llama's context, where dynamic scaling starts.
    inputs = images(21) if "resnet" in name else np.random.default_rng(0).integers(50, size=(2, 48))
    expected = logits(model, inputs)
    ours = mw.models.load(tmp_path / "theirs")
    np.testing.assert_allclose(logits(ours, inputs), expected, rtol=1e-5, atol=1e-4)

    # Without the settings that it came with, the export rests on the configuration alone.
    del ours.origin
    mw.models.save(ours, tmp_path / "ours")
    exported = logits(theirs(tmp_path / "ours"), inputs)
    np.testing.assert_allclose(exported, expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(
        *(logits(x, inputs) for x in (ours, mw.models.load(tmp_path / "ours")))
    )


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.model_type)
def test_the_aliases_are_those_of_transformers(form):
    assert form.aliases == transformers.AutoConfig.for_model(form.model_type).attribute_map


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"num_attention_heads": 4}),
        ("gpt2", {"hidden_size": 16, "n_embd": 8, "num_hidden_layers": 2, "n_layer": 1}),
        ("resnet", {"num_labels": 5, "id2label": {"0": "cat"}}),
    ],
)
def test_of_two_keys_for_one_setting_the_same_one_wins(name, change, tmp_path):
    kind, config = SMALL[name]
    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(change | settings | change))
    inputs = images(21) if "resnet" in name else np.arange(12)[None]
    expected = logits(theirs(tmp_path), inputs)
    ours = mw.models.load(tmp_path)
    np.testing.assert_allclose(logits(ours, inputs), expected, rtol=1e-5, atol=1e-4)
    mw.models.save(ours, tmp_path)
    np.testing.assert_allclose(logits(theirs(tmp_path), inputs), expected, rtol=1e-5, atol=1e-4)


def test_another_architecture_is_refused_before_its_weights_are_fetched():
    with pytest.raises(mw.Error, match="model_type='t5' is not implemented"):
        mw.models.load("google-t5/t5-small")


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.model_type)
def test_a_key_that_is_left_out_has_the_default_of_transformers(form):
    full = json.loads(transformers.AutoConfig.for_model(form.model_type).to_json_string(False))
    # transformers works these two out from the others, as we do where they are missing.
    defaults = dict(form.fields.values())
    derived = {key: None for key in ("num_key_value_heads", "head_dim") if not defaults.get(key)}
    assert form.read({}) == form.read(full | derived)
