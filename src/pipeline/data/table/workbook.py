"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.data.table.formats import TableFile
from pipeline.data.table.layout import (
    HEADER_SEARCH_ROWS,
    Header,
    ReadOptions,
    TextRows,
    find_decimal,
    find_header,
)
from pipeline.errors import UserError, suggest


class Workbook(TableFile):
    """One sheet, held in memory. Its cells become text, since a column may mix types."""

    def read_header(self, request: ReadOptions) -> None:
        import python_calamine as calamine

        if request.like_training:
            self.notation = self.notation.model_copy(update={"decimal": None})
        try:
            with self._bytes() as file, calamine.CalamineWorkbook.from_filelike(file) as book:
                sheets = {
                    name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                    for name in self._candidates(book.sheets_metadata, request)
                }
        except calamine.CalamineError as error:
            raise UserError(
                f"Cannot read '{self.path}' as a workbook: {error}. Save it as CSV, or as .xlsx "
                "with no password."
            ) from error
        found = {name: self._table(rows, request) for name, rows in sheets.items()}
        most = max((header.hits for header, _ in found.values()), default=0)
        best = [name for name, (header, _) in found.items() if header.names and header.hits == most]
        if len(best) > 1:
            fix = "Save the one to read in a file of its own."
            raise UserError(
                f"'{self.path}' has several sheets that could be the table: {', '.join(best)}. "
                + (fix if request.like_training else "Name one with data.sheet.")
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

    def _candidates(self, sheets: list[Any], request: ReadOptions) -> list[str]:
        from python_calamine import SheetTypeEnum, SheetVisibleEnum

        sheets = [sheet for sheet in sheets if sheet.typ == SheetTypeEnum.WorkSheet]
        names = [sheet.name for sheet in sheets]
        if wanted := self.notation.sheet:
            if named := [name for name in names if name.strip().lower() == wanted.strip().lower()]:
                return named
            if not request.like_training:
                hint = suggest(wanted, names)
                raise UserError(f"data.sheet: '{self.path}' has no sheet '{wanted}'. {hint}")
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]

    def _table(self, rows: list[list[Any]], request: ReadOptions) -> tuple[Header, list[list[Any]]]:
        """A sheet's header and the rows below it, without empty rows and leading columns."""
        rows = [row for row in rows[request.skip_rows :] if row.count("") < len(row)]
        if not rows:
            return Header([], 0, 0), []
        if margin := next(i for i in range(len(rows[0])) if any(row[i] != "" for row in rows)):
            rows = [row[margin:] for row in rows]
        first: TextRows = [list(map(self._spell, row)) for row in rows[:HEADER_SEARCH_ROWS]]
        header = find_header(first, request, self.notation)
        return header, rows[header.rows_before_data :]

    def _spell(self, cell: Any) -> str:
        if not isinstance(cell, float):
            return str(cell)
        text = repr(cell).removesuffix(".0")
        return text.replace(".", ",") if self.notation.decimal == "comma" else text
