"""The `array` form, which reads arrays to predict on from memory or a file, and checks them."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.components.data.arrays.specs import ROLES, Arrays
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataSpec, Schema
from pipeline.core.plugin.form import Chunk, Form
from pipeline.core.plugin.hooks import hookimpl


def is_array(source: Any) -> bool:
    """Returns whether the source is an array or an array file, and not other files or texts."""
    if isinstance(source, Path):
        return source.suffix.lower() in (".npy", ".npz")
    is_list = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    return not (is_list and all(isinstance(item, str | bytes | os.PathLike) for item in source))


class ArrayForm(Form):
    """A row is an array of one shape."""

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:

        if isinstance(source, Path) and not is_array(source):
            raise UserError(f"This run takes arrays, so save '{source}' as an .npy or .npz file.")
        is_file = isinstance(source, Path)
        parts = _array_file(source, size) if is_file else _array(source, self.schema, size)
        return map(Chunk, _checked(parts, self.schema))

    def blank(self) -> Chunk:
        return Chunk(np.zeros((1, *self.schema.input_shape), self.schema.input_dtype))

    def count_rows(self, path: Path) -> int | None:
        return len(np.load(path, mmap_mode="r")) if path.suffix.lower() == ".npy" else None

    def fallback_data(self) -> DataSpec | None:
        return Arrays(path="")

    def encode(self, rows: Any) -> NDArray[Any]:
        return np.asarray(rows, self.schema.input_dtype)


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


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"array": ArrayForm}
