"""From an image's file to a model's input."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from meshwright.errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

#: Height and width.
Size = tuple[int, int]

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET_CROP = 0.875
#: Pillow's resampling filters, by their numbers.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

# Pillow would otherwise try every format that it knows, and for some it starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Resize, crop to the centre, and normalise. The defaults are ImageNet's.

    Attributes:
        shape: Of the result.
        resize: The length of the shorter side, a size that may warp the image, or none.
        crops: One after the other. What a crop takes from outside the image is black.
        white: The value of a pixel that becomes 1, before `mean` and `deviation` apply.
    """

    shape: Size
    resize: int | Size | None
    crops: Sequence[Size]
    resample: str = "bicubic"
    white: float = 255.0
    mean: Sequence[float] = IMAGENET_MEAN
    deviation: Sequence[float] = IMAGENET_DEVIATION

    def __str__(self) -> str:
        steps = [f"{self.resample} resize to {self.resize}"] if self.resize else []
        steps += [f"crop to {crop}" for crop in self.crops]
        mean, deviation = (" ".join(f"{x:.6g}" for x in xs) for xs in (self.mean, self.deviation))
        return ", ".join([*steps, f"white {self.white:.6g}, mean {mean}, deviation {deviation}"])

    def read(self, path: Path) -> np.ndarray:
        """The image in a file as float32 `[height, width, 3]`."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path, formats=_FORMATS) as opened:
                image = _in_colour(ImageOps.exif_transpose(opened))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Error(f"Image '{path}' cannot be read: {error}. Remove or replace it.") from None
        pixels = np.asarray(self._framed(image))
        if pixels.shape[:2] != self.shape:
            raise Error(
                f"Image '{path}' has the size {pixels.shape[:2]}, not {self.shape}, and the "
                "model's settings turn resizing off. Resize it, or give its size (--image-size)."
            )
        return np.asarray((pixels / self.white - self.mean) / self.deviation, np.float32)

    def _framed(self, image: "Image") -> "Image":
        from PIL.Image import Resampling

        if isinstance(self.resize, int):
            width, height = (side * self.resize // min(image.size) for side in image.size)
        else:
            height, width = self.resize or image.size[::-1]
        resample, crops = Resampling[self.resample.upper()], list(self.crops)
        inside = crops and crops[0][0] <= height and crops[0][1] <= width
        # Only the part that is kept is resized, unless the filter has edges that rounding can move.
        if inside and self.resize and self.resample not in ("nearest", "box"):
            left, top, right, bottom = _centre(crops.pop(0), width, height)
            across, down = image.width / width, image.height / height
            ends = min(right * across, image.width), min(bottom * down, image.height)
            box = (left * across, top * down, *ends)
            image = image.resize((right - left, bottom - top), resample, box)
        else:
            image = image.resize((width, height), resample)
        for crop in crops:
            image = image.crop(_centre(crop, *image.size))
        return image


def central_square(size: int) -> Preparation:
    """As ImageNet's classifiers are evaluated."""
    return Preparation((size, size), int(size / IMAGENET_CROP), [(size, size)])


def _centre(crop: Size, width: int, height: int) -> tuple[int, int, int, int]:
    left, top = (width - crop[1]) // 2, (height - crop[0]) // 2
    return left, top, left + crop[1], top + crop[0]


def _in_colour(image: "Image") -> "Image":
    """An image in RGB, as a viewer shows it on a white page."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Converting would clip these to 8 bits, not scale them.
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Floats and 32-bit integers do not say what white is, so their range has to."""
    low, high, floats = values.min(), values.max(), values.dtype.kind == "f"
    whites = (65535,) if values.itemsize == 2 else (1, 255, 65535) if floats else (255, 65535)
    slack = 0.5 if floats else 0  # Filters overshoot.
    white = next((x for x in whites if -slack * x <= low and high <= (1 + slack) * x), None)
    if white is None or low < -slack * max(high, 1):
        raise ValueError(f"its values run from {low:g} to {high:g}, not from 0 to 1, 255 or 65,535")
    scaled = values // 256 if white == 65535 else np.rint(values * (255 / white))
    return np.asarray(scaled.clip(0, 255), np.uint8)
