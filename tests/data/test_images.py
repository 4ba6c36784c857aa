import itertools

import numpy as np
import pytest
from PIL import Image

import meshwright as mw
from meshwright.data.preparation import Preparation

PLAIN = Preparation((4, 4), 4, [(4, 4)], mean=(0, 0, 0), deviation=(1, 1, 1))


def fill(folder, names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 6), (shade,) * 3).save(folder / name, "PNG")
    return folder


def splits(*names):
    return [f"{name}/{kind}/a.png" for name in names for kind in ("cat", "dog")]


def pairs(batches):
    """Each image's shade, with its class."""
    return [
        (round((image[0, 0, 0] * 0.229 + 0.485) * 255), int(label))
        for batch in batches
        for image, label in zip(batch["inputs"], batch["targets"], strict=True)
    ]


def test_each_folder_is_a_class_and_each_gives_to_the_held_out_share(tmp_path):
    names = ["cat/0.png", "cat/1.PNG", "cat/2.png", "dog/a/0.png", "dog/b.jpg", "dog/c.png"]
    fill(tmp_path, [*names, "dog/._b.jpg", ".ipynb_checkpoints/0.png", "cat/Thumbs.db"])
    fill(tmp_path, ["cat/@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg", "@eaDir/a.jpg", "#recycle/a.jpg"])
    fill(tmp_path, ["dog/b.HEIC", "dog/notes.txt"])
    settings = {"rows": 4, "size": 4, "held_out": 0.3}
    first, second = itertools.islice(mw.data.image_batches(tmp_path, **settings), 2)
    assert (first["inputs"].shape, first["inputs"].dtype) == ((4, 4, 4, 3), np.float32)
    assert sorted(pairs([first])) == sorted(pairs([second])) == [(0, 0), (2, 0), (3, 1), (5, 1)]
    assert pairs(mw.data.image_batches(tmp_path, evaluation=True, **settings)) == [(1, 0), (4, 1)]


@pytest.mark.parametrize(
    "form", ["L", "P", "RGBA", "CMYK", "16 bits", "turned", "I", "F", "0 to 1"]
)
def test_every_way_of_saving_gives_the_central_square(tmp_path, form):
    grey = np.arange(32, dtype=np.uint8).reshape(4, 8) * 8
    grey[1, 3] = 255
    image, exif = Image.fromarray(grey), Image.Exif()
    if form == "16 bits":
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    elif form == "0 to 1":
        image = Image.fromarray(grey.astype(np.float32) / 255)
    elif form == "turned":
        image, exif[0x0112] = image.rotate(90, expand=True), 6
    else:
        image = image.convert(form)
    if form == "RGBA":
        image.putpixel((3, 1), (0, 0, 0, 0))
    path = tmp_path / ("a.tif" if image.mode in ("CMYK", "I", "F") else "a.png")
    image.save(path, exif=exif)
    np.testing.assert_allclose(PLAIN.read(path) * 255, np.dstack([grey[:, 2:6]] * 3), atol=1e-3)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "cat/a.png", "dog/a.png"], "'a.png' .* have no class"),
        (["cat/a.png"], "two or more classes"),
        (["cat/a.png", "dog/notes.txt"], "'dog' .* hold no images"),
        (["train/cat/a.png", "val/cat/a.png"], "parts of a data set"),
        (splits("train", "dev", "test"), "part to train on: '.*train'"),
        (splits("seg_test", "seg_train", "extra"), "part to train on: '.*seg_train'"),
        (splits("more", "train"), "part to train on: '.*train'"),
        (splits("train"), "part to train on: '.*train'"),
        (["cat/a.png", "cat/b.HEIC", "dog/a.png"], r"b\.HEIC' .* Convert them to JPEG"),
    ],
)
def test_a_folder_of_another_shape_is_refused(tmp_path, names, message):
    with pytest.raises(mw.Error, match=message):
        mw.data.image_batches(fill(tmp_path, names), rows=1)


@pytest.mark.parametrize(
    "names", [["bus/a.png", "train/a.png"], splits("bus", "car", "train"), splits("2020", "2021")]
)
def test_classes_may_resemble_the_parts_of_a_data_set(tmp_path, names):
    batch = next(iter(mw.data.image_batches(fill(tmp_path, names), rows=len(names), size=4)))
    assert set(batch["targets"]) == set(range(len({name.split("/")[0] for name in names})))


@pytest.mark.parametrize("value", [-1, 1e6, np.nan])
def test_floats_in_no_usual_range_are_refused(tmp_path, value):
    Image.fromarray(np.array([[value, 1]], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(mw.Error, match=r"a\.tif' cannot be read: its values run from"):
        PLAIN.read(tmp_path / "a.tif")


def test_a_damaged_image_is_named(tmp_path):
    path = fill(tmp_path, ["cat/a.png", "dog/b.png"]) / "dog/b.png"
    path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(mw.Error, match=r"b\.png' cannot be read"):
        next(iter(mw.data.image_batches(tmp_path, rows=2, size=4)))
