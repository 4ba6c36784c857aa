"""What an image classifier's folder says about its inputs and its classes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.data.preparation import (
    FILTERS,
    IMAGENET_CROP,
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Preparation,
    Size,
)
from meshwright.errors import Error, listing
from meshwright.limits import LARGEST_IMAGE
from meshwright.models.hub import files
from meshwright.storage import places

Settings = dict[str, Any]

_FILE, _TYPE = "preprocessor_config.json", "image_processor_type"
# A whole processor keeps the same settings in this file and under this key, and they win.
_OUTER_FILE, _OUTER_KEY = "processor_config.json", "image_processor"
_WARPS_FROM = 384

_COMMON: Settings = {
    **dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "default_to_square"], True),
    **dict.fromkeys(["size", "crop_size"], 224),
    **dict.fromkeys(["image_mean", "image_std"], 0.5),
    "do_center_crop": False,
    "resample": FILTERS.index("bicubic"),
    "rescale_factor": 1 / 255,
}
_BILINEAR: Settings = {"resample": FILTERS.index("bilinear")}
_BY_EDGE: Settings = {"default_to_square": False}
_CROPS: Settings = _BY_EDGE | {"do_center_crop": True}
_IMAGENET: Settings = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_DEVIATION}
_OPENAI: Settings = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
#: The image processors that transformers has for classifiers, with their defaults.
_PROCESSORS: dict[str, Settings] = {
    "ConvNext": _BY_EDGE | {"size": 384, "crop_pct": IMAGENET_CROP},
    "Beit": {},
    "Bit": _CROPS | _OPENAI,
    "CLIP": _CROPS | _OPENAI,
    "DeiT": {"size": 256, "do_center_crop": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPS | _IMAGENET,
    "MobileNetV1": _CROPS | _BILINEAR | {"size": 256},
    "MobileNetV2": _CROPS | _BILINEAR | {"size": 256},
    "PoolFormer": _CROPS | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Siglip": _BY_EDGE | {"size": {"height": 224, "width": 224}},
    "ViT": _BILINEAR,
}


def read(folder: Path | None, size: int | None) -> Preparation:
    """How the model in `folder` wants its images. `size` wins over its own."""
    return _preparation(settings(folder, size))


def settings(folder: Path | None, size: int | None) -> Settings:
    """Every setting of the folder's image processor, with which transformers does as `read`."""
    try:
        complete = _completed(_given(folder), size)
        _preparation(complete)
    except Error:
        raise
    except (TypeError, ValueError, ArithmeticError) as error:
        raise Error(f"The {_FILE} in '{folder}' cannot be used: {error}. Mend it.") from None
    return complete


def labels(folder: Path | None) -> list[str]:
    """The names of the model's classes, in order."""
    names = (files.read_json(folder / files.CONFIG) if folder else {}).get("id2label") or {}
    return [str(names.get(str(number), "")) for number in range(len(names))]


def naming(classes: Sequence[str]) -> Settings:
    """What a `config.json` says of a classifier with these classes."""
    return {
        "id2label": {str(number): name for number, name in enumerate(classes)},
        "label2id": {name: number for number, name in enumerate(classes)},
        "problem_type": "single_label_classification",
    }


def write(classes: Sequence[str], processor: Settings, folder: Path) -> None:
    """Tell an exported folder the names of its classes, and how its images were prepared."""
    config = files.read_json(folder / files.CONFIG) | naming(classes)
    written = {files.CONFIG: config, _FILE: processor}
    if _OUTER_KEY in (outer := _optional(folder / _OUTER_FILE)):
        written[_OUTER_FILE] = outer | {_OUTER_KEY: processor}
    for name, content in written.items():
        places.write_text(folder / name, json.dumps(content, indent=2) + "\n")


def _optional(path: Path) -> Settings:
    return files.read_json(path) if path.exists() else {}


def _given(folder: Path | None) -> Settings:
    given = folder and (
        _optional(folder / _OUTER_FILE).get(_OUTER_KEY) or _optional(folder / _FILE)
    )
    return dict(given or _IMAGENET | {"size": 224})


def _completed(given: Settings, side: int | None) -> Settings:
    named = str(given.get(_TYPE) or given.get("feature_extractor_type") or "ConvNext")
    kind = named.replace("FeatureExtractor", "ImageProcessor").partition("ImageProcessor")[0]
    if kind not in _PROCESSORS:
        raise ValueError(f"'{named}' is none of {listing(list(_PROCESSORS), len(_PROCESSORS))}")
    if given.get("do_pad") and given.get("pad_size") and kind != "ConvNext":
        raise ValueError("padding to a pad_size is not supported")
    defaults = _COMMON | _PROCESSORS[kind]
    found = {key: defaults[key] if given.get(key) is None else given[key] for key in defaults}
    size, crop = _size(found["size"], found.pop("default_to_square")), _size(found["crop_size"])
    if isinstance(crop, int):
        raise ValueError("crop_size needs a height and a width")
    if kind == "ConvNext":
        size = size if isinstance(size, int) else min(size)
    elif not found["do_center_crop"] and found["do_resize"]:
        # Images that keep their proportions must be cropped to make a batch.
        squared = kind == "PoolFormer" and not isinstance(size, int) and size[0] == size[1]
        if isinstance(size, int) or squared:
            found["do_center_crop"], crop = True, _pair(size)
    if side and found["do_center_crop"]:
        scaled = [round(length * side / min(crop)) for length in _pair(size)]
        size, crop = scaled[0] if isinstance(size, int) else (scaled[0], scaled[1]), (side, side)
    elif side:
        size = side if isinstance(size, int) else (side, side)
    return found | {_TYPE: f"{kind}ImageProcessor", "size": _keys(size), "crop_size": _keys(crop)}


def _preparation(settings: Settings) -> Preparation:
    kind, size = settings[_TYPE].removesuffix("ImageProcessor"), _size(settings["size"])
    resize, crops = _resizing(kind, size, settings) if settings["do_resize"] else (None, [])
    crops += [_pair(_size(settings["crop_size"]))] if settings["do_center_crop"] else []
    mean, deviation = (np.broadcast_to(np.asarray(settings[key], float), 3) for key in _IMAGENET)
    shift, scale = (mean, deviation) if settings["do_normalize"] else (np.zeros(3), np.ones(3))
    shift = shift + bool(settings["do_rescale"] and settings.get("rescale_offset"))
    scale = scale * deviation if settings.get("include_top") else scale
    white = 1 / settings["rescale_factor"] if settings["do_rescale"] else 1.0
    if not (np.isfinite([*shift, *scale]).all() and min(scale) > 0 and 0 < white < math.inf):
        raise ValueError("image_mean, image_std or rescale_factor is out of range")
    if settings["resample"] not in range(len(FILTERS)):
        raise ValueError(f"resample must be from 0 to {len(FILTERS) - 1}")
    shape = crops[-1] if crops else _pair(resize or size)
    resample = FILTERS[settings["resample"]]
    return Preparation(shape, resize, crops, resample, white, shift.tolist(), scale.tolist())


def _resizing(kind: str, size: int | Size, settings: Settings) -> tuple[int | Size, list[Size]]:
    """The size to resize to, and the crop that some processors make as a part of that."""
    height, width = _pair(size)
    if kind == "ConvNext" and height >= _WARPS_FROM:
        return (height, width), []
    if "crop_pct" in settings:
        if not 0.1 <= settings["crop_pct"] <= 2:
            raise ValueError("crop_pct must be from 0.1 to 2")
        larger = max(int(height / settings["crop_pct"]), 1), int(width / settings["crop_pct"])
        return larger[0] if height == width else larger, [(height, width)] * (kind == "ConvNext")
    return int(256 / 224 * size) if kind == "Levit" and isinstance(size, int) else size, []


def _size(given: Any, square: bool = True) -> int | Size:
    """A height and a width, or the length of the shorter side, from any spelling of a size."""
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None}
        if given.keys() not in ({"shortest_edge"}, {"height", "width"}):
            raise ValueError("a size must have a shortest_edge, or else a height and a width")
        given, square = (
            given.get("shortest_edge") or (given.get("height"), given.get("width")),
            False,
        )
    height, width = map(int, given if isinstance(given, list | tuple) else (given, given))
    if not (min(height, width) > 0 and max(height, width) <= LARGEST_IMAGE):
        raise ValueError(f"a size must be from 1 to {LARGEST_IMAGE:,}")
    return (height, width) if square or isinstance(given, list | tuple) else height


def _pair(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else size


def _keys(size: int | Size) -> dict[str, int]:
    return (
        {"shortest_edge": size} if isinstance(size, int) else {"height": size[0], "width": size[1]}
    )
