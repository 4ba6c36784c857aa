import json

import numpy as np
import pytest
from PIL import Image

import meshwright as mw
from meshwright.cli import image_settings

PIXELS = np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)
RAW = {"do_rescale": False, "do_normalize": False}
BILINEAR, BICUBIC, NEAREST = (Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "NEAREST"))


def named(kind, **settings):
    return {"image_processor_type": f"{kind}ImageProcessor", **settings}


@pytest.fixture
def prepare(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")

    def run(settings=None, size=None):
        if settings is not None:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        return image_settings.read(tmp_path, size).read(tmp_path / "a.png")

    return run


# The settings and --image-size; the width and height to resize to, the filter, and the box to keep.
FRAMES = [
    ({"size": 12, "crop_pct": 0.8}, None, (25, 15), BICUBIC, (6, 1, 18, 13)),
    ({"size": 12, "crop_pct": 0.8, "resample": 0}, None, (25, 15), NEAREST, (6, 1, 18, 13)),
    ({"size": 384}, None, (384, 384), BICUBIC, None),
    ({"size": 12}, 400, (400, 400), BICUBIC, None),
    (named("ViT", size=12), None, (12, 12), BILINEAR, None),
    (named("ViT", size={"height": 8, "width": 12}), None, (12, 8), BILINEAR, None),
    (named("Bit", size=18, crop_size=12), None, (30, 18), BICUBIC, (9, 3, 21, 15)),
    (named("Bit", size=18, crop_size=12), 6, (15, 9), BICUBIC, (4, 1, 10, 7)),
    (named("Bit", size=18, do_center_crop=False), None, (30, 18), BICUBIC, (6, 0, 24, 18)),
    (named("DeiT", size=9, crop_size=12), None, (9, 9), BICUBIC, (-2, -2, 10, 10)),
    (named("CLIP", do_resize=False, crop_size=10), None, (50, 30), BICUBIC, (20, 10, 30, 20)),
]


@pytest.mark.parametrize(("settings", "size", "resized", "resample", "box"), FRAMES)
def test_an_image_is_framed_as_the_settings_say_and_so_is_the_export_s(
    prepare, tmp_path, settings, size, resized, resample, box
):
    expected = Image.fromarray(PIXELS).resize(resized, resample).crop(box)
    # Resizing only the part that is kept can round a pixel the other way.
    np.testing.assert_allclose(first := prepare(settings | RAW, size), expected, atol=1)
    (tmp_path / "config.json").write_text("{}")
    image_settings.write(["a", "b"], image_settings.settings(tmp_path, size), tmp_path)
    np.testing.assert_array_equal(prepare(), first)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (PIXELS / 255 - 0.5) / 0.5),
        ({"do_normalize": False}, PIXELS / 255),
        ({"do_normalize": False, "rescale_factor": 0.5}, PIXELS / 2),
        ({"do_rescale": False, "image_mean": [1, 2, 3], "image_std": 2}, (PIXELS - [1, 2, 3]) / 2),
    ],
)
def test_values_are_scaled_as_the_settings_say(prepare, settings, expected):
    found = prepare(named("ViT", size=[30, 50], **settings))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_whole_processor_s_settings_win_and_an_export_renews_them(prepare, tmp_path):
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"size": 5}}')
    assert prepare({"size": 7}).shape == (5, 5, 3)
    (tmp_path / "config.json").write_text("{}")
    image_settings.write(["a", "b"], image_settings.settings(tmp_path, 9), tmp_path)
    assert prepare().shape == (9, 9, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (named("Detr"), "'DetrImageProcessor' is none of 'ConvNext'"),
        ({"size": 10**9}, "a size must be from 1 to 8,192"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "a size must have"),
        ({"size": json.loads("[" * 99 + "]" * 99)}, "nested too deeply"),
        ({"image_std": 0}, "out of range"),
        ({"resample": 9}, "resample must be from 0 to 5"),
        ({"size": 8, "do_resize": False}, "turn resizing off"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(prepare, settings, message):
    with pytest.raises(mw.Error, match=message):
        prepare(settings)
