"""Lists a folder per class, and decodes images to [rows, channels, height, width].

`Schema.preprocessing["bits"]` is the model's depth. At 8, pixels are uint8. At 16, they are the
file's own values as float32. A run that was stored without the key reduces every image to 8 bits.
"""

import hashlib
import os
import re
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pipeline.components.data.arrays.load import ArrayRows
from pipeline.components.data.images.specs import Images
from pipeline.core.console import short_path
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import ImagePreprocessing, Schema

Pixels = NDArray[np.uint8 | np.float32]
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
_QUARTER_TURNS = (5, 6, 7, 8)
_COMPARED_SIZE = (128, 128)
DEFAULT_LONGEST_SIDE = 64
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_DEEP_WHITE = 65_535
# A 16-bit image that stays below this value in 8 bits has used at most 12 of its bits.
_DIM = 17


class Header(NamedTuple):
    """What a file says of its upright image."""

    channels: int
    height: int
    width: int
    bits: int


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def visible_files(folder: Path) -> list[Path]:
    """Lists every file below the folder that is not hidden, in the same order on any system."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        here = Path(parent)
        if here.is_symlink() and here.parent.resolve().is_relative_to(here.resolve()):
            raise UserError(f"The link '{parent}' leads to a folder that holds it. Remove it.")
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        files += [Path(parent, name) for name in sorted(names) if not _is_hidden(name)]
    return files


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"Cannot list the folder '{error.filename}': {error.strerror}.") from error


def is_deep(schema: Schema) -> bool:
    return schema.preprocessing.get("bits") == 16


def pixel_type(schema: Schema) -> np.dtype[Any]:
    return np.dtype(np.float32 if is_deep(schema) else np.uint8)


def read_images(paths: Sequence[Path | str], schema: Schema) -> Pixels:
    rows = np.empty((len(paths), *schema.input_shape), pixel_type(schema))

    def fill(index: int) -> None:
        rows[index] = _read(Path(paths[index]), schema)

    _map_in_threads(fill, range(len(paths)))
    return rows


def pixel_digests(paths: Sequence[Path]) -> list[bytes]:
    """Hashes each file's pixels, so that names, formats and metadata make no difference."""

    def digest(path: Path) -> bytes:
        with _opened(path) as stored:
            stored.draft(None, _COMPARED_SIZE)  # A large JPEG is decoded smaller, to save time.
            image = ImageOps.exif_transpose(stored)
            image = _deep(image) if _is_deep_grey(image) else _opaque(image).convert("RGB")
        return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()

    return _map_in_threads(digest, paths)


def _map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Gives each thread one slice of the items. Pillow decodes outside the interpreter lock."""
    threads = max(1, min(torch.get_num_threads(), len(items)))
    bounds = np.linspace(0, len(items), threads + 1).astype(int)
    with _quiet(), ThreadPoolExecutor(threads) as pool:
        shares = pool.map(lambda a, b: list(map(function, items[a:b])), bounds, bounds[1:])
        return [each for share in shares for each in share]


def read_header(path: Path) -> Header:
    with _quiet(), _opened(path) as image:
        width, height = image.size[::-1] if _lies_sideways(image) else image.size
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
        return Header(channels, height, width, 16 if _is_deep_grey(image) else 8)


def _read(path: Path, schema: Schema) -> Pixels:
    channels, height, width = schema.input_shape
    asked = schema.preprocessing.get("model")
    with _opened(path) as stored:
        # A JPEG can be decoded at a half, a quarter or an eighth of its size, in far less time.
        if asked is None:
            stored.draft(None, (2 * max(height, width),) * 2)
        image = _at_the_models_depth(stored, schema)
    match schema.preprocessing.get("resize", "crop"):
        case _ if asked:
            image = ImagePreprocessing(**asked).resize_and_crop(image)
        case "crop":
            image = ImageOps.fit(image, (width, height))
        case "pad":
            scale = min(width / image.width, height / image.height)
            inner = image.resize([max(1, round(side * scale)) for side in image.size])
            image = Image.new(image.mode, (width, height))
            image.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        case _:
            image = image.resize((width, height))
    planes = np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
    return np.broadcast_to(planes, (channels, height, width))


def _at_the_models_depth(stored: Image.Image, schema: Schema) -> Image.Image:
    """Returns the upright image, and refuses one whose values would mean something else."""
    has_16_bits = _is_deep_grey(stored) or _is_deep_colour(stored)
    image = ImageOps.exif_transpose(stored)
    if is_deep(schema):
        if not _is_deep_grey(image):
            raise ValueError("the model takes 16-bit grey images, and this is not one")
        return _deep(image)
    image = _opaque(image).convert("L" if schema.input_shape[0] == 1 else "RGB")
    if has_16_bits and "bits" in schema.preprocessing and np.asarray(image).max() < _DIM:
        raise ValueError(
            "it uses only the low part of its 16 bits, so it would be black in the 8 bits that "
            "this model takes. A model takes 16 bits only if every training image is 16-bit grey"
        )
    return image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _is_deep_colour(stored: Image.Image) -> bool:
    """Pillow reads only the high byte of such a file. Its tiles show that until it is decoded."""
    return any(re.search(r";16[BLN]", str(tile[3])) for tile in getattr(stored, "tile", ()))


def _deep(image: Image.Image) -> Image.Image:
    """Converts deep grey to floats on white, which Pillow resizes without rounding."""
    pixels = np.asarray(image).astype(np.float32)
    pixels[pixels == image.info.get("transparency")] = _DEEP_WHITE
    return Image.fromarray(pixels)


def _opaque(image: Image.Image) -> Image.Image:
    """Converts to 8 bits a channel on white. Pillow's `convert` would clip, and ignore alpha."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed range")
    if _is_deep_grey(image):
        grey = np.asarray(_deep(image)) / (_DEEP_WHITE / 255)
        return Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _lies_sideways(image: Image.Image) -> bool:
    # Pillow reports a TIFF's size as upright already.
    turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return turned and image.format != "TIFF"


def _quiet() -> warnings.catch_warnings:
    """Hides Pillow's warnings of damaged metadata and large images, which it reads all the same."""
    return warnings.catch_warnings(action="ignore")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is not in a known image format" if unknown else str(error).rstrip(".")
        raise UserError(
            f"Cannot read the image '{short_path(path)}': {cause}. Replace or remove it."
        ) from error


def list_classes(folder: str, key: str, notes: list[str]) -> ArrayRows:
    """Returns the paths as `x` and their classes as `y`. Adds what it skipped to `notes`."""
    root = Path(folder)
    if not root.is_dir():
        raise UserError(f"{key}: '{folder}' is not a folder. Name one with a folder per class.")
    paths: list[Path] = []
    skipped: list[Path] = []
    for path in visible_files(root):
        (paths if is_image(path) and path.parent != root else skipped).append(path)
    if not paths:
        raise UserError(
            f"{key}: '{folder}' has no images in class folders. Arrange them as "
            f"{root / 'LABEL' / 'FILE'}, in one of these formats: {', '.join(FORMATS)}."
        )
    labels = [path.parts[len(root.parts)] for path in paths]
    # Where the images lie directly in it, `train` may be a class of vehicles.
    nested = {
        label for label, path in zip(labels, paths, strict=True) if path.parent.parent != root
    }
    if splits := sorted(name for name in nested if name.lower() in _SPLIT_NAMES):
        raise UserError(
            f"{key}: '{folder}' holds splits ({', '.join(splits)}), not classes. "
            "Give each its own key: data.path, data.validation and data.test."
        )
    if skipped:
        notes.append(
            f"Skipped {len(skipped):,} file(s) that are not images in a class folder, "
            f"such as {short_path(skipped[0])}."
        )
    return ArrayRows(np.array(paths), np.array(labels), None)


def choose_shape(spec: Images, headers: Sequence[Header]) -> tuple[int, int, int]:
    """Returns the channels, height and width that the spec sets, or else those of the images."""
    size = asked_size(spec)
    channels, heights, widths, _ = zip(*headers, strict=True)
    if size is None:
        height, width = statistics.median_low(heights), statistics.median_low(widths)
        scale = min(1, DEFAULT_LONGEST_SIDE / max(height, width))
        size = max(1, round(height * scale)), max(1, round(width * scale))
    return spec.channels or max(channels), *size


def asked_size(spec: Images) -> tuple[int, int] | None:
    return (spec.size, spec.size) if isinstance(spec.size, int) else spec.size
