"""Writes predictions to a file, whole or not at all."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.csv

from pipeline.errors import UserError
from pipeline.record.files import replacing

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_SIGN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?|[=+\-@]")

Tables = Iterator[pa.Table]


def check_output(path: Path, source: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"-o: end '{path}' with one of {', '.join(_WRITERS)}, to pick its format.")
    if path.is_dir():
        raise UserError(f"-o: '{path}' is a folder. Name a file.")
    if path.exists() and source.exists() and path.samefile(source):
        raise UserError(f"-o: '{path}' is the input. Name another file.")


def write_predictions(path: Path, tables: Tables) -> None:
    first = next(tables)  # Most bad input shows here, before a folder is made.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as unfinished, unfinished.open("wb") as file:
            _WRITERS[path.suffix.lower()](file, chain([first], tables))
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise UserError(f"-o: cannot write '{path}': {error.strerror}.") from error


def as_spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER_OR_SIGN.fullmatch(text) else text


def _write_delimited(delimiter: str, file: IO[bytes], tables: Tables) -> None:
    # No header can be a formula: a label in one follows `probability_`.
    for number, table in enumerate(tables):
        has_classes = any(name.startswith("probability_") for name in table.column_names)
        for place, field in enumerate(table.schema):
            if pa.types.is_string(field.type) or (has_classes and field.name == "prediction"):
                table = table.set_column(place, field.name, _spelled(table.column(place)))
        options = pyarrow.csv.WriteOptions(include_header=number == 0, delimiter=delimiter)
        pyarrow.csv.write_csv(table, file, options)


def _spelled(cells: pa.ChunkedArray) -> pa.Array:
    """Labels as the header spells them; Arrow would write 1.0 as 1 and True as true."""
    if pa.types.is_integer(cells.type):
        return cells
    coded = cells.combine_chunks().dictionary_encode()
    texts = [as_spreadsheet_text(str(cell)) for cell in coded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(coded.indices)


def _write_parquet(file: IO[bytes], tables: Tables) -> None:
    import pyarrow.parquet

    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=["prediction"]) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_json_lines(file: IO[bytes], tables: Tables) -> None:
    for table in filter(len, tables):
        options = {"lines": True, "force_ascii": False, "double_precision": 15}
        file.write(table.to_pandas().to_json(orient="records", **options).encode())


_WRITERS: dict[str, Callable[[IO[bytes], Tables], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
}
