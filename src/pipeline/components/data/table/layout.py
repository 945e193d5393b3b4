"""Finds the header, the delimiter and the decimal mark from a table's first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.components.data.table.cells import COMMA_NUMBER, POINT_NUMBER, bare_numbers, matches
from pipeline.components.data.table.columns import Notation
from pipeline.components.data.table.encode import name_key
from pipeline.core.errors import suggest

SPACES = " "
"""As a delimiter, any run of spaces and tabs."""
DELIMITERS = f",;\t|{SPACES}"
HEADER_SEARCH_ROWS = 100
_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,]*\d[-\d.,:/ ]*([eE][-+]?\d+)?")
_STARTS_AS_NUMBER = re.compile(r"\W*\d")
TextRows = list[list[str]]


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows of a file before it is opened."""

    expected: Sequence[str]
    """The header should hold these names, which tell it from a title line."""
    skip_rows: int | None = None
    like_training: bool = False
    """Whether the notation is the training file's. What this file shows then overrides it."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    rows_before_data: int
    hits: int
    """How many of the expected names it has."""
    problem: str | None = None


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    header: Header
    lines_before_data: int = 0
    width: int = 0
    """The usual number of cells in a row."""
    regular_rows: int = 0
    rows: int = 0


def find_header(rows: TextRows, options: ReadOptions, notation: Notation) -> Header:
    """Picks the header among a file's first rows that are not blank."""
    expected = {name_key(name) for name in options.expected}
    known = expected | {name_key(name) for name in notation.names}
    keys = [{name_key(cell) for cell in row} for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    at = 0
    if options.skip_rows is None:
        most = max(filled)
        at = max(range(len(rows)), key=lambda i: (2 * filled[i] >= most, len(known & keys[i])))
        if expected and not known & keys[at]:
            # A survey names only the first of each question's columns, so its header is sparse.
            at = next((i for i in range(at) if expected <= keys[i] and filled[i] > 2), at)
    names, below, hits = rows[at], rows[at + 1 :], len(expected & keys[at])
    if notation.names:
        is_header = 2 * len(known & keys[at]) > filled[at] or hits == len(expected) > 1
        if not is_header:
            return _given_names(rows, options, notation)
    if below and all(len(row) == len(names) + 1 and not row[-1] for row in below):
        names = [*names, ""]
    elif below and len(names) == _usual_width(rows)[0] + 1 and not names[-1]:
        names = names[:-1]
    problem = _missing_header(rows, at, options) if options.skip_rows is None or not hits else None
    if hits and notation.version > 1 and not (problem or options.like_training or notation.names):
        problem = _second_header(below, notation)
    return Header(names, at + 1, hits, problem)


def _given_names(rows: TextRows, options: ReadOptions, notation: Notation) -> Header:
    width, _ = _usual_width(rows)
    titles = next(index for index, row in enumerate(rows) if len(row) >= width or any(row[1:]))
    choices = [list(notation.names)]
    if options.like_training:
        choices.append([name for name in notation.names if name not in notation.targets])
    for names in choices:
        if width >= len(names) and not any("".join(row[len(names) :]).strip() for row in rows[:5]):
            return Header(names + [""] * (width - len(names)), titles, len(options.expected))
    problem = f"has {width} columns, but data.names has {len(notation.names)}."
    return Header(choices[0], titles, 0, problem)


def _missing_header(rows: TextRows, at: int, options: ReadOptions) -> str | None:
    """Returns a message if the supposed header is data: its cells are numbers, or recur below."""
    row = [cell.strip() for cell in rows[at]]
    others = [other for other in rows if other != rows[at] and len(other) == len(row)]
    if not others or not options.expected:
        return None
    columns = [set(map(str.strip, cells)) for cells in zip(*others, strict=True)]
    is_number = [bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in row]
    recurs = [cell in column for cell, column in zip(row, columns, strict=True)]
    is_data = [number or again for number, again in zip(is_number, recurs, strict=True)]
    expected = {name_key(name) for name in options.expected}
    if named := [index for index, cell in enumerate(row) if name_key(cell) in expected]:
        # A label was given as the target's name. pandas, though, names columns 0, 1, 2.
        is_missing = all(is_data) and len(row) > 1 and not any(is_number[i] for i in named)
    else:
        is_typo = suggest(options.expected[0], row).endswith("?")
        is_missing = 2 * sum(is_data) >= len(row) and (all(is_data) or not is_typo)
    if not is_missing:
        return None
    fix = "Add a header row."
    if not options.like_training:
        fix = f"Name its {len(row)} columns, in order, with 'data.names=[NAME,NAME,...]'."
    shown = ", ".join(cell.strip() for cell in rows[0 if named else at])[:80]
    return f"has no header: its first row ({shown}) is data. {fix}"


def _second_header(rows: TextRows, notation: Notation) -> str | None:
    """Returns a message if the first of the rows under the header is unlike those below it.

    Its cells are unlike where they are words above numbers, or are none of a few categories.
    """
    alike, unlike = 0, []
    for cells in zip_longest(*rows, fillvalue=""):
        first, *others = (cell.strip() for cell in cells)
        others = [cell for cell in others if cell not in notation.missing]
        # Below an option of a multiple-choice question, a survey repeats that option alone.
        if first in notation.missing or set(others) <= {first}:
            continue
        numbers = sum(bool(_STARTS_AS_NUMBER.match(cell)) for cell in others)
        # A unit may start with digits, as "000 hours" does.
        plain = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in others)
        is_unit = plain >= 0.8 * len(others) and re.search(r"[^\W\d]{2}", first)
        if first in others or (_STARTS_AS_NUMBER.match(first) and not is_unit):
            alike += 1
        elif numbers >= 0.8 * len(others) or 4 * len(set(others)) <= len(others):
            unlike.append(first)
    if len(unlike) <= max(1, 2 * alike):
        return None
    return (
        f"has a second header row, or a row of units, under its header: {', '.join(unlike)[:80]}. "
        "Delete all rows between the header and the data. Or name all columns with "
        "'data.names=[NAME,NAME,...]', and set data.skip_rows to the number of lines above "
        "the data."
    )


def _usual_width(rows: TextRows) -> tuple[int, int]:
    """Returns the commonest row width and its count. Later rows win ties, as titles come first."""
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0]


def split_lines(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def find_layout(
    lines: Sequence[str], delimiters: str, options: ReadOptions, notation: Notation
) -> TextLayout:
    # The delimiters that the text lacks would all give one column, so only the first is tried.
    text = "".join(lines)
    skipped = [mark for mark in dict.fromkeys(delimiters) if mark not in text + SPACES][1:]
    tried = (mark for mark in delimiters if mark not in skipped)
    found = {mark: _with_delimiter(lines, mark, options, notation) for mark in tried}
    spaced = found.pop(SPACES) if SPACES in found and len(found) > 1 else None
    best = max(
        found.values(),
        key=lambda c: (c.header.hits, bool(c.header.hits) or c.width > 1, c.regular_rows, c.width),
    )
    # Cells hold spaces too, so spaces divide the columns only where nothing else does.
    if spaced and not _is_table(best):
        is_undivided = best.width == 1 and not best.header.hits
        has_more_names = spaced.header.hits > best.header.hits
        if (is_undivided and has_more_names) or (
            _is_table(spaced) and (is_undivided or has_more_names)
        ):
            return spaced
    return best


def _is_table(layout: TextLayout) -> bool:
    return len(layout.header.names) == layout.width > 1 and 2 * layout.regular_rows >= layout.rows


def _with_delimiter(
    lines: Sequence[str], delimiter: str, options: ReadOptions, notation: Notation
) -> TextLayout:
    skipped = options.skip_rows or 0
    reader = split_lines(lines[skipped:], delimiter)
    rows: TextRows = []
    ends = [skipped]
    try:
        for row in reader:
            if len(row) > 1 or "".join(row).strip():
                # numpy.savetxt puts a # before the header.
                rows.append(row[1:] if delimiter == SPACES and row[0] == "#" else row)
                ends.append(skipped + reader.line_num)
            if len(rows) == HEADER_SEARCH_ROWS:
                break
    except csv.Error:  # A very long cell; the rows above it are enough.
        pass
    if not any(rows):
        return TextLayout(delimiter, Header([], 0, 0))
    width, regular = _usual_width(rows)
    if len(rows[0]) == width - 1 and _has_row_numbers(lines[ends[1]], rows[1:], delimiter):
        rows[0].insert(0, "")  # R gives its row numbers no name.
    header = find_header(rows, options, notation)
    return TextLayout(delimiter, header, ends[header.rows_before_data], width, regular, len(rows))


def _has_row_numbers(first_line: str, rows: TextRows, delimiter: str) -> bool:
    """Returns whether the rows start as R's `write.table` writes them."""
    if delimiter == SPACES:
        return rows[0][:1] == ["1"]
    # R quotes the number. An empty last cell would make the extra one a trailing delimiter.
    is_numbered = all(row[0].isdigit() for row in rows) and any(row[-1] for row in rows)
    return is_numbered and first_line.startswith('"') and rows[0][0] != rows[-1][0]


def find_decimal(rows: pa.Table) -> Literal["point", "comma"] | None:
    """Returns the decimal mark under which more cells are numbers, or None for a tie."""
    bare = _marked_numbers(rows)
    point, comma = matches(bare, POINT_NUMBER).sum(), matches(bare, COMMA_NUMBER).sum()
    return None if point == comma else "point" if point > comma else "comma"


def has_thousands(rows: pa.Table, decimal: str) -> bool:
    """Returns whether any cell is a number with a thousands separator, under this decimal mark."""
    bare = _marked_numbers(rows)
    number, separator = (COMMA_NUMBER, r"\.") if decimal == "comma" else (POINT_NUMBER, ",")
    return bool((matches(bare, number) & matches(bare, separator)).any())


def _marked_numbers(rows: pa.Table) -> pa.Array:
    text = [cells for cells in rows.columns if pa.types.is_string(cells.type)]
    cells = pa.chunked_array([part for column in text for part in column.chunks], pa.string())
    cells = cells.unique().drop_null()
    bare = bare_numbers(pc.utf8_trim_whitespace(cells.filter(matches(cells, r"\d[.,]|[.,]\d"))))
    if not matches(bare, r"[^-+.,\d]").any():  # The pattern below takes milliseconds to compile.
        return bare
    return pc.replace_substring_regex(bare, r"\s*\pL[\pL/]*$", "")  # A unit.
