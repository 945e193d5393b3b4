"""Lists a folder per class, and picks the size that its images are brought to."""

import hashlib
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pipeline.console import short_path
from pipeline.data.arrays.load import ArrayRows
from pipeline.data.images.read import FORMATS, is_image, read_header, visible_files
from pipeline.data.images.specs import Images
from pipeline.errors import UserError

DEFAULT_LONGEST_SIDE = 64
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def list_classes(folder: str, key: str, notes: list[str]) -> ArrayRows:
    """The paths as `x` and their classes as `y`. Adds what it skipped to `notes`."""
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


def choose_shape(spec: Images, paths: Sequence[Path]) -> tuple[int, int, int]:
    """Channels, height and width: as the spec says, and otherwise as the images are."""
    size = asked_size(spec)
    if size and spec.channels:
        return spec.channels, *size
    channels, heights, widths = zip(*map(read_header, paths), strict=True)
    if size is None:
        height, width = statistics.median_low(heights), statistics.median_low(widths)
        scale = min(1, DEFAULT_LONGEST_SIDE / max(height, width))
        size = max(1, round(height * scale)), max(1, round(width * scale))
    return spec.channels or max(channels), *size


def asked_size(spec: Images) -> tuple[int, int] | None:
    return (spec.size, spec.size) if isinstance(spec.size, int) else spec.size


def content_digests(paths: Iterable[Path]) -> list[bytes]:
    return [hashlib.sha256(path.read_bytes()).digest() for path in paths]
