"""Opens a table file by its suffix."""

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
OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".zip", ".xz", ".feather", ".npy", ".npz", ".pkl"}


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
    if path.is_dir():
        raise UserError(f"'{path}' is a folder. Give one CSV, TSV, Parquet or JSON Lines file.")
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*.*")]
        hint = suggest(str(path), nearby) if nearby else "Check the path."
        raise UserError(f"There is no file '{path}'. {hint}")
    suffix = (
        Path(path.stem) if path.suffix.lower() in formats.COMPRESSIONS else path
    ).suffix.lower()
    if suffix in OTHER_FORMATS:
        raise UserError(f"'{path}' is a {suffix} file. Save it as CSV, Parquet or JSON Lines.")
    file = FORMATS.get(suffix, formats.DelimitedFile)(path, notation)
    with file.explaining():
        file.read_header(expected, skip_rows, like_training)
    return file
