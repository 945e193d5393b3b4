"""Whatever a user gives to predict on, as chunks of raw rows."""

import itertools
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from pipeline.data.arrays.files import _ROLES
from pipeline.errors import UserError
from pipeline.plugin.schema import Schema

CHUNK_VALUES = 2**22


class Chunk(NamedTuple):
    rows: Any
    """An Arrow table or an array, as the run's sample is."""
    files: list[str] | None = None
    """Where each image came from."""
    lengths: NDArray[np.int64] | None = None
    """How much of each row is text; the rest is padding."""


def read_chunks(source: Any, schema: Schema) -> Iterator[Chunk]:
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not (source := Path(source).expanduser()).exists():
        hint = " To predict on text itself, give it in a list." if schema.form == "text" else ""
        raise UserError(f"There is no file '{source}'.{hint}")
    source = list(source) if isinstance(source, Iterator) else source
    size = max(1, CHUNK_VALUES // max(math.prod(schema.input_shape), schema.outputs, 64))
    if schema.form == "table":
        # A few columns may widen to thousands of inputs or classes.
        tables = _tables(source, schema)
        return (Chunk(t[first : first + size]) for t in tables for first in range(0, len(t), size))
    if is_path and source.suffix.lower() in (".npy", ".npz"):
        return _checked(_array_file(source, size), schema)
    if schema.form == "image" and (is_path or _holds_names(source)):
        return _images([source] if is_path else source, schema, size)
    if schema.form == "text" and (is_path or _holds_names(source)):
        return _texts(_lines(source) if is_path else source, schema, size)
    if is_path:
        raise UserError(f"This run takes arrays, so save '{source}' as an .npy or .npz file.")
    return _checked(_array(source, schema, size), schema)


def expected_rows(path: Path, schema: Schema) -> int | None:
    """A quick guess, for the progress bar."""
    suffix = path.suffix.lower()
    with suppress(OSError, ValueError, ZeroDivisionError):  # Reading it will say what is wrong.
        if schema.form == "image" and path.is_dir():
            return len(_image_files([path]))
        if suffix == ".parquet":
            return int(pyarrow.parquet.read_metadata(path).num_rows)
        if suffix == ".npy":
            return len(np.load(path, mmap_mode="r"))
        if suffix in (".csv", ".tsv", ".jsonl", ".txt") and path.is_file():
            with path.open("rb") as file:
                start = file.read(2**20)
            return start.count(b"\n") * path.stat().st_size // len(start)
    return None


def _holds_names(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    return is_list and all(isinstance(item, str | bytes | os.PathLike) for item in source)


def _tables(source: Any, schema: Schema) -> Iterable[pa.Table]:
    from pipeline.data.table.encode import find_columns, input_columns
    from pipeline.data.table.reader import read_for_prediction

    if isinstance(source, Path):
        return read_for_prediction(source, schema)
    if isinstance(source, pa.Table):
        return [source]
    frame, wanted = _frame(source), list(input_columns(schema))
    if frame.shape == (0, 0):
        return []
    places = find_columns(wanted, [str(name) for name in frame.columns], "the rows")
    return [pa.table([_column(frame.iloc[:, place]) for place in places], names=wanted)]


def _frame(source: Any) -> Any:
    import pandas as pd

    if hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.DataFrame | pd.Series):
        return pa.table(source).to_pandas()
    is_one_row = isinstance(source, pd.Series) or (
        isinstance(source, Mapping) and not any(map(pd.api.types.is_list_like, source.values()))
    )
    try:
        frame = pd.DataFrame([source] if is_one_row else source)
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read the rows as a table: {error}") from error
    if len(frame) and isinstance(frame.columns, pd.RangeIndex):
        raise UserError("This run takes named columns: give a DataFrame or a list of dicts.")
    return frame


def _column(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # Numbers mixed with text such as "?".
        return pa.array(cells.astype("string"))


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
    if found := [name for name in members if name in _ROLES["x"] or len(members) == 1]:
        return members[found[0]]
    raise UserError(f"'{path}' holds {', '.join(members)}. Save the rows to predict on as `x`.")


def _npy_rows(file: IO[bytes], size: int) -> Iterator[NDArray[Any]]:
    """numpy reads an archive's array only whole, and a mapped file grows in memory."""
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
    """A row may be flat, or lack axes of size one."""
    given, wanted = ([size for size in sizes if size != 1] for sizes in (shape, schema.input_shape))
    return given in (wanted, [math.prod(wanted)])


def _checked(parts: Iterable[NDArray[Any]], schema: Schema) -> Iterator[Chunk]:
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
        if schema.task == "next_token" and not 0 <= values.min() <= values.max() < schema.outputs:
            raise UserError(f"The model takes tokens from 0 to {schema.outputs - 1}.")
        passed += len(values)
        yield Chunk(values.reshape(len(values), *schema.input_shape))


def _image_files(paths: Iterable[Any]) -> list[str]:
    from pipeline.data.images.read import is_image, visible_files

    files = []
    for path in map(Path, paths):
        found = list(filter(is_image, visible_files(path))) if path.is_dir() else [path]
        if not found:
            raise UserError(f"There is no image in '{path}' or below it.")
        files += [str(file) for file in found]
    return files


def _images(paths: Iterable[Any], schema: Schema, size: int) -> Iterator[Chunk]:
    from pipeline.data.images.read import read_images

    files = _image_files(paths)
    for first in range(0, len(files), size):
        yield Chunk(read_images(files[first : first + size], schema), files[first : first + size])


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from (line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for line in file)
    except OSError as error:
        raise UserError(f"Cannot read '{path}': {error.strerror}.") from error


def _texts(texts: Iterable[str | bytes], schema: Schema, size: int) -> Iterator[Chunk]:
    """Each text's last bytes. The padding lies after them, where a causal model does not look."""
    (length,) = schema.input_shape
    ends = ((t.encode() if isinstance(t, str) else t)[-length:] or b"\n" for t in texts)
    while part := list(itertools.islice(ends, size)):
        padded = np.frombuffer(b"".join(text.ljust(length) for text in part), np.uint8)
        yield Chunk(padded.reshape(-1, length), lengths=np.array([len(text) for text in part]))
