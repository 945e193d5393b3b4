"""Finds the rows of totals, averages or counts with which a spreadsheet may end.

They are known by their arithmetic, since their label may be any word in any language.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.components.data.table.cells import Floats, read_values
from pipeline.components.data.table.columns import Column, Notation
from pipeline.components.data.table.fit import infer_number
from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.layout import HEADER_SEARCH_ROWS

CLOSING_ROWS = 4
MOST_SUMMED_COLUMNS = 32
FEWEST_SUMMED_CELLS = 8
FEWEST_AVERAGED_COLUMNS = 3
TOTAL_TOLERANCE = 0.002
"""A total may differ by this share from the sum of the cells above, since they may be rounded."""
AVERAGE_TOLERANCE = 0.02
"""Rounding may move an average by this share of its column's range."""


class _RowsAbove:
    """The running statistics of each number column."""

    def __init__(self, width: int) -> None:
        self.sums, self.filled, self.nonzero = np.zeros((3, width))
        self.lowest, self.highest = np.full((2, width), np.nan)

    def add(self, rows: Floats) -> None:
        self.sums += np.nansum(rows, axis=0)
        self.filled += (~np.isnan(rows)).sum(axis=0)
        self.nonzero += np.count_nonzero(np.nan_to_num(rows), axis=0)
        self.lowest = np.fmin.reduce(np.vstack([self.lowest, rows]))
        self.highest = np.fmax.reduce(np.vstack([self.highest, rows]))

    def has_totals(self, row: Floats) -> bool:
        """Not all of the row's numbers need be sums, since it may hold the mean of a rate."""
        is_sum = np.isclose(row, self.sums, rtol=TOTAL_TOLERANCE, atol=0)
        # Where signs differ or most cells are 0, an ordinary cell may equal the sum by chance.
        is_sum &= np.abs(row) > np.maximum(np.abs(self.lowest), np.abs(self.highest))
        return bool(self.nonzero[is_sum].sum() >= FEWEST_SUMMED_CELLS)

    def has_averages(self, row: Floats) -> bool:
        """Each of the row's numbers must be its column's mean, rounded to some decimal place."""
        spread = self.highest - self.lowest
        used = ~np.isnan(row) & (spread > 0) & (self.filled >= FEWEST_SUMMED_CELLS)
        cells, means = row[used], self.sums[used] / self.filled[used]
        # Programs round a tie up or down, so the mean is nudged both ways.
        nudged = means * np.array([[1 - 1e-12], [1 + 1e-12]])
        rounded = np.vstack([np.round(nudged, places) for places in range(16)])
        is_mean = np.isclose(rounded, cells, rtol=1e-9, atol=0).any(axis=0)
        is_mean &= np.abs(cells - means) <= AVERAGE_TOLERANCE * spread[used]
        return len(cells) >= FEWEST_AVERAGED_COLUMNS and bool(is_mean.all())


@np.errstate(over="ignore", invalid="ignore")
def find_summary_rows(file: TableFile) -> dict[int, str]:
    """Returns what each closing row of summaries holds, by the row's number from 0."""
    # A wrong decimal mark can only hide a total. Reading the rows reports an unclear one.
    decimal = "comma" if file.notation.decimal == "comma" else "point"
    notation = file.notation.model_copy(update={"decimal": decimal})
    columns = list(itertools.islice(_number_columns(file, notation), MOST_SUMMED_COLUMNS))
    if not columns:
        return {}
    above, passed = _RowsAbove(len(columns)), 0
    closing, numbers = np.empty((0, len(columns))), np.empty(0, int)
    for rows in file.chunks([column.name for column in columns]):
        values = np.column_stack([read_values(rows[c.name], c, notation) for c in columns])
        filled = np.flatnonzero(~np.isnan(values).all(axis=1))
        values = np.vstack([closing, values[filled]])
        above.add(values[:-CLOSING_ROWS])
        closing, numbers = values[-CLOSING_ROWS:], np.r_[numbers, passed + filled][-CLOSING_ROWS:]
        passed += len(rows)
    found = {}
    for number, row in zip(numbers.tolist(), closing, strict=True):
        if above.has_totals(row):
            found[number] = "totals"
        elif above.has_averages(row):
            found[number] = "averages"
        else:
            above.add(row[None])
    if passed - 1 not in numbers:
        found |= _find_count(file, after=int(numbers.max(initial=0)))
    return found


def _find_count(file: TableFile, after: int) -> dict[int, str]:
    """Finds Excel's default total under a column of text, which counts the column's cells."""
    names = _names_of_kinds(file, pa.types.is_string, pa.types.is_large_string)
    counts, passed = np.zeros(len(names), int), 0
    last_row, last_cells = -1, []
    for rows in file.chunks(names) if names else ():
        columns = [pc.utf8_trim_whitespace(column.fill_null("")) for column in rows.columns]
        is_filled = np.column_stack([np.asarray(pc.not_equal(cells, "")) for cells in columns])
        counts += is_filled.sum(axis=0)
        for place in np.flatnonzero(is_filled.any(axis=1))[-1:].tolist():
            last_row, last_cells = passed + place, [cells[place].as_py() for cells in columns]
        passed += len(rows)
    # The row has nothing else but its label.
    if last_row <= after or sum(map(bool, last_cells)) > 2:
        return {}
    above = (counts - 1).tolist()
    has_count = any(
        cell == str(n)
        for cell, n in zip(last_cells, above, strict=True)
        if n >= FEWEST_SUMMED_CELLS
    )
    return {last_row: "count"} if has_count else {}


def _number_columns(file: TableFile, notation: Notation) -> Iterator[Column]:
    """Yields the columns that begin with numbers, used or not, so that a resume sees the same."""
    kinds = pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_floating
    names = _names_of_kinds(file, *kinds)
    first = next(file.chunks(names), None) if names else None
    if first is None:
        return
    for name in names:
        column = infer_number(name, first[name][:HEADER_SEARCH_ROWS], notation, None)
        if column:
            yield column.model_copy(update={"lenient": True})


def _names_of_kinds(file: TableFile, *kinds: Callable[[pa.DataType], bool]) -> list[str]:
    uses = Counter(file.names)
    return [
        name
        for name, kind in zip(file.names, file.types, strict=True)
        if name and uses[name] == 1 and any(is_of_kind(kind) for is_of_kind in kinds)
    ]
