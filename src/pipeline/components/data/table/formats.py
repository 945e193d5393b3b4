"""The base class of table files, and the readers of JSON, Parquet and workbooks."""

import csv
import io
import itertools
import json
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from pipeline.components.data.table.cells import BadCell, plain_type
from pipeline.components.data.table.columns import Notation
from pipeline.components.data.table.encode import describe_bad_cell, find_columns, name_key
from pipeline.components.data.table.layout import (
    HEADER_SEARCH_ROWS,
    Header,
    ReadOptions,
    TextRows,
    find_decimal,
    find_header,
)
from pipeline.core.errors import UserError, suggest

MAX_COLUMNS = 10_000
CHUNK_CELLS = 2**18
JSON_KEY_ROWS = 10_000
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON_FORMS = (
    "Save the rows as an array of objects, or as one object on each line. "
    'In pandas, that is to_json(orient="records").'
)


class TableFile(ABC):
    """A table in a file. It holds no open handle, so a forked process can use it."""

    def __init__(self, path: Path, notation: Notation, member: str | None) -> None:
        """`member` is the table's name inside a zip file."""
        self.path, self.notation, self.member = path, notation, member
        self.raw_names: list[str] = []
        self.summary_rows: dict[int, str] = {}
        """The closing rows of totals and the like, by number from 0. `chunks` leaves them out."""
        self._spellings: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        names = (unicodedata.normalize("NFC", name).strip() for name in self.raw_names)
        return [self._spellings.get(name, name) for name in names]

    @property
    def types(self) -> list[pa.DataType]:
        return [pa.string()] * len(self.raw_names)

    @property
    def parts(self) -> "list[TableFile]":
        return [self]

    def accept_spellings(self, typed: Iterable[str | None]) -> None:
        """Lets `income` mean the column `Income`, unless another column matches it too."""
        by_key: dict[str, list[str]] = {}
        for name in self.names:
            by_key.setdefault(name_key(name), []).append(name)
        for name in filter(None, typed):
            alike = by_key.get(name_key(name), [])
            if len(alike) == 1:
                self._spellings[alike[0]] = name

    @property
    def chunk_rows(self) -> int:
        return max(1024, CHUNK_CELLS // len(self.raw_names))

    @abstractmethod
    def read_header(self, options: ReadOptions) -> None:
        """Sets `raw_names`, and what the file shows of its notation."""

    @abstractmethod
    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        """Yields the columns at these positions, in any number of rows at a time."""

    def pieces_without_summaries(self, positions: list[int]) -> Iterator[pa.Table]:
        start = 0
        for piece in self.pieces(positions):
            kept = piece
            for place in sorted((row - start for row in self.summary_rows), reverse=True):
                if 0 <= place < len(piece):
                    kept = pa.concat_tables([kept[:place], kept[place + 1 :]])
            yield kept
            start += len(piece)

    def chunks(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yields chunks of a fixed size, so that no result depends on how the file was written."""
        positions = find_columns(names, self.names, f"'{self.path}'")
        held, size = None, self.chunk_rows
        for piece in self.pieces_without_summaries(positions):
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
            raise UserError(f"{self._place_of(error)}: {describe_bad_cell(error)}") from error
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

    def _place_of(self, error: BadCell) -> str:
        def is_bad(cells: pa.ChunkedArray) -> Any:
            text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
            return pc.equal(text, error.cell).fill_null(False)

        found = self.find_cell(error.column, is_bad)
        return found[0] if found else f"'{self.path}'"

    def find_cell(self, name: str, test: Callable[[Any], Any]) -> tuple[str, str] | None:
        """Returns the place and the text of the column's first cell that passes the test."""
        for part in self.parts:
            passed = 0
            # A part lacks the columns that its folders stand for.
            for rows in part.chunks([name]) if name_key(name) in map(name_key, part.names) else ():
                found = np.flatnonzero(test(rows.column(0)))
                if len(found):
                    place = f"'{part.path}', data row {passed + found[0] + 1}"
                    return place, str(rows.column(0)[int(found[0])].as_py()).strip()
                passed += len(rows)
        return None

    def _set_header(self, header: Header) -> None:
        if header.problem:
            raise UserError(f"'{self.path}' {header.problem}")
        self._set_names(header.names)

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


class JsonFile(TableFile):
    """JSON Lines, or an array of records.

    Arrow's own reader refuses arrays, and a key whose values change type, as 1.5 and "n/a" do.
    """

    def read_header(self, options: ReadOptions) -> None:
        first = list(itertools.islice(self._records(), 2))
        if len(first) == 1 and _holds_a_table(first[0], options):
            raise UserError(f"'{self.path}' holds one JSON object. {_JSON_FORMS}")
        # A key may first appear on any line. A later file is read only until it has shown the
        # columns that training used.
        names: dict[str, Any] = {}
        for number, record in enumerate(self._records(), start=1):
            names.update(record)
            may_stop = options.like_training and number >= JSON_KEY_ROWS
            if len(names) > MAX_COLUMNS or (may_stop and names.keys() >= set(options.expected)):
                break
        self._set_names(names)
        if options.like_training:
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
        is_first = True
        with self._text() as text:
            for number, line in enumerate(text, start=1):
                if is_first and line.lstrip().startswith("["):
                    yield from self._array(decoder, "\n" * (number - 1) + line + text.read())
                    return
                is_first = is_first and not line.strip()
                record = None
                with suppress(json.JSONDecodeError):
                    record = decoder.decode(line)
                if isinstance(record, dict):
                    yield record
                elif line.strip():
                    raise UserError(
                        f"'{self.path}', line {number}: this is not one JSON object. {_JSON_FORMS}"
                    )

    def _array(self, decoder: json.JSONDecoder, text: str) -> list[dict[str, Any]]:
        try:
            records: list[dict[str, Any]] = decoder.decode(text)
        except json.JSONDecodeError as error:
            place = f"'{self.path}', line {error.lineno}"
            raise UserError(f"{place}: {error.msg}. {_JSON_FORMS}") from error
        if not all(isinstance(record, dict) for record in records):
            raise UserError(f"'{self.path}' has items that are not objects. {_JSON_FORMS}")
        return records


def _holds_a_table(record: dict[str, Any], options: ReadOptions) -> bool:
    """Returns whether the object is a whole table, like {"data": [...]} or pandas' default JSON."""
    values = [record[name] for name in options.expected if name in record] or record.values()
    return any(isinstance(value, dict | list) for value in values)


class ParquetFile(TableFile):
    def read_header(self, options: ReadOptions) -> None:
        self._set_names(pyarrow.parquet.read_schema(self.path).names)

    @property
    def types(self) -> list[pa.DataType]:
        return [plain_type(kind) for kind in pyarrow.parquet.read_schema(self.path).types]

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        names = [self.raw_names[position] for position in positions]
        # Without these settings Arrow holds whole row groups, or the whole file, in memory.
        with pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**16) as file:
            for batch in file.iter_batches(self.chunk_rows, columns=names):
                yield pa.table({n: batch[n].cast(plain_type(batch[n].type)) for n in names})


class Workbook(TableFile):
    """One sheet of a workbook, in memory. Its cells become text, since a column may mix types."""

    def read_header(self, options: ReadOptions) -> None:
        import python_calamine as calamine

        if options.like_training:
            self.notation = self.notation.model_copy(update={"decimal": None})
        try:
            with self._bytes() as file, calamine.CalamineWorkbook.from_filelike(file) as book:
                sheets = {
                    name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                    for name in self._candidates(book.sheets_metadata, options)
                }
        except calamine.CalamineError as error:
            raise UserError(
                f"Cannot read '{self.path}' as a workbook: {error}. Save it as CSV, or as .xlsx "
                "with no password."
            ) from error
        found = {name: self._table(rows, options) for name, rows in sheets.items()}
        most = max((header.hits for header, _ in found.values()), default=0)
        best = [name for name, (header, _) in found.items() if header.names and header.hits == most]
        if len(best) > 1:
            fix = "Save the one to read in a file of its own."
            raise UserError(
                f"'{self.path}' has several sheets that could be the table: {', '.join(best)}. "
                + (fix if options.like_training else "Name one with data.sheet.")
            )
        header, self._rows = found[best[0]] if best else (Header([], 0, 0), [])
        self._set_header(header)
        if not self.notation.decimal:  # Numbers that were pasted in may have stayed text.
            first = self._rows[: self.chunk_rows]
            texts = pa.array([c for row in first for c in row if isinstance(c, str)], pa.string())
            decimal = find_decimal(pa.table({"": texts}))
            self.notation = self.notation.model_copy(update={"decimal": decimal})

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        return self._from_cells([self._spell(row[p]) for p in positions] for row in self._rows)

    def _candidates(self, sheets: list[Any], options: ReadOptions) -> list[str]:
        from python_calamine import SheetTypeEnum, SheetVisibleEnum

        sheets = [sheet for sheet in sheets if sheet.typ == SheetTypeEnum.WorkSheet]
        names = [sheet.name for sheet in sheets]
        if wanted := self.notation.sheet:
            if named := [name for name in names if name.strip().lower() == wanted.strip().lower()]:
                return named
            if not options.like_training:
                hint = suggest(wanted, names)
                raise UserError(f"data.sheet: '{self.path}' has no sheet '{wanted}'. {hint}")
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]

    def _table(self, rows: list[list[Any]], options: ReadOptions) -> tuple[Header, list[list[Any]]]:
        """Returns a sheet's header and the rows below it, without empty rows and margins."""
        rows = [row for row in rows[options.skip_rows :] if row.count("") < len(row)]
        if not rows:
            return Header([], 0, 0), []
        if margin := next(i for i in range(len(rows[0])) if any(row[i] != "" for row in rows)):
            rows = [row[margin:] for row in rows]
        first: TextRows = [list(map(self._spell, row)) for row in rows[:HEADER_SEARCH_ROWS]]
        header = find_header(first, options, self.notation)
        return header, rows[header.rows_before_data :]

    def _spell(self, cell: Any) -> str:
        if not isinstance(cell, float):
            return str(cell)
        text = repr(cell).removesuffix(".0")
        return text.replace(".", ",") if self.notation.decimal == "comma" else text
