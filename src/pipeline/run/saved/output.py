"""Writes predictions to a file, whole or not at all."""

import glob
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.csv

from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.files import as_spreadsheet_text, replacing

Tables = Iterator[pa.Table]


def is_present(source: Path) -> bool:
    """Returns whether the path exists, or is a pattern that matches the parts of a table."""
    return source.exists() or bool(glob.glob(str(source), recursive=True))  # noqa: PTH207


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"-o: end '{path}' with one of {', '.join(_WRITERS)}, to pick its format.")
    if path.is_dir():
        raise UserError(f"-o: '{path}' is a folder. Name a file.")


def write_predictions(path: Path, tables: Tables) -> None:
    first = next(tables)  # Most bad input shows here, before a folder is made.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as unfinished, unfinished.open("wb") as file:
            _WRITERS[path.suffix.lower()](file, chain([first], tables))
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise UserError(f"-o: cannot write '{path}': {error.strerror}.") from error


def _write_delimited(delimiter: str, file: IO[bytes], tables: Tables) -> None:
    escaped = set()
    for number, table in enumerate(tables):
        has_classes = any(name.startswith("probability_") for name in table.column_names)
        columns = {}
        for name, cells in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
                raise UserError(f"--keep: '{name}' holds lists or bytes. Write a .parquet file.")
            # Arrow would write the label 1.0 as 1 and True as true, unlike the header.
            is_label = has_classes and name == "prediction" and not pa.types.is_integer(cells.type)
            if is_label or "string" in str(cells.type):
                coded = cells.combine_chunks().dictionary_encode()
                texts = list(map(str, coded.dictionary.to_pylist()))
                safe = list(map(as_spreadsheet_text, texts))
                if safe != texts:
                    escaped.add(name)
                cells = pa.array(safe, pa.string()).take(coded.indices)
            columns[as_spreadsheet_text(name)] = cells
        options = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.table(columns), file, options)
    for name in sorted(escaped):
        warn(
            f"cells of '{name}' that a spreadsheet would run as a formula got a leading "
            "apostrophe. A .parquet or .jsonl file keeps them as they are."
        )


def _write_parquet(file: IO[bytes], tables: Tables) -> None:
    import pyarrow.parquet

    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=["prediction"]) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_json_lines(file: IO[bytes], tables: Tables) -> None:
    for table in filter(len, tables):
        options = {"lines": True, "force_ascii": False, "double_precision": 15}
        frame = table.to_pandas(integer_object_nulls=True)  # As floats, long IDs lose digits.
        file.write(frame.to_json(orient="records", date_format="iso", **options).encode())


_WRITERS: dict[str, Callable[[IO[bytes], Tables], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
}
