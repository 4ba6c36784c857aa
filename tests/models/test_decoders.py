"""The settings that make `Llama` another decoder. `make test-hub` compares their logits."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_matches

import meshwright as mw
from meshwright.models.presets import chat_loss

SIZES = {"vocabulary": 32, "context": 12, "width": 16, "mlp_width": 8, "layers": 2, "heads": 4}
KINDS = {
    "mistral": {"window": 3},
    "qwen2": {"query_key_value_bias": True, "window": 3, "window_layers": [1]},
    "gemma2": {"gemma": True, "score_cap": 1.0, "logit_cap": 2.0, "tied_head": True},
    "gemma3_text": {"gemma": True, "query_key_norm": True, "window": 3, "window_rotary_base": 9.0},
    "mixtral": {"experts": 4},
    "qwen3_moe": {"experts": 4, "query_key_norm": True, "dense_layers": [0]},
}
IDS = np.random.default_rng(0).integers(32, size=(4, 9), dtype=np.int32)


def build(**settings):
    config = mw.models.LlamaConfig(**SIZES, key_heads=2, **settings)
    model = nnx.jit(lambda: mw.models.Llama(config, rngs=nnx.Rngs(0)))()
    wider = jax.tree.map(lambda x: x * 10 if x.ndim > 1 else x, nnx.state(model))
    return nnx.merge(nnx.graphdef(model), wider)


call = nnx.jit(lambda model, ids: model(ids))


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_the_type_that_its_settings_need(kind, tmp_path):
    mw.models.save(model := build(**KINDS[kind]), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == kind
    np.testing.assert_allclose(call(mw.models.load(tmp_path), IDS), call(model, IDS), atol=1e-6)


def test_a_mix_of_settings_that_no_type_has_is_refused(tmp_path):
    with pytest.raises(mw.Error, match="No architecture of transformers"):
        mw.models.save(build(gemma=True, experts=2), tmp_path)


@pytest.mark.parametrize(
    ("kind", "pins", "note"),
    [("mixtral", {"data": 2, "expert": 2}, "xperts"), ("gemma3_text", {"context": 2}, "attention")],
)
def test_packed_rows_train_as_on_one_device(kind, pins, note):
    segments = np.array([[1, 1, 1, 2, 2, 2, 2, 0], [1] * 8] * 2, np.int32)
    batch = {
        "inputs": IDS[:, :-1],
        "targets": IDS[:, 1:],
        "segments": segments,
        "mask": segments > 0,
    }
    model = build(**KINDS[kind])
    trainer = assert_matches(
        mw.Task(lambda: model, chat_loss, optax.sgd(0.1), batch), [batch], **pins
    )
    assert note in " ".join(trainer.plan.notes)


def test_the_cache_gives_the_tokens_of_whole_passes_and_a_trainer_serves():
    model, tokens = build(**KINDS["gemma3_text"]), [3, 1, 4]
    for _ in range(12):
        recent = tokens[-12:]
        tokens.append(int(call(model, np.resize(recent, 12))[len(recent) - 1].argmax()))
    task = mw.Task(lambda: model, lambda m, x: m(x).mean(), None, IDS)
    trainer = mw.Trainer(task, mw.Plan())
    assert mw.models.generate(trainer, tokens[:3], 12, temperature=0) == tokens[3:]
    end = tokens.index(tokens[5], 3)
    assert (
        mw.models.generate(model, tokens[:3], 9, temperature=0, stop=[tokens[5]]) == tokens[3:end]
    )
