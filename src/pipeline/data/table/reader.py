"""Opens a table file by its suffix."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from pipeline.data.table import formats
from pipeline.data.table.columns import Notation, Preprocessing
from pipeline.data.table.encode import typed_columns
from pipeline.errors import UserError, suggest
from pipeline.plugin.schema import Schema

FORMATS: dict[str, type[formats.TableFile]] = {
    **dict.fromkeys((".parquet", ".pq"), formats.ParquetFile),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), formats.JsonLinesFile),
}
OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".xz", ".feather", ".npy", ".npz", ".pkl"}


def read_for_prediction(path: str | Path, schema: Schema) -> Iterator[pa.Table]:
    """Every row in order, in chunks of the columns that the model reads, ready for `encode`."""
    preprocessing = Preprocessing.of(schema)
    names = [column.name for column in preprocessing.columns]
    file = open_table(path, names, preprocessing.notation, like_training=True)
    with file.explaining():
        for rows in file.chunks(names):
            yield typed_columns(rows, preprocessing.columns, file.notation)


def open_table(
    path: str | Path,
    expected: Sequence[str],
    notation: Notation,
    skip_rows: int | None = None,
    *,
    like_training: bool = False,
) -> formats.TableFile:
    """With `like_training`, `notation` is another file's, and gives way to what this one shows."""
    path = Path(path)
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*.*")]
        hint = suggest(str(path), nearby) if nearby else "Check the path."
        raise UserError(f"There is no file '{path}'. {hint}")
    if not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise UserError(f"'{path}' is {what}. Give one CSV, TSV, Parquet or JSON Lines file.")
    member = _only_member(path) if path.suffix.lower() == ".zip" else None
    inner = member or (path.stem if path.suffix.lower() in formats.COMPRESSIONS else path.name)
    suffix = Path(inner).suffix.lower()
    if FORMATS.get(suffix) is formats.ParquetFile and member:
        raise UserError(f"'{path}' holds a Parquet file. Unpack it first.")
    if suffix in OTHER_FORMATS:
        raise UserError(f"'{path}' is a {suffix} file. Save it as CSV, Parquet or JSON Lines.")
    file = FORMATS.get(suffix, formats.DelimitedFile)(path, notation, member)
    with file.explaining():
        file.read_header(expected, skip_rows, like_training)
    return file


def _only_member(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [item for item in archive.infolist() if not item.is_dir()]
            # macOS adds hidden files of its own.
            names = [item.filename for item in files if Path(item.filename).name[0] != "."]
            if len(names) == 1:
                archive.open(names[0]).close()  # Fails on a password or an unknown compression.
                return names[0]
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise UserError(f"Cannot read '{path}': {error}.") from error
    raise UserError(f"'{path}' holds {len(names)} files. Unpack it, and give the one to read.")
