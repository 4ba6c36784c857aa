import json

import numpy as np
import pytest
import transformers
from PIL import Image

from meshwright.cli import image_settings

KINDS = "ConvNext Beit Bit CLIP DeiT EfficientNet Levit MobileNetV1 MobileNetV2 PoolFormer Pvt ViT"
SETTINGS = [
    {},
    {"size": 384, "resample": 0},
    {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 31, "resample": 2},
    {"size": 20, "do_center_crop": True, "crop_size": {"height": 25, "width": 17}},
    {"do_resize": False, "do_center_crop": True, "crop_size": 64, "do_rescale": False},
    {"rescale_factor": 1 / 127.5, "rescale_offset": True, "image_mean": [0.1, 0.2, 0.3]},
    {"crop_pct": 0.95, "do_normalize": False},
]


@pytest.mark.parametrize("kind", [*KINDS.split(), "Siglip"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_an_image_is_prepared_as_in_transformers_and_so_by_the_export(tmp_path, kind, settings):
    pixels = np.random.default_rng(0).integers(256, size=(70, 91, 3), dtype=np.uint8)
    if kind == "Siglip" and settings.get("size") == 384:  # It would keep the proportions.
        pixels = pixels[:, :70]
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    given = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(given))
    (tmp_path / "config.json").write_text("{}")

    def assert_alike(preparation):
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
        theirs = np.asarray(processor(Image.open(path)).pixel_values[0]).transpose(1, 2, 0)
        # Resizing only the part that is kept can round a pixel the other way.
        level = 1 / preparation.white / min(preparation.deviation)
        np.testing.assert_allclose(preparation.read(path), theirs, atol=1.01 * level)

    assert_alike(image_settings.read(tmp_path, None))
    resized = image_settings.read(tmp_path, 48)
    image_settings.write(["a", "b"], image_settings.settings(tmp_path, 48), tmp_path)
    assert_alike(resized)
