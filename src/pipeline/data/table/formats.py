"""The file formats, each read in chunks of Arrow columns. The cells of a text file stay text."""

import csv
import io
import itertools
import json
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from pipeline.data.table.cells import BadCell
from pipeline.data.table.columns import Notation
from pipeline.data.table.encode import find_columns, name_key
from pipeline.data.table.layout import DELIMITERS, find_decimal, find_layout
from pipeline.errors import UserError

MAX_COLUMNS = 10_000
CHUNK_CELLS = 2**18
HEAD_CHARACTERS = 2**20
JSON_KEY_ROWS = 10_000
# Real text may have a line or two that look like rows, but hardly this much.
SWALLOWED_DELIMITERS = 12
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class TableFile(ABC):
    """Holds no open handle, so it can cross a fork."""

    def __init__(self, path: Path, notation: Notation, member: str | None) -> None:
        """`member` is the table's name inside a zip file."""
        self.path, self.notation, self.member = path, notation, member
        self.raw_names: list[str] = []
        self._spellings: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        names = (unicodedata.normalize("NFC", name).strip() for name in self.raw_names)
        return [self._spellings.get(name, name) for name in names]

    def accept_spellings(self, typed: Iterable[str | None]) -> None:
        """Lets `income` mean the column `Income`, where no other column comes as near."""
        by_key: dict[str, list[str]] = {}
        for name in self.names:
            by_key.setdefault(name_key(name), []).append(name)
        for name in filter(None, typed):
            if len(alike := by_key.get(name_key(name), [])) == 1:
                self._spellings[alike[0]] = name

    @property
    def chunk_rows(self) -> int:
        return max(1024, CHUNK_CELLS // len(self.raw_names))

    @abstractmethod
    def read_header(
        self, expected: Sequence[str], skip_rows: int | None, like_training: bool
    ) -> None:
        """Sets `raw_names`, and what the file shows of its notation."""

    @abstractmethod
    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        """These columns, in any number of rows at a time."""

    def chunks(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Chunks of a fixed size, so that no result depends on how the file was written."""
        positions = find_columns(names, self.names, f"'{self.path}'")
        held, size = None, self.chunk_rows
        for piece in self.pieces(positions):
            piece = piece.rename_columns(list(names))
            held = piece if held is None else pa.concat_tables([held, piece])
            while len(held) >= size:
                yield held[:size]
                held = held[size:]
        if held:
            yield held

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns what goes wrong in reading this file into a message that names the place."""
        try:
            yield
        except BadCell as error:
            raise UserError(f"'{self.path}'{self._row_of(error)}: {error}") from error
        except (UnicodeError, pa.ArrowException, csv.Error, zipfile.BadZipFile, OSError) as error:
            raise UserError(f"Cannot read '{self.path}': {self._cause(error)}") from error

    def _cause(self, error: Exception) -> str:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            return (
                f"it is not {self.notation.encoding} text. Save it as UTF-8, or train with "
                "data.encoding set to its encoding, such as cp1252 or utf-16."
            )
        if "field limit" in str(error):
            limit = csv.field_size_limit()
            return f"a quote is never closed, or a cell is over the limit of {limit:,} characters."
        return f"{str(error).splitlines()[0].rstrip('.')}."

    def _row_of(self, error: BadCell) -> str:
        passed = 0
        for rows in self.chunks([error.column]):
            text = pc.utf8_trim_whitespace(rows.column(0).cast(pa.string()))
            if (index := pc.index(text, error.cell).as_py()) >= 0:
                return f", data row {passed + index + 1}"
            passed += len(rows)
        return ""

    def _set_names(self, names: Iterable[str]) -> None:
        self.raw_names = list(names)
        if not any(self.names):
            raise UserError(f"'{self.path}' is empty. It needs column names, and rows.")
        if len(self.raw_names) > MAX_COLUMNS:
            raise UserError(
                f"'{self.path}' has {len(self.raw_names):,} columns, and the limit is "
                f"{MAX_COLUMNS:,}. Save wider data as an npz file, for data=arrays."
            )

    def _bytes(self) -> IO[bytes] | pa.NativeFile:
        if self.member:
            with zipfile.ZipFile(self.path) as archive:
                return archive.open(self.member)
        return pa.input_stream(str(self.path), COMPRESSIONS.get(self.path.suffix.lower()))

    def _text(self) -> io.TextIOWrapper:
        encoding = self.notation.encoding
        return io.TextIOWrapper(
            self._bytes(), "utf-8-sig" if encoding == "utf-8" else encoding, newline=""
        )

    def _from_cells(self, rows: Iterable[Sequence[str | None]]) -> Iterator[pa.Table]:
        rows = iter(rows)
        while part := list(itertools.islice(rows, self.chunk_rows)):
            columns = [pa.array(cells, pa.string()) for cells in zip(*part, strict=True)]
            yield pa.table(columns, names=[""] * len(columns))


class DelimitedFile(TableFile):
    def read_header(
        self, expected: Sequence[str], skip_rows: int | None, like_training: bool
    ) -> None:
        with self._text() as text:
            lines = text.readlines(HEAD_CHARACTERS)
        given = self.notation.delimiter or ""
        delimiters = given + DELIMITERS if like_training or not given else given
        self.layout = find_layout(lines, expected, delimiters, skip_rows)
        self._set_names(self.layout.names)
        delimiter, decimal = self.layout.delimiter, self.notation.decimal
        if like_training or not decimal:
            first = next(self.pieces(list(range(len(self.raw_names)))), None)
            inherited = decimal if delimiter == given else None
            # Where semicolons divide the cells, 1.234 is as likely to be a whole number.
            decimal = find_decimal(first) if first else None
            decimal = decimal or inherited or ("unclear" if delimiter == ";" else None)
        self.notation = self.notation.model_copy(
            update={"decimal": decimal, "delimiter": delimiter}
        )

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        """Arrow reads regular rows. The csv module is slower, but takes or explains the rest."""
        done = 0
        if self.notation.encoding == "utf-8" and not self.layout.spaced_quotes:
            with suppress(pa.ArrowInvalid):
                for batch in self._regular_rows(positions):
                    self._check_quotes(batch)
                    done += len(batch)
                    yield pa.table(batch)
                return
        rest = itertools.islice(self._rows(), done, None)
        for piece in self._from_cells([row[position] for position in positions] for row in rest):
            self._check_quotes(piece.to_batches()[0])
            yield piece

    def _check_quotes(self, rows: pa.RecordBatch) -> None:
        """Both readers let a stray quote take the rows below it into one cell."""
        gaps = len(self.raw_names) - 1
        for cells in rows.columns:
            if gaps and b"\n" in cells.buffers()[2].to_pybytes():
                for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
                    first, *below = cell.split("\n")
                    counts = {line.count(self.layout.delimiter) for line in below[:-1]}
                    if counts == {gaps} and gaps * (len(below) - 1) >= SWALLOWED_DELIMITERS:
                        raise UserError(
                            f"'{self.path}': the quote before {first.strip()[:60]!r} is not closed "
                            "on its line, and takes in the rows below. Close or remove it."
                        )

    def _regular_rows(self, positions: list[int]) -> Iterator[pa.RecordBatch]:
        names = [str(position) for position in range(len(self.raw_names))]
        reading = pyarrow.csv.ReadOptions(
            skip_rows=self.layout.lines_before_data, column_names=names, use_threads=False
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(names) > 1,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[position] for position in positions],
            # As nulls, the marks leave a number column quick to read. "None" may be a label.
            null_values=[mark for mark in self.notation.missing if mark != "None"],
            strings_can_be_null=True,
        )
        with pyarrow.csv.open_csv(self._bytes(), reading, parsing, converting) as batches:
            yield from batches

    def _rows(self) -> Iterator[list[str]]:
        width, above = len(self.raw_names), self.layout.lines_before_data
        with self._text() as text:
            lines = itertools.islice(text, above, None)
            rows = csv.reader(lines, delimiter=self.layout.delimiter, skipinitialspace=True)
            for row in rows:
                if len(row) >= width and not "".join(row[width:]).strip():
                    yield row[:width]
                elif "".join(row).strip():
                    raise UserError(
                        f"'{self.path}', line {above + rows.line_num}: the row has {len(row)} "
                        f"cells, but the header on line {above} has {width}. Correct the row, and "
                        f"quote cells that hold {self.layout.delimiter!r}. If the header or the "
                        "delimiter was mistaken, set data.skip_rows or data.delimiter."
                    )
                elif width == 1:
                    yield [""]


class JsonLinesFile(TableFile):
    """Arrow's own reader refuses a key whose values change type, as 1.5 and "n/a" do."""

    def read_header(
        self, expected: Sequence[str], skip_rows: int | None, like_training: bool
    ) -> None:
        records = itertools.islice(self._records(), JSON_KEY_ROWS)
        self._set_names(dict.fromkeys(key for record in records for key in record))
        if like_training:
            self.notation = self.notation.model_copy(update={"decimal": None})

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        keys = [self.raw_names[position] for position in positions]
        values = (map(record.get, keys) for record in self._records())
        return self._from_cells(
            [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in row]
            for row in values
        )

    def _records(self) -> Iterator[dict[str, Any]]:
        decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
        with self._text() as text:
            for number, line in enumerate(text, start=1):
                record = None
                with suppress(json.JSONDecodeError):
                    record = decoder.decode(line)
                if isinstance(record, dict):
                    yield record
                elif line.strip():
                    raise UserError(
                        f"'{self.path}', line {number}: this is not one JSON object. JSON Lines "
                        "has an object on each line, with no comma after it and no brackets around."
                    )


class ParquetFile(TableFile):
    def read_header(
        self, expected: Sequence[str], skip_rows: int | None, like_training: bool
    ) -> None:
        self._set_names(pyarrow.parquet.read_schema(self.path).names)

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        names = [self.raw_names[position] for position in positions]
        # Without these settings Arrow holds whole row groups, or the whole file, in memory.
        with pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**16) as file:
            for batch in file.iter_batches(self.chunk_rows, columns=names):
                yield pa.table([_plain(batch[name]) for name in names], names=names)


def _plain(cells: pa.Array) -> pa.Array:
    """Arrow's compute functions do not take its newer types."""
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    views = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return cells.cast(views[cells.type]) if cells.type in views else cells
