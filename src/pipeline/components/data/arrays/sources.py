"""Where arrays come from: .npz files to train on, rows to predict on, and generated problems."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.data import Schema

Examples = tuple[NDArray[Any], NDArray[Any]]
GENERATED_CLASSES = 10
DIGITS_FILE = "sklearn/datasets/data/digits.csv.gz"
ROLES = {
    "x": ("x", "inputs", "features", "data", "images", "arr_0"),
    "y": ("y", "targets", "target", "labels", "arr_1"),
}
_SPLITS = {"": ("", "train"), "_validation": ("validation", "valid", "val"), "_test": ("test",)}


def read_digits() -> Examples:
    """Returns scikit-learn's digits from its file, since importing it takes seconds."""
    file = Path(str(distribution("scikit-learn").locate_file(DIGITS_FILE)))
    if not file.is_file():  # A later release may keep it elsewhere.
        from sklearn.datasets import load_digits

        digits = load_digits()
        return digits.images, digits.target
    table = np.loadtxt(file, delimiter=",")
    return table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(int)


def read_npz(
    path: str, target: str | None = None, weight: str | None = None
) -> dict[str, NDArray[Any]]:
    """Returns the file's arrays as `x`, `y`, `weight`, `x_test` and so on, whatever their names."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:  # noqa: PTH123
            stored = {name.lower(): archive[name] for name in archive}
    except FileNotFoundError:
        raise UserError(f"There is no file '{path}'.") from None
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read '{path}': {error}. "
            "Save arrays of numbers or strings with numpy.savez(path, x=..., y=...)."
        ) from error
    roles: dict[str, tuple[str, ...]] = dict(ROLES)
    roles |= {role: (name.lower(),) for role, name in [("y", target), ("weight", weight)] if name}
    arrays = {}
    for role, names in roles.items():
        for suffix, words in _SPLITS.items():
            spellings = [f"{n}_{w}".strip("_") for n in names for w in words]
            spellings += [f"{w}_{n}" for n in names for w in words]
            found = [name for name in spellings if name in stored]
            if found:
                arrays[role + suffix] = stored[found[0]]
        if role not in arrays:
            option = " data.target names another." if role == "y" else ""
            hint = suggest(names[0], stored)
            raise UserError(f"'{path}' has no array '{names[0]}'. {hint}{option}")
    return arrays


def read_arrays(source: Any, schema: Schema, size: int) -> Iterator[NDArray[Any]]:
    """Yields checked chunks of the rows to predict on, from memory or from a file."""
    is_path = isinstance(source, Path)
    return _checked(_array_file(source, size) if is_path else _array(source, schema, size), schema)


def _array(source: Any, schema: Schema, size: int) -> Iterator[NDArray[Any]]:
    try:
        values = np.atleast_1d(np.asarray(source))
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot read the rows as one array: {error}") from error
    if len(values) and not _fits(values.shape[1:], schema) and _fits(values.shape, schema):
        values = values[None]
    return (values[first : first + size] for first in range(0, len(values), size))


def _array_file(path: Path, size: int) -> Iterator[NDArray[Any]]:
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if path.suffix.lower() == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(_member(archive, path)))
            yield from _npy_rows(file, size)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read '{path}': {error}. Save it with numpy.save.") from error


def _member(archive: zipfile.ZipFile, path: Path) -> str:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    if found := [name for name in members if name in ROLES["x"] or len(members) == 1]:
        return members[found[0]]
    raise UserError(f"'{path}' holds {', '.join(members)}. Save the rows to predict on as `x`.")


def _npy_rows(file: IO[bytes], size: int) -> Iterator[NDArray[Any]]:
    """Reads an .npy stream in chunks, since NumPy's loading and mapping both grow in memory."""
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if by_column or dtype.hasobject or not shape:
        file.seek(0)
        yield np.atleast_1d(npy.read_array(file, allow_pickle=False))
        return
    for first in range(0, shape[0], size):
        part = (min(size, shape[0] - first), *shape[1:])
        yield np.frombuffer(file.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)


def _fits(shape: tuple[int, ...], schema: Schema) -> bool:
    """Returns whether a row's shape is the model's, allowing for flat rows and axes of size one."""
    given, wanted = ([size for size in sizes if size != 1] for sizes in (shape, schema.input_shape))
    return given in (wanted, [math.prod(wanted)])


def _checked(parts: Iterable[NDArray[Any]], schema: Schema) -> Iterator[NDArray[Any]]:
    passed = 0
    for values in parts:
        if values.dtype.kind not in ("iu" if schema.input_dtype == "int64" else "biuf"):
            raise UserError(f"The model takes {schema.input_dtype} numbers, not {values.dtype}.")
        if not _fits(values.shape[1:], schema):
            raise UserError(
                f"The rows have shape {list(values.shape[1:])}, "
                f"but the model takes {list(schema.input_shape)}."
            )
        if not np.isfinite(values).all():
            row = passed + np.argwhere(~np.isfinite(values))[0, 0]
            raise UserError(f"Row {row} has NaN or infinity. Fill the gaps first.")
        passed += len(values)
        yield values.reshape(len(values), *schema.input_shape)


def _clusters(rows: int) -> Examples:
    """Draws six Gaussian clusters for each class, and applies an ill-conditioned linear map."""
    random, features = np.random.RandomState(0), 32
    centres = 0.8 * random.randn(6 * GENERATED_CLASSES, features)
    mixing = np.geomspace(1, 0.05, features)[:, None] * random.randn(features, features)
    cluster = random.randint(len(centres), size=rows)
    return (centres[cluster] + random.randn(rows, features)) @ mixing, cluster % GENERATED_CLASSES


def _friedman(rows: int) -> Examples:
    """Draws the problem of Friedman 1991: five of ten features count, and the noise has std 1."""
    random = np.random.RandomState(0)
    x = random.rand(rows, 10)
    a, b, c, d, e = x.T[:5]
    return x, 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + random.randn(rows)


def _patterns(rows: int) -> Examples:
    """Draws noisy images, each with its class's 5x5 pattern at a random place."""
    random, side, size = np.random.RandomState(0), 12, 5
    shapes = random.choice([-1.0, 1.0], (GENERATED_CLASSES, size, size))
    labels = random.randint(GENERATED_CLASSES, size=rows)
    images = 0.7 * random.randn(rows, side, side)
    top, left = random.randint(side - size + 1, size=(2, rows, 1, 1))
    down, across = np.ogrid[:size, :size]
    images[np.arange(rows)[:, None, None], top + down, left + across] += shapes[labels]
    return images[:, None], labels


# These use RandomState, whose numbers NumPy keeps the same from release to release.
PROBLEMS = {"clusters": _clusters, "friedman": _friedman, "patterns": _patterns}
