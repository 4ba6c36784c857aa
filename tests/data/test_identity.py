import json
import os
import shutil

import grain
import numpy as np
import pytest
import tiny_tokenizers
from PIL import Image

import meshwright as mw

TEXT = "the cat, the hat.\nthere's a rat\n" * 9000


def identity(batches):
    return json.loads(json.dumps(iter(batches).get_state()))["meshwright_source"]


def of_text(path, **settings):
    return identity(mw.data.text_batches(path, **{"rows": 2, "length": 8} | settings))


def of_images(folder, **settings):
    return identity(mw.data.image_batches(folder, **{"rows": 2, "size": 4} | settings))


def differences(saved, now):
    return {name for name in saved | now if saved.get(name) != now.get(name)}


@pytest.fixture
def photos(tmp_path):
    for shade, name in enumerate(["cat/a", "cat/b", "dog/a", "dog/b"]):
        path = tmp_path / "photos" / f"{name}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(path)
    return tmp_path / "photos"


def test_the_same_text_has_one_identity_however_it_is_kept(save, cache_folder):
    saved = of_text(path := save(TEXT))
    assert saved["the text"].startswith("288,000 tokens, digest ")
    assert of_text(path) == saved
    shutil.rmtree(cache_folder)
    assert of_text(path) == saved
    assert of_text(save(TEXT.replace("\n", "\r\n").encode("utf-16"), "moved/a.txt").parent) == saved


@pytest.mark.parametrize(
    "text", [TEXT + "more\n", TEXT[:200_000] + "X" + TEXT[200_001:]], ids=["appended", "edited"]
)
def test_other_text_has_another_identity(save, text):
    assert differences(of_text(save(TEXT)), of_text(save(text))) == {"the text"}


def test_each_setting_shows_under_its_own_name(save, tmp_path):
    saved = of_text(path := save(TEXT[:500]))
    tiny_tokenizers.write(tmp_path)
    for setting, name in [
        ({"rows": 3}, "rows in a batch"),
        ({"length": 9}, "tokens in a row"),
        ({"seed": 1}, "the seed"),
        ({"held_out": 0.1}, "the held-out share"),
        ({"tokenizer": tmp_path}, "the text"),
    ]:
        assert differences(saved, of_text(path, **setting)) == {name}


def test_images_keep_their_identity_when_they_are_copied_and_touched(photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    os.utime(copy / "cat/a.bmp", (0, 0))
    (copy / "cat/.DS_Store").write_text("litter")
    assert of_images(copy) == of_images(photos)


def test_a_change_to_the_images_shows_under_its_own_name(photos):
    saved = of_images(photos)
    assert differences(saved, of_images(photos, size=5)) == {"the images' preparation"}
    (photos / "dog").rename(photos / "fox")
    renamed = of_images(photos)
    assert differences(saved, renamed) == {"the classes"}
    assert renamed["the classes"].startswith("'cat', 'fox'")
    (photos / "cat/b.bmp").rename(photos / "fox/0.bmp")
    moved = of_images(photos)
    assert differences(renamed, moved) == {"the images"}
    Image.new("L", (4, 4), 9).save(photos / "fox/b.bmp")
    assert differences(moved, of_images(photos)) == {"the images"}


def test_the_identity_passes_through_grain_and_any_state_sets_the_position(save):
    batches = mw.data.text_batches(save(TEXT[:500]), rows=2, length=8)
    mapped = batches.map(lambda batch: batch["inputs"])
    assert identity(mapped) == identity(batches)
    first = iter(mapped)
    expected = [next(first) for _ in range(3)][-1]
    for state in ({"next_index": 2}, {"next_index": 2, "meshwright_source": {"the seed": "9"}}):
        first.set_state(state)
        np.testing.assert_array_equal(next(first), expected)
    grain.experimental.set_next_index(first, 2)
    np.testing.assert_array_equal(next(first), expected)
    assert grain.experimental.get_next_index(first) == 3
