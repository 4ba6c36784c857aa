"""A folder of images, with a folder in it for each class, as batches."""

import concurrent.futures
import dataclasses
import importlib.util
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.data.documents import File
from meshwright.data.folders import entries, files_under, unreadable
from meshwright.data.order import Batches, Column, Examples, Split, check_share, digest, held_count
from meshwright.errors import Error, listing, whole_number

_ENDINGS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
_ENDINGS |= {".ppm", ".pgm"}
# Pillow would otherwise try every format that it knows, and for some it starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SAMPLED_FILES, _SAMPLED_BYTES = 256, 2**15


@dataclasses.dataclass(frozen=True)
class Preparation:
    """From an image to a model's input. The defaults are those of ImageNet's classifiers."""

    size: int = 224
    crop: float = 0.875
    """The share of the shorter side that the central square takes."""
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    deviation: Sequence[float] = (0.229, 0.224, 0.225)

    def read(self, path: Path) -> np.ndarray:
        """The image in a file as float32 `[size, size, 3]`."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path, formats=_FORMATS) as opened:
                image = _in_colour(ImageOps.exif_transpose(opened))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Error(f"Image '{path}' cannot be read: {error}. Remove or replace it.") from None
        shorter = int(self.size / self.crop)
        width, height = (side * shorter // min(image.size) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        across, down = image.width / width, image.height / height
        box = (left * across, top * down, (left + self.size) * across, (top + self.size) * down)
        inside = (*box[:2], min(box[2], image.width), min(box[3], image.height))
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC, inside))
        return np.asarray((pixels / 255 - self.mean) / self.deviation, np.float32)


def image_batches(
    folder: File,
    *,
    rows: int,
    size: int = 224,
    seed: int = 0,
    held_out: float = 0.0,
    evaluation: bool = False,
) -> Batches:
    """An endless Grain dataset of images as `inputs` and their classes as `targets`.

    Each folder in `folder` is a class, numbered in the order of the names. An image becomes its
    central square, float32 `[size, size, 3]`, normalised as for ImageNet. In a job of several
    processes the arrays are read on demand.

    Args:
        held_out: The share of the images to leave out, spread evenly over the classes.
        evaluation: Give the held-out images instead, once and in order.
    """
    preparation = Preparation(whole_number("size", size))
    return image_split(image_classes(folder), preparation, held_out).batches(rows, seed, evaluation)


def image_classes(folder: File) -> dict[str, list[Path]]:
    """The images of each class, in order."""
    inside = entries(Path(folder).expanduser())
    classes = {
        unicodedata.normalize("NFC", path.name): list(files_under(path, _ENDINGS))
        for path in inside
        if path.is_dir()
    }
    wanted = f"Give each class a folder, such as '{Path(folder, 'cats')}', with its images in it."
    if loose := [path.name for path in inside if path.suffix.lower() in _ENDINGS]:
        raise Error(f"The images {listing(loose)} in '{folder}' have no class. {wanted}")
    if len(classes) < 2:
        raise Error(f"'{folder}' needs two or more classes, and has {len(classes)}. {wanted}")
    if {name.lower() for name in classes} <= _SPLITS:
        raise Error(
            f"The folders {listing(list(classes))} in '{folder}' look like parts of a data set, "
            "not classes. Give the folder of the part to train on."
        )
    if empty := [name for name, images in classes.items() if not images]:
        raise Error(f"{listing(empty)} in '{folder}' hold no images. Add some, or move them out.")
    return classes


def image_split(classes: dict[str, list[Path]], preparation: Preparation, share: float) -> Split:
    """The images to train on, and those that are held out."""
    if importlib.util.find_spec("PIL") is None:
        raise Error("Images need an extra. Install it with: pip install 'meshwright[images]'")
    paths = [path for images in classes.values() for path in images]
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), [*map(len, classes.values())])
    count = held_count(check_share(share), len(paths))
    if count == len(paths):
        raise Error(f"The held-out share {share} takes all {count} images. Give a smaller one.")
    held = (2 * np.arange(count) + 1) * len(paths) // (2 * max(count, 1))
    names = digest([json.dumps(list(classes)).encode()])
    contents = digest([labels.astype("<i4").tobytes(), *_samples(paths)])
    identity = {
        "the classes": f"{listing([name[:40] for name in classes], 10)}, digest {names}",
        "the images": f"{len(paths):,} files, digest {contents}",
        "the images' preparation": str(preparation),
        "the held-out share": f"{count:,} images",
    }

    def examples(chosen: np.ndarray) -> Examples:
        def read(numbers: np.ndarray) -> np.ndarray:
            with concurrent.futures.ThreadPoolExecutor() as threads:
                return np.stack(
                    [*threads.map(preparation.read, (paths[i] for i in chosen[numbers]))]
                )

        inputs = Column(read, (preparation.size, preparation.size, 3), np.float32)
        targets = Column(lambda numbers: labels[chosen[numbers]], (), np.int32)
        return Examples(len(chosen), {"inputs": inputs, "targets": targets}, identity)

    return Split(examples(np.delete(np.arange(len(paths)), held)), examples(held))


def _samples(paths: Sequence[Path]) -> Iterator[bytes]:
    """What tells these files from others, cheaply: every size, and both ends of some of them."""
    sizes = np.zeros(len(paths), "<i8")
    every = -(-len(paths) // _SAMPLED_FILES)
    for number, path in enumerate(paths):
        try:
            sizes[number] = size = path.stat().st_size
            if number % every == 0:
                with path.open("rb") as file:
                    yield file.read(_SAMPLED_BYTES)
                    file.seek(max(size - _SAMPLED_BYTES, _SAMPLED_BYTES))
                    yield file.read()
        except OSError as error:
            raise unreadable(path, error) from None
    yield sizes.tobytes()


def _in_colour(image: Any) -> Any:
    """An image in RGB, as a viewer shows it on a white page."""
    from PIL import Image

    if image.mode.startswith("I"):  # Converting would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
