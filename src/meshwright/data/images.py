"""A folder of images, with a folder in it for each class, as batches."""

import concurrent.futures
import dataclasses
import importlib.util
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from meshwright.data.documents import File
from meshwright.data.folders import Skipped, entries, files_under, skipped_lines, unreadable
from meshwright.data.order import Batches, Column, Examples, Split, check_share, digest, held_count
from meshwright.data.preparation import Preparation, central_square
from meshwright.distributed import watchdog
from meshwright.errors import Error, listing
from meshwright.limits import LARGEST_IMAGE, MOST_ROWS, within
from meshwright.storage import mirror
from meshwright.storage.places import locate

_ENDINGS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"}
_ENDINGS |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
# Images too, so that to skip them would be to train on a part of the data.
_UNREAD = {".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".psd", ".svg", ".tga", ".exr", ".dcm"}
_UNREAD |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
_SPLIT = re.compile(
    r"(.*[-_ .])?(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?|hold[-_ ]?out)"
    r"([-_ .]?(set|data|split|images|imgs|\d+))?|(fold|split)[-_ ]?\d+",
    re.IGNORECASE,
)
_SAMPLED_FILES, _SAMPLED_BYTES = 256, 2**15


@dataclasses.dataclass(frozen=True)
class ImageFolder:
    """The images of each class, in order, and the other files."""

    classes: dict[str, list[Path]]
    skipped: Skipped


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
    within("rows", rows, MOST_ROWS)
    preparation = central_square(within("size", size, LARGEST_IMAGE))
    return image_split(image_folder(folder), preparation, held_out).batches(rows, seed, evaluation)


@watchdog.excused()
def image_folder(folder: File) -> ImageFolder:
    """What a folder of classes holds, once it is known to be one."""
    inside = entries(mirror.local(locate(folder)))
    found = {path: list(files_under(path)) for path, is_folder in inside if is_folder}
    images = {path: [x for x in files if _is_image(x)] for path, files in found.items()}
    wanted = (
        f"Give each class a folder, such as '{locate(folder) / 'cats'}', with its images in it."
    )
    loose = [path for path, is_folder in inside if not is_folder]
    if names := [path.name for path in loose if path.suffix.lower() in _ENDINGS | _UNREAD]:
        raise Error(f"The images {listing(names)} in '{folder}' have no class. {wanted}")
    _refuse_splits(folder, images)
    if len(images) < 2:
        raise Error(f"'{folder}' needs two or more classes, and has {len(images)}. {wanted}")
    others = [path for files in found.values() for path in files if not _is_image(path)]
    if unread := [path for path in others if path.suffix.lower() in _UNREAD]:
        # A camera keeps its raw file beside the JPEG, and a converter its input.
        twins = {path.with_suffix("") for files in images.values() for path in files}
        if alone := [str(path) for path in unread if path.with_suffix("") not in twins]:
            raise Error(
                f"The images {listing(alone, 3)} are in a format that is not read. "
                "Convert them to JPEG or PNG, or move them out."
            )
    if empty := [path.name for path, files in images.items() if not files]:
        raise Error(f"{listing(empty)} in '{folder}' hold no images. Add some, or move them out.")
    return ImageFolder(
        {unicodedata.normalize("NFC", path.name): files for path, files in images.items()},
        dict.fromkeys(loose + others, "another format"),
    )


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS


def _refuse_splits(folder: File, images: dict[Path, list[Path]]) -> None:
    """A class may be named `train` too, so one such name alone shows nothing."""
    named = [path for path in images if _SPLIT.fullmatch(path.name)]
    if not named:
        return
    below = {
        path: {x.parts[len(path.parts)] for x in files if x.parent != path}
        for path, files in images.items()
    }
    nested = [path for path in named if len(below[path]) > 1]
    shared = any(below[a] & below[b] for a in nested for b in images if a != b)
    most = 2 * len(named) >= len(images)
    if len(named) == len(images) or (nested and len(named) > 1) or (shared and most):
        best = min(nested or named, key=lambda path: "train" not in path.name.lower())
        raise Error(
            f"The folders {listing([path.name for path in images])} in '{folder}' look like parts "
            f"of a data set, not classes. Give the folder of the part to train on: '{best}'."
        )


def image_split(folder: ImageFolder, preparation: Preparation, share: float) -> Split:
    """The images to train on, and those that are held out."""
    if importlib.util.find_spec("PIL") is None:
        raise Error("Images need an extra. Install it with: pip install 'meshwright[images]'")
    classes = folder.classes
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

        inputs = Column(read, (*preparation.shape, 3), np.float32)
        targets = Column(lambda numbers: labels[chosen[numbers]], (), np.int32)
        return Examples(len(chosen), {"inputs": inputs, "targets": targets}, identity)

    notes = [f"Read: {len(classes):,} classes, {listing(list(classes), 10)}"]
    notes += skipped_lines(folder.skipped)
    return Split(examples(np.delete(np.arange(len(paths)), held)), examples(held), notes)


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
