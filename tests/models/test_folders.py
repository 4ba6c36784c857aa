"""Loading and saving, with the safetensors package as the other party. See also tests_hub."""

import dataclasses
import errno
import functools
import json
import shutil
import sys
import tracemalloc

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from small_models import CONFIGS, IMAGES, TOKENS, arrays, build, call

import meshwright as mw
from meshwright.models import load, save
from meshwright.models.hub import tensors
from meshwright.models.presets import next_token_loss
from meshwright.task import traced

BATCH = {"inputs": TOKENS, "targets": TOKENS[::-1]}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for name in CONFIGS:
        save(build(name), root / name)
    return root


@pytest.fixture
def folder(originals, tmp_path):
    """Makes a copy of a saved model, with changes to its settings and its tensors."""

    def folder(name, change=None, **settings):
        path = shutil.copytree(originals / name, tmp_path / name)
        config = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(config | settings))
        if change:
            save_file(change(load_file(path / "model.safetensors")), path / "model.safetensors")
        return path

    return folder


def assert_same(model, other):
    found, expected = arrays(model), arrays(other)
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_array_equal(found[path], expected[path], path, strict=True)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("name", CONFIGS)
def test_round_trip_in_shards_over_the_folder_that_it_maps(name, folder):
    path = folder(name, eos_token_id=7)
    (path / "tokenizer.json").write_text("{}")
    model = load(path)
    save(model, path, shard_bytes=1000)
    save(model, path / "copy")
    assert len(list(path.glob("model-*-of-*.safetensors"))) > 1
    assert not (path / "model.safetensors").exists()
    assert_same(load(path), build(name))
    assert_same(load(path / "copy"), build(name))
    assert (path / "copy" / "tokenizer.json").read_text() == "{}"
    assert json.loads((path / "copy" / "config.json").read_text())["eos_token_id"] == 7


def test_tensors_have_the_names_and_shapes_of_transformers(originals):
    stored = {name: load_file(originals / name / "model.safetensors") for name in CONFIGS}
    gpt2, llama, resnet = (arrays(build(name)) for name in CONFIGS)
    fused = stored["GPT2"]["transformer.h.1.attn.c_attn.weight"]
    np.testing.assert_array_equal(fused[:, 8:16], gpt2["blocks/1/attention/key/kernel"])
    gate = stored["Llama"]["model.layers.1.mlp.gate_proj.weight"]
    np.testing.assert_array_equal(gate, llama["blocks/1/mlp/gate/kernel"].T)
    stem = stored["ResNet"]["resnet.embedder.embedder.convolution.weight"]
    assert stem[3, 2, 1, 0] == resnet["stem/conv/kernel"][1, 0, 2, 3]


def test_bfloat16_is_widened_unless_it_is_asked_for(tmp_path):
    save(build("Llama"), tmp_path, "bfloat16")
    rounded = jax.tree.map(lambda array: array.astype(jnp.bfloat16), build("Llama"))
    assert_same(load(tmp_path, "auto"), rounded)
    assert_same(load(tmp_path, "bfloat16"), rounded)
    assert_same(load(tmp_path), jax.tree.map(np.float32, rounded))
    for given, dtype in (((), "float32"), (("auto",), "bfloat16")):
        random = nnx.eval_shape(functools.partial(load, tmp_path, *given, weights=False))
        assert {array.dtype.name for array in arrays(random).values()} == {dtype}
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_small_updates_move_every_weight_of_a_bfloat16_folder(tmp_path):
    save(build("Llama"), tmp_path, "bfloat16")
    task = mw.Task(lambda: load(tmp_path), next_token_loss, optax.adamw(1e-5), BATCH)
    trainer = mw.Trainer(task, mw.Plan())
    trainer.step(BATCH)
    assert (trainer.variables["head/kernel"] != load(tmp_path).head.kernel[...]).all()


def test_an_alias_wins_as_in_transformers_and_an_export_drops_it(folder, tmp_path):
    stale = {"n_head": 2, "n_embd": 16, "n_layer": 5, "n_positions": 99}
    aliases = {
        "num_attention_heads": 4,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "max_position_embeddings": 6,
    }
    model = load(folder("GPT2", **stale, **aliases))
    np.testing.assert_array_equal(call(model, TOKENS), call(build("GPT2", heads=4), TOKENS))
    save(model, tmp_path / "out")
    settings = json.loads((tmp_path / "out" / "config.json").read_text())
    assert [settings[key] for key in stale] == [4, 8, 2, 6]
    assert not settings.keys() & aliases.keys()


def test_num_labels_wins_over_the_labels_as_in_transformers(folder):
    assert load(folder("ResNet", num_labels=5, id2label={"0": "cat"})).config.classes == 5


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {name.removeprefix("transformer."): array for name, array in t.items()},
        lambda t: t | {"transformer.h.0.attn.bias": np.ones((1, 1, 6, 6), bool)},
        lambda t: t | {"lm_head.weight": t["transformer.wte.weight"]},
        lambda t: {"lm_head.weight": t.pop("transformer.wte.weight"), **t},
    ],
    ids=["no prefix", "a mask", "the tied table twice", "the tied table as the head"],
)
def test_other_ways_to_store_the_same_weights(folder, change):
    assert_same(load(folder("GPT2", change)), build("GPT2"))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_tracing_a_task_and_saving_hold_no_copy_of_the_weights(tmp_path, dtype):
    model = build("Llama", width=256, mlp_width=4096)
    tracemalloc.start()
    save(model, tmp_path, "bfloat16")
    saving = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < (tmp_path / "model.safetensors").stat().st_size / 2

    task = mw.Task(lambda: load(tmp_path, dtype), next_token_loss, optax.sgd(0.1), BATCH)
    large = [
        value.data for value in traced(task).abstract_model.graph.constants() if value.size > 4096
    ]
    assert len(large) == 6
    # Only a view of the file sees what is written there afterwards.
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert not any(np.asarray(array).any() for array in large)


def test_a_loaded_model_trains_on_many_devices_and_its_trainer_is_saved(originals, tmp_path):
    task = mw.Task(lambda: load(originals / "Llama"), next_token_loss, optax.sgd(0.1), BATCH)
    trainer = mw.Trainer(task, mw.plan(task, mw.Cluster.local(2), data=2, shard="weights"))
    trainer.step(BATCH)
    save(trainer, tmp_path)
    model = build("Llama")
    gradients = arrays(nnx.jit(nnx.grad(next_token_loss))(model, BATCH))
    for path, array in arrays(load(tmp_path)).items():
        np.testing.assert_allclose(array, arrays(model)[path] - 0.1 * gradients[path], atol=1e-6)


def test_called_directly_a_model_infers_until_train_is_called(folder):
    gpt2 = load(folder("GPT2", resid_pdrop=0.5))
    np.testing.assert_array_equal(call(gpt2, TOKENS), call(build("GPT2"), TOKENS))
    gpt2.train()
    forward = nnx.jit(lambda model: model(TOKENS))
    assert not np.allclose(forward(gpt2), forward(gpt2))
    resnet = load(folder("ResNet"))
    before = arrays(resnet)["stem/norm/mean"]
    resnet.stem(IMAGES)
    np.testing.assert_array_equal(resnet.stem.norm.mean[...], before)
    resnet.train()
    resnet.stem(IMAGES)
    assert not np.allclose(resnet.stem.norm.mean[...], before)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Llama", {"model_type": "falcon"}, "'falcon' is not implemented.*'llama'"),
        ("Llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForCausalLM"),
        ("Llama", {"rope_scaling": {"type": "longrope"}}, "'longrope' is not implemented"),
        ("Llama", {"rope_scaling": {"type": "linear"}}, "no factor"),
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 2, "skew": 1}}, "'skew'"),
        ("Llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("Llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("Llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings='false'"),
        ("Llama", {"tie_word_embeddings": True}, "differs from"),
        ("Llama", {"hidden_size": "8"}, "must be an integer"),
        ("Llama", {"num_hidden_layers": 3}, "lack 'model.layers.2"),
        ("Llama", {"num_hidden_layers": 1}, "also hold 'layers.1"),
        ("Llama", {"intermediate_size": 12}, r"down_proj.weight.*\[8, 10\].*\[8, 12\]"),
        ("GPT2", {"activation_function": "gelu"}, "activation_function='gelu'"),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("ResNet", {"layer_type": "wide"}, "layer_type='wide'"),
        ("GPT2", {"n_layer": 10**6}, "n_layer=1000000 is too large.*1,024"),
        ("GPT2", {"num_hidden_layers": 10**6}, "num_hidden_layers=1000000 is too large"),
        ("GPT2", {"n_embd": 10**6}, "n_embd=1000000 is too large"),
        ("GPT2", {"n_positions": 10**30}, "n_positions=10+ is too large"),
        ("GPT2", {"layer_norm_epsilon": 10**400}, "too large"),
        ("Llama", {"num_hidden_layers": 1025}, "num_hidden_layers=1025 is too large"),
        ("Llama", {"head_dim": 10**9}, "head_dim=10+ is too large"),
        ("Llama", {"vocab_size": 10**12}, "vocab_size=10+ is too large"),
        ("Llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("ResNet", {"depths": [1000, 1000]}, "depths=.*1,024 blocks"),
        ("ResNet", {"num_labels": 10**9}, "too large"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(folder, name, settings, message):
    with pytest.raises(mw.Error, match=message):
        load(folder(name, **settings))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "no JSON object"),
        ("config.json", lambda data: b"[" * 10**5, "nested too deeply"),
        ("config.json", lambda data: b'{"a":' * 65 + b"1" + b"}" * 65, "limit of 64 levels"),
        ("model.safetensors", lambda data: (10**5).to_bytes(8, "little") + b"[" * 10**5, "damaged"),
        ("config.json", None, "holds no config.json"),
        ("model.safetensors", None, "save_pretrained"),
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:50], "damaged"),
        ("model.safetensors", lambda data: b"", "damaged"),
        ("model.safetensors", lambda data: data.replace(b":[0,", b":[4,"), "damaged"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F4" '), "type 'F4'"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"I32"), "floating point"),
        ("model.safetensors", lambda data: b"version https://git-lfs.example", "git lfs pull"),
    ],
)
def test_a_damaged_folder_is_refused(folder, file, damage, message):
    path = folder("GPT2") / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(mw.Error, match=message):
        load(path.parent)


@pytest.mark.parametrize(("shard", "message"), [("../x", "same folder"), ("absent", "absent")])
def test_an_index_names_files_that_are_in_its_folder(folder, shard, message):
    path = folder("GPT2")
    (path / "model.safetensors").unlink()
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(mw.Error, match=message):
        load(path)


def test_a_deeply_nested_index_is_refused(folder):
    path = folder("GPT2")
    (path / "model.safetensors").unlink()
    (path / "model.safetensors.index.json").write_text('{"weight_map":' + "[" * 10**5)
    with pytest.raises(mw.Error, match="nested too deeply"):
        load(path)


def test_a_full_disk_leaves_the_folder_as_it_was(folder, monkeypatch):
    def write(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    path = folder("GPT2")
    before = contents(path)
    monkeypatch.setattr(tensors, "write", write)
    with pytest.raises(mw.Error, match="No space left"):
        save(build("Llama"), path, overwrite=True)
    assert contents(path) == before


def test_a_new_head_is_saved_once_the_configuration_knows_of_it(originals, tmp_path):
    model = load(originals / "ResNet")
    model.head = build("ResNet", classes=3).head
    with pytest.raises(mw.Error, match=r"'head/bias', 'head/kernel'.*model\.config"):
        save(model, tmp_path)
    model.config = dataclasses.replace(model.config, classes=3)
    save(model, tmp_path)
    assert_same(load(tmp_path), model)


def test_of_a_hub_model_only_what_is_needed_is_fetched(tmp_path, monkeypatch):
    def snapshot_download(name, revision, allow_patterns):
        if name != "lab/model":
            raise OSError("404 Client Error")
        for file in set(allow_patterns) & set(remote):
            (cache / file).write_bytes(remote[file])
        return str(cache)

    save(build("Llama"), tmp_path / "remote", shard_bytes=4000)
    remote, cache = contents(tmp_path / "remote"), tmp_path / "cache"
    cache.mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert nnx.eval_shape(lambda: load("lab/model", weights=False)).config == CONFIGS["Llama"]
    assert list(contents(cache)) == ["config.json"]
    assert_same(load("lab/model"), build("Llama"))
    with pytest.raises(mw.Error, match=r"not a folder.*404"):
        load("lab/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(mw.Error, match=r"meshwright\[hub\]"):
        load("lab/model")


def test_bad_arguments(originals, tmp_path):
    with pytest.raises(mw.Error, match="No folder"):
        load(tmp_path / "absent")
    with pytest.raises(mw.Error, match="bfloat16"):
        load(originals / "GPT2", "int8")
    with pytest.raises(TypeError, match="'GPT2', 'Llama', 'ResNet'"):
        save({"weights": np.ones(3)}, tmp_path)
