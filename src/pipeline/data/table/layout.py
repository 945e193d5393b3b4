"""Works out the delimiter, the header and the decimal mark from the start of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.table.cells import COMMA_NUMBER, POINT_NUMBER, bare_numbers, matches
from pipeline.data.table.encode import name_key

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 100


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    lines_before_data: int
    spaced_quotes: bool
    """Whether a space stands between a delimiter and a quote, as in `1, "a, b"`."""


def find_layout(
    lines: Sequence[str], expected: Collection[str], delimiters: str, skip_rows: int | None
) -> Layout:
    """`expected` are names that the header should hold, which tells it from a title."""
    keys = {name_key(name) for name in expected}
    found = [_with_delimiter(lines, keys, delimiter, skip_rows) for delimiter in delimiters]
    return max(found, key=lambda candidate: candidate[0])[1]


def _with_delimiter(
    lines: Sequence[str], expected: set[str], delimiter: str, skip_rows: int | None
) -> tuple[tuple[int, ...], Layout]:
    reader = csv.reader(lines[skip_rows:], delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    ends = []
    try:
        for row in reader:
            if len(row) > 1 or "".join(row).strip():
                rows.append(row)
                ends.append((skip_rows or 0) + reader.line_num)
            if len(rows) == HEADER_SEARCH_ROWS:
                break
    except csv.Error:  # A very long cell; the rows above it are enough.
        pass
    if not rows:
        return (), Layout(delimiter, [], 0, False)
    # Ties go to the later rows, since titles stand first.
    width, regular = Counter(len(row) for row in reversed(rows)).most_common(1)[0]
    hits = [len(expected & {name_key(cell) for cell in row}) for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    header = 0
    if skip_rows is None:
        most = max(filled)
        header = max(range(len(rows)), key=lambda index: (2 * filled[index] >= most, hits[index]))
    names, below = rows[header], rows[header + 1 :]
    if below and all(len(row) == len(names) + 1 and not row[-1] for row in below):
        names = [*names, ""]
    elif below and len(names) == width + 1 and not names[-1]:
        names = names[:-1]
    spaced = bool(
        re.search(f'{re.escape(delimiter)} +"[^{re.escape(delimiter)}\r\n]', "".join(lines))
    )
    layout = Layout(delimiter, names, ends[header], spaced)
    return (hits[header], bool(hits[header]) or width > 1, regular, width), layout


def find_decimal(rows: pa.Table) -> Literal["point", "comma"] | None:
    """The decimal mark of most of the cells that are a number with one mark only."""
    text = [cells for cells in rows.columns if pa.types.is_string(cells.type)]
    cells = pa.chunked_array([part for column in text for part in column.chunks], pa.string())
    cells = cells.unique().drop_null()
    bare = bare_numbers(pc.utf8_trim_whitespace(cells.filter(matches(cells, r"\d[.,]|[.,]\d"))))
    bare = pc.replace_substring_regex(bare, r"\s*\pL[\pL/]*$", "")  # A unit.
    point, comma = matches(bare, POINT_NUMBER).sum(), matches(bare, COMMA_NUMBER).sum()
    return None if point == comma else "point" if point > comma else "comma"
