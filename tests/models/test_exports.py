"""Which folders an export may go into, and what it leaves there."""

import itertools
import json
import os
import shutil

import commands
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from small_models import CONFIGS, TOKENS, arrays, build

import meshwright as mw
from meshwright.models import load, save
from meshwright.models.hub.destination import check_destination
from meshwright.models.hub.saving import export
from meshwright.models.presets import next_token_loss

BATCH = {"inputs": TOKENS, "targets": TOKENS[::-1]}
REFUSED = "neither this model's source nor its earlier export.*overwrite"


def gpt2(seed=0, **changes):
    random = np.random.default_rng(seed)
    model = build("GPT2", **{"layers": 1} | changes)
    return jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), model)


def tuned(model):
    random = np.random.default_rng(9)
    return jax.tree.map(lambda x: x + random.standard_normal(x.shape, np.float32) / 4, model)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def same(model, other):
    return jax.tree.all(jax.tree.map(np.array_equal, arrays(model), arrays(other)))


def assert_refused(model, folder, message=REFUSED, **options):
    before = contents(folder.parent)
    with pytest.raises(mw.Error, match=message):
        save(model, folder, **options)
    assert contents(folder.parent) == before


def unmark(folder):
    """Make an export into one of version 0.1, which differs only in its header."""
    weights = folder / "model.safetensors"
    save_file(load_file(weights), weights, {"format": "pt"})


@pytest.fixture
def base(tmp_path):
    save(gpt2(), tmp_path / "base")
    (tmp_path / "base" / "tokenizer.json").write_text('{"of": "base"}')
    return tmp_path / "base"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model-00001-of-00002.safetensors", "notes.txt"]
)
def test_a_folder_with_the_user_s_files_is_refused(base, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    assert_refused(load(base), out, f"'{name}'.*{REFUSED}")
    assert_refused(gpt2(), out)


def test_a_loaded_model_replaces_its_source_and_its_exports_again_and_again(base, out):
    for folder in (out, out, base, base):
        model = load(base)
        save(model, folder)
        (folder / "README.md").write_text("Mine")
        save(tuned(model), folder)
        save(model := tuned(tuned(model)), folder)
        assert same(load(folder), model)
        assert (folder / "tokenizer.json").read_text() == '{"of": "base"}'
        assert (folder / "README.md").read_text() == "Mine"


def test_look_alikes_are_refused(base, out, tmp_path):
    save(gpt2(seed=1), other := tmp_path / "other")
    save(tuned(load(base)), out)
    assert_refused(load(other), out)
    assert_refused(load(other), base)
    assert_refused(load(out), base)
    assert_refused(gpt2(), out)
    assert_refused(load(base), shutil.copytree(base, tmp_path / "backup"))
    assert_refused(nnx.jit(lambda: load(base, weights=False))(), base)
    model = load(base)
    save(load(other), base, overwrite=True)
    assert_refused(model, base)


def test_a_model_that_was_built_is_known_by_its_weights_and_configuration(out):
    save(model := gpt2(), out)
    assert_refused(gpt2(seed=1), out)
    assert_refused(gpt2(heads=4), out)
    save(tuned(gpt2()), out)
    nnx.update(model, nnx.state(gpt2(seed=2)))
    save(model, out)
    assert same(load(out), model)


def test_a_task_is_known_by_its_first_weights_however_far_it_trains(out):
    def task(seed):
        def init(key):
            return mw.models.Llama(CONFIGS["Llama"], rngs=nnx.Rngs(key))

        return mw.Task(init, next_token_loss, optax.adam(10.0), BATCH, seed=seed)

    trainer = mw.Trainer(task(0), mw.Plan())
    trainer.step(BATCH)
    save(trainer, out)
    check_destination(task(0), out)
    with pytest.raises(mw.Error, match=REFUSED):
        check_destination(task(1), out)
    check_destination(task(1), out, overwrite=True)
    save(trainer.model(), out)
    save(trainer, out)


def test_a_model_of_shapes_is_checked_without_writing(base, out):
    shapes = nnx.eval_shape(lambda: load(base))
    check_destination(shapes, out / "deep")
    assert not out.exists()
    check_destination(shapes, base)
    save(gpt2(seed=1), out)
    with pytest.raises(mw.Error, match=REFUSED):
        check_destination(shapes, out)
    with pytest.raises(mw.Error, match="Cannot export"):
        check_destination(shapes, base / "config.json" / "out")


def test_an_export_without_a_mark_is_known_by_its_weights(base, out, tmp_path):
    save(gpt2(seed=1), other := tmp_path / "other")
    save(tuned(load(base)), out)
    for folder in (base, out):
        unmark(folder)
    for folder in (base, other):
        os.utime(folder / "config.json", (0, 0))
    assert_refused(load(other), out)
    assert_refused(load(out), base)
    check_destination(load(base), out)
    check_destination(gpt2(), base)
    settings = json.loads((out / "config.json").read_text())
    del settings["torch_dtype"]  # As transformers writes it.
    (out / "config.json").write_text(json.dumps(settings))
    assert_refused(load(base), out)


def test_overwrite_replaces_a_whole_model_and_nothing_else(out):
    save(build("Llama"), out, shard_bytes=2000)
    (out / ".saving-abc").mkdir()
    stale = ["tokenizer.json", "vocab.txt", "pytorch_model.bin", "adapter_config.json"]
    for name in [*stale, ".saving-abc/model.safetensors", "README.md", "data.bin"]:
        (out / name).write_text("{}")
    save(gpt2(), out, overwrite=True)
    assert sorted(os.listdir(out)) == ["README.md", "config.json", "data.bin", "model.safetensors"]


def test_of_an_earlier_export_what_it_copied_goes_and_what_the_user_added_stays(base, out):
    save(load(base), out, shard_bytes=1000)
    (out / "chat_template.jinja").write_text("Mine")
    (base / "tokenizer.json").unlink()
    save(load(base), out)
    assert sorted(os.listdir(out)) == ["chat_template.jinja", "config.json", "model.safetensors"]


def test_an_export_keeps_the_tokenizer_of_a_source_that_is_gone(base, out):
    save(model := load(base), out)
    shutil.rmtree(base)
    save(model, out)
    assert (out / "tokenizer.json").read_text() == '{"of": "base"}'


def test_a_command_adds_to_its_export_and_keeps_other_outputs_beside_it(base, out):
    (out / "runs" / "first").mkdir(parents=True)
    assert_refused(load(base), out)
    for beside in (out, out / "runs" / "first"):
        check_destination(load(base), out, beside=[beside])
    export(load(base), out, beside=[out], amend=lambda draft: (draft / "a").write_text("b"))
    assert (out / "a").read_text() == "b"


def test_the_hub_s_cache_is_never_written(base, tmp_path):
    cached = shutil.copytree(base, tmp_path / "models--lab--model" / "snapshots" / "0a1b")
    assert_refused(load(cached), cached, "cache of the Hugging Face Hub", overwrite=True)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.nan, None, "holds NaN"),
        (-np.inf, "bfloat16", "holds NaN or infinity"),
        (7e4, "float16", "has values too large for float16"),
    ],
)
def test_no_export_holds_a_number_that_is_not_finite(base, out, value, dtype, message):
    model = jax.tree.map(np.array, load(base))
    model.blocks[0].attention.key.kernel.get_value()[3, 5] = value
    for folder in (base, out):
        assert_refused(model, folder, f"'blocks/0/attention/key/kernel' {message}", dtype=dtype)


def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    def snapshot_before(change):
        def changed(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return changed

    folder, moments = tmp_path / "model", []
    save(old := gpt2(), folder, shard_bytes=2000)
    new = tuned(load(folder))
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, snapshot_before(getattr(os, name)))
        save(new, folder, shard_bytes=2000)
    outcomes = []
    for moment in moments:
        if (moment / "config.json").exists():  # What another library would load.
            visible = shutil.copytree(moment, moment / ".copy", ignore=shutil.ignore_patterns(".*"))
            assert same(seen := load(visible), old) or same(seen, new)
        found = load(moment)
        outcomes.append("old" if same(found, old) else "new" if same(found, new) else "mix")
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "new"]
    drafted = moments[outcomes.index("new") - 1]
    assert list(drafted.glob(".saving-*"))
    save(load(drafted), drafted)
    assert not list(drafted.glob(".saving-*"))


JOB = """
import pathlib, sys
import jax, numpy as np, optax
import meshwright as mw
from meshwright.models.presets import next_token_loss

mw.initialize(cpu_devices=1)
root = pathlib.Path(sys.argv[1])
batch = dict.fromkeys(("inputs", "targets"), np.ones((2, 4), "int32"))

def init():
    model = mw.models.load(root / "base")
    model.blocks[0].attention.key.kernel.set_value(np.full((8, 8), 1e6, "float32"))
    return model

task = mw.Task(init, next_token_loss, optax.sgd(0.1), batch)
trainer = mw.Trainer(task, mw.Plan(data=2, shard="weights"))
errors = []
for folder, dtype in ((root, None), (root / "base", "float16"), (root / "out", None)):
    try:
        mw.models.save(trainer, folder, dtype)
    except mw.Error as error:
        errors.append(str(error))
(root / f"{jax.process_index()}.txt").write_text("\\n".join(errors))
"""


@pytest.mark.slow
def test_every_process_hears_of_a_refusal_and_can_go_on(base, out, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    before = contents(base)
    done = commands.run("launch", "-n", 2, tmp_path / "job.py", tmp_path)
    assert done.returncode == 0, done.stderr
    for index in range(2):
        foreign, overflow = (tmp_path / f"{index}.txt").read_text().splitlines()
        assert "neither this model's source" in foreign
        assert "key/kernel' has values too large" in overflow
    assert contents(base) == before
    assert (load(out).blocks[0].attention.key.kernel[...] == 1e6).all()
