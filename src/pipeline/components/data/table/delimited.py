"""Reads CSV and other text files whose cells are divided by a delimiter."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.layout import (
    DELIMITERS,
    SPACES,
    ReadOptions,
    find_decimal,
    find_layout,
    has_thousands,
    split_lines,
)
from pipeline.core.errors import UserError

HEAD_CHARACTERS = 2**20
# A quoted cell whose row-like lines hold this many delimiters comes from an unclosed quote.
SWALLOWED_DELIMITERS = 12
NUMBER_OR_CODE = re.compile(r"[-+.\w]*\d[-.:/\w]*")


class DelimitedFile(TableFile):
    def read_header(self, options: ReadOptions) -> None:
        with self._text() as text:
            lines = text.readlines(HEAD_CHARACTERS)
        given = self.notation.delimiter or ""
        delimiters = given + DELIMITERS if options.like_training or not given else given
        self.layout = find_layout(lines, delimiters, options, self.notation)
        self._set_header(self.layout.header)
        delimiter, decimal = self.layout.delimiter, self.notation.decimal
        divided = (line for line in lines if delimiter in line)
        self._first_cells = {line.partition(delimiter)[0].strip(' "') for line in divided} - {""}
        # Arrow would miss the quotes in `1, "a, b"`, and see an empty cell between two spaces.
        mark = re.escape(delimiter)
        self._suits_arrow = not re.search(f'{mark} +"[^{mark}\r\n]', "".join(lines)) and (
            delimiter != SPACES or given == SPACES or self.layout.width == len(self.raw_names)
        )
        found: dict[str, object] = {"delimiter": delimiter}
        if options.like_training or not decimal:
            found |= self._find_marks(decimal if delimiter == given else None)
        self.notation = self.notation.model_copy(update=found)

    def _find_marks(self, inherited: str | None) -> dict[str, object]:
        """Returns the decimal and thousands fields of the notation, as the first rows show them.

        `inherited` is the training file's decimal mark, if this file has the same delimiter.
        """
        first = next(self.pieces(list(range(len(self.raw_names)))), None)
        shown = find_decimal(first) if first else None
        if first and shown:
            return {"decimal": shown, "thousands": has_thousands(first, shown)}
        if not inherited:
            # Where semicolons divide the cells, 1.234 is as likely to be a whole number.
            return {"decimal": "unclear" if self.layout.delimiter == ";" else None}
        # If the training file wrote 6096, then 6.096 may come from a program with another mark.
        may_differ = self.notation.thousands is False and self.layout.delimiter != ","
        if may_differ and first and has_thousands(first, inherited):
            return {"decimal": "unclear"}
        return {"decimal": inherited}

    def pieces(self, positions: list[int]) -> Iterator[pa.Table]:
        """Reads with Arrow while the rows are regular, and then with the slower csv module."""
        done = 0
        if self.notation.encoding == "utf-8" and self._suits_arrow:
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
        """Refuses a stray quote, which makes both readers take the rows below into one cell."""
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
            # Nulls keep a number column fast to cast. "None" is kept, since it may be a label.
            null_values=[mark for mark in self.notation.missing if mark != "None"],
            strings_can_be_null=True,
        )
        with pyarrow.csv.open_csv(self._bytes(), reading, parsing, converting) as batches:
            yield from batches

    def _rows(self) -> Iterator[list[str]]:
        width, above = len(self.raw_names), self.layout.lines_before_data
        with self._text() as text:
            lines = itertools.islice(text, above, None)
            rows = split_lines(lines, self.layout.delimiter)
            for row in rows:
                if len(row) >= width and not "".join(row[width:]).strip():
                    yield row[:width]
                elif self._ends_in_gaps(row):
                    yield row + [""] * (width - len(row))
                elif "".join(row).strip():
                    header = "data.names" if self.notation.names else f"the header on line {above}"
                    raise UserError(
                        f"'{self.path}', line {above + rows.line_num}: the row has {len(row)} "
                        f"cells, but {header} has {width}. Correct the row, and "
                        f"quote cells that hold {self.layout.delimiter!r}. If the header or the "
                        "delimiter was mistaken, set data.skip_rows or data.delimiter."
                    )
                elif width == 1:
                    yield [""]

    def _ends_in_gaps(self, row: list[str]) -> bool:
        """Returns whether the row leaves out its last, empty cells. Spaces cannot show which."""
        # A lone cell may be a footnote, unless it recurs in its column or is a number or a code.
        first = row[0].strip() if row else ""
        is_data = len(row) > 1 or first in self._first_cells or NUMBER_OR_CODE.fullmatch(first)
        return bool(is_data) and len(row) < len(self.raw_names) and self.layout.delimiter != SPACES
