"""Data, models and plans in a bucket."""

import itertools
import json

import jax
import numpy as np
import pytest
import tiny_tokenizers
from cli.conftest import command  # noqa: F401
from flax import nnx
from PIL import Image

import meshwright as mw
from meshwright.storage import lease, objects, places

# ruff: noqa: F811
TEXT = "the cat, the hat. there's a rat\n" * 12


def upload(folder, to):
    for name in places.files(folder):
        (to / name).write_bytes((folder / name).read_bytes())


def first(batches):
    """The first batch, and what identifies the data at a resume."""
    reader = iter(batches)
    return jax.tree.map(np.ndarray.tolist, next(reader)), reader.get_state()


def model(seed):
    size = tiny_tokenizers.VOCABULARY
    config = mw.models.GPT2Config(vocabulary=size, context=8, width=4, heads=1, layers=1)
    return nnx.jit(lambda: mw.models.GPT2(config, rngs=nnx.Rngs(seed)))()


def weights(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(model, nnx.Param))])


@pytest.mark.parametrize("size", [0, 3, 4, 8, 9])
def test_an_object_is_read_in_blocks(bucket, monkeypatch, size):
    monkeypatch.setattr(objects, "_BLOCK", 4)
    (bucket / "file").write_bytes(data := bytes(range(size)))
    assert b"".join((bucket / "file").blocks()) == data


def test_text_is_as_on_a_disk_and_follows_the_buckets_changes(bucket, tmp_path, proxy):
    def read(where):
        return first(mw.data.text_batches(str(where), rows=4, length=8))

    places.write(tmp_path / "text" / "a.txt", TEXT.encode("utf-16"))
    places.write(tmp_path / "text" / "more" / "b.jsonl", json.dumps({"text": TEXT[5:]}).encode())
    upload(tmp_path / "text", bucket)
    proxy.fail_for(0.5, 503)
    assert read(bucket) == read(tmp_path / "text")
    assert read(bucket / "a.txt") == read(tmp_path / "text" / "a.txt")

    fetched = []
    proxy.fault = lambda method, path: fetched.append(method == "GET" and "?" not in path)
    read(bucket)
    assert not any(fetched)

    for folder in (bucket, tmp_path / "text"):
        (folder / "more" / "b.jsonl").unlink()
        (folder / "a.txt").write_bytes(TEXT.upper().encode("utf-16"))
    assert read(bucket) == read(tmp_path / "text")
    with pytest.raises(mw.Error, match=r"misspelt.*no such object"):
        read(bucket / "misspelt")


def test_images_are_as_on_a_disk(bucket, tmp_path):
    for name, shade in itertools.product(("cats", "dogs"), (0, 99)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), shade + ord(name[0])).save(tmp_path / f"images/{name}/{shade}.png")
    upload(tmp_path / "images", bucket)
    found = (mw.data.image_batches(str(x), rows=4, size=4) for x in (bucket, tmp_path / "images"))
    assert len({str(first(batches)) for batches in found}) == 1


def test_an_export_replaces_only_its_own_model(bucket):
    mw.models.save(model(0), str(bucket), shard_bytes=1000)
    (bucket / "notes.txt").write_bytes(b"mine")
    with pytest.raises(mw.Error, match="neither this model's source"):
        mw.models.save(model(1), str(bucket))
    mw.models.save(mw.models.load(str(bucket)), str(bucket))
    assert bucket.files() == ["config.json", "model.safetensors", "notes.txt"]
    mw.models.save(model(1), str(bucket), overwrite=True)
    np.testing.assert_array_equal(weights(mw.models.load(str(bucket))), weights(model(1)))


def test_an_export_that_stops_after_any_request_leaves_one_whole_model(bucket, proxy, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0)
    old, new, seen = model(0), model(1), []
    for allowed in itertools.count():
        mw.models.save(old, str(bucket), overwrite=True)
        writes, proxy.faults = itertools.count(), 0
        proxy.fault = lambda method, _, n=allowed, writes=writes: (
            403 if method in ("PUT", "DELETE") and next(writes) >= n else None
        )
        try:
            mw.models.save(new, str(bucket), overwrite=True)
        except mw.Error as error:
            refusal = str(error)
        proxy.heal()
        found = weights(mw.models.load(str(bucket)))
        seen.append([np.array_equal(found, weights(x)) for x in (old, new)].index(True))
        if not proxy.faults:
            break
    assert "Cannot export" in refusal
    assert seen == sorted(seen)
    assert min(seen.count(0), seen.count(1)) > 3


def test_the_command_reads_and_writes_nothing_but_the_bucket(
    command, bucket, tmp_path, monkeypatch
):
    mw.models.save(model(0), tmp_path / "base")
    tiny_tokenizers.write(tmp_path / "base", "sentencepiece")
    at = bucket.parent / bucket.name.split()[0]
    upload(tmp_path / "base", at / "base")
    (at / "notes.txt").write_bytes(TEXT.encode())
    target = f"{at}/base --data {at}/notes.txt --batch 8 --sequence 6 --lora 2"
    train = f"train {target} --plan {at}/plan.json --checkpoints {at}/run --export {at}/out"
    lines = (
        f"plan {target} --data-parallel 8 --save {at}/plan.json",
        f"{train} --steps 2 --export-adapter {at}/adapter",
        f"{train} --steps 3 --export-adapter {at}/adapter",
        f"export {at}/run again",
    )
    for host, line in enumerate(lines):
        monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / f"cache-{host}"))
        status, _, err = command(line)
        assert status == 0, err
    assert places.names(at / "adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    for folder in (at / "out", tmp_path / "again"):
        assert "tokenizer.json" in places.names(folder)
    assert f'"{at}/base"'.encode() in (at / "adapter" / "adapter_config.json").read_bytes()
    exported, again = (weights(mw.models.load(name)) for name in (f"{at}/out", "again"))
    np.testing.assert_array_equal(exported, again)
    assert not np.array_equal(exported, weights(model(0)))
    status, _, err = command(f"{train} --steps 4 --metrics {at}/log.jsonl")
    assert (status, "cannot be in a bucket" in err) == (2, True)
