"""Reads a column's cells as text, numbers or dates, whatever type they arrive in."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.table.columns import Column, Notation, kind_override, list_override
from pipeline.core.errors import UserError

Floats = NDArray[np.float64]
SECONDS = "seconds"
SECONDS_IN_A_DAY = 86_400
ISO_DATE = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
# strptime cannot read the ending of "1st" or the t of "Sept".
NOT_IN_STRPTIME = r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b"
# These cells are missing values among numbers or dates, but real values among categories.
NO_NUMBER = r"(?i)^([-.\x{2013}\x{2014}]+|n\.?a\.?|n/a|[+-]?(nan|inf|infinity)|#[a-z/0]+[!?])$"
POINT_NUMBER = r"^[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
COMMA_NUMBER = r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?$"
_NUMBER_SPELLINGS = (
    (r"\x{2212}", "-"),
    (r"\s*\p{Sc}\s*|\s*%$", ""),
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),  # Negatives as accountants write them.
    (r"([\d])[ '\x{2019}](\d{3})(?:[ '\x{2019}](\d{3}))?\b", r"\1\2\3"),
)


class BadCell(UserError):
    """A cell that cannot be read. The reader adds the file and the row to the message."""

    def __init__(self, column: str, cell: str, problem: str) -> None:
        super().__init__(f"column '{column}' holds '{cell[:60]}', {problem}")
        self.column, self.cell, self.problem = column, cell, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return BadCell, (self.column, self.cell, self.problem)


@dataclass(frozen=True)
class DistinctCells:
    """A column as its distinct cells and each row's index, so that a cell is parsed only once."""

    text: pa.Array
    """The cells are trimmed, and a missing value is an empty string."""
    indices: NDArray[np.int32]

    @classmethod
    def of(cls, cells: pa.ChunkedArray, missing: Iterable[str]) -> "DistinctCells":
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_null(cells.type):
            cells = cells.cast(pa.string())
        encoded = pc.dictionary_encode(cells, null_encoding="encode").combine_chunks()
        text = pc.utf8_trim_whitespace(_as_text(encoded.dictionary).fill_null(""))
        is_missing = pc.is_in(text, pa.array(missing, pa.string()))
        return cls(pc.if_else(is_missing, "", text), encoded.indices.to_numpy())

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.indices, minlength=len(self.text))

    @property
    def filled(self) -> NDArray[np.bool_]:
        """Marks the cells that do not count as missing in a column of numbers or dates."""
        return ~matches(self.text, f"{NO_NUMBER}|^$")

    def composed(self) -> "DistinctCells":
        return DistinctCells(_normalize(self.text, "NFC"), self.indices)

    def categories(self) -> pa.Array:
        """Returns one spelling for each category: 12.0 is 12, TRUE is true, and text is NFC."""
        text = pc.replace_substring_regex(self.text, r"^(-?\d+)\.0+$", r"\1")
        is_flag = pc.match_substring_regex(text, "(?i)^(true|false)$")
        return _normalize(pc.if_else(is_flag, pc.ascii_lower(text), text), "NFC")


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern), dtype=np.bool_)


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def read_values(cells: pa.ChunkedArray, column: Column, notation: Notation) -> Floats:
    """Returns numbers, or dates as days since 1970 in UTC. NaN stands for a missing value."""
    if column.kind == "date" and is_date(cells.type):
        return _days(cells)
    if column.unit == SECONDS and pa.types.is_duration(cells.type):
        return np.asarray(np.asarray(cells) / np.timedelta64(1, "s"))
    numbers = plain_numbers(cells, notation) if column.kind == "number" else None
    if numbers is not None:
        return numbers
    distinct = DistinctCells.of(cells, notation.missing)
    if column.kind == "date":
        values = parse_dates(distinct.text, notation.dates, column.date_format)
    else:
        values = parse_numbers(distinct.text, column, notation)
    odd = np.isnan(values) & distinct.filled
    if odd.any() and not column.lenient:
        raise odd_cell(column, distinct.text[odd.argmax()].as_py())
    return (values if column.kind == "date" else _mask_missing(values, notation))[distinct.indices]


def odd_cell(column: Column, cell: str) -> BadCell:
    form = f" like {column.date_format or '2024-01-31'}" if column.kind == "date" else ""
    if column.kind == "number" and re.search(f"{POINT_NUMBER}|{COMMA_NUMBER}", cell, re.ASCII):
        problem = "whose decimal mark is not the file's. Use one mark, and name it in data.decimal."
        return BadCell(column.name, cell, problem)
    return BadCell(
        column.name,
        cell,
        f"which is not a {column.kind}{form}. Correct the cell, or train with one of these:\n"
        f"  {list_override('data.missing', cell[:200])} to count it as missing\n"
        f"  {kind_override(column.name, column.kind)} to count all such cells as missing\n"
        f"  {kind_override(column.name, 'category')} to read the column as categories",
    )


def plain_numbers(cells: pa.ChunkedArray, notation: Notation) -> Floats | None:
    """Returns the numbers if Arrow's fast cast reads them correctly, and otherwise None."""
    if cells.type == pa.float64():
        return _mask_missing(cells.to_numpy(), notation)
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    kind = pa.int64() if is_text and notation.decimal in ("comma", "unclear") else pa.float64()
    try:
        cells[:100].cast(kind, safe=False)  # Arrow is slow to refuse a whole column.
        numbers = np.asarray(cells.cast(kind, safe=False), dtype=np.float64)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return _mask_missing(numbers, notation)


@functools.cache
def numeric_marks(missing: tuple[str, ...]) -> list[float]:
    """Returns the missing marks that are numbers, such as -999."""
    return [float(mark) for mark in missing if re.fullmatch(r"-?\d+(\.\d+)?", mark)]


def _mask_missing(numbers: Floats, notation: Notation) -> Floats:
    gaps = np.isinf(numbers)
    for mark in numeric_marks(notation.missing):
        gaps |= numbers == mark
    return np.where(gaps, np.nan, numbers) if gaps.any() else numbers


def bare_numbers(text: pa.Array, unit: str = "") -> pa.Array:
    """Strips currency signs, percent signs, units and spaces between the thousands."""
    if unit:
        text = pc.replace_substring_regex(text, rf"\s*\Q{unit}\E$", "")
    text = _normalize(text, "NFKC")
    for pattern, replacement in _NUMBER_SPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def parse_numbers(text: pa.Array, column: Column, notation: Notation) -> Floats:
    bare = bare_numbers(text, column.unit)
    with_point, with_comma = matches(bare, POINT_NUMBER), matches(bare, COMMA_NUMBER)
    if notation.decimal in (None, "unclear"):
        marked = matches(bare, "," if notation.decimal is None else "[.,]")
        ambiguous = with_point & with_comma & marked
        if ambiguous.any():
            raise BadCell(
                column.name,
                text[ambiguous.argmax()].as_py(),
                "whose mark may stand for decimals or for thousands. "
                "Set data.decimal=point or data.decimal=comma, or save the file as a workbook.",
            )
    if notation.decimal == "comma":
        bare = pc.replace_substring(pc.replace_substring(bare, ".", ""), ",", ".")
    valid = with_comma if notation.decimal == "comma" else with_point
    numbers = pc.if_else(valid, pc.replace_substring(bare, ",", ""), None).cast(pa.float64())
    return np.asarray(numbers, dtype=np.float64)


def parse_dates(text: pa.Array, *formats: str | None) -> Floats:
    import pandas as pd

    days = np.full(len(text), np.nan)
    text = pc.replace_substring_regex(text, NOT_IN_STRPTIME, r"\1\2")
    for form in dict.fromkeys(filter(None, (*formats, "ISO8601"))):
        wanted = np.isnan(days) & matches(text, f"^{ISO_DATE}$" if form == "ISO8601" else ".")
        dates = pd.to_datetime(
            text.filter(wanted).to_pandas(), format=form, utc=True, errors="coerce", cache=False
        )
        days[wanted] = _days(pa.array(dates))
    return days


def timestamps(days: Floats) -> pa.Array:
    gaps = np.isnan(days)
    seconds = np.rint(np.where(gaps, 0, days) * SECONDS_IN_A_DAY).astype(np.int64)
    return pa.array(seconds, pa.timestamp("s"), mask=gaps)


def _days(dates: pa.Array | pa.ChunkedArray) -> Floats:
    seconds = np.asarray(dates).astype("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _as_text(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        # A gap makes pandas turn integers into floats, and Arrow writes large ones as 1e+10.
        numbers = np.asarray(values)
        text = [np.format_float_positional(number, trim="-") for number in numbers]
        return pa.array(text, pa.string(), mask=np.isnan(numbers))
    return values.cast(pa.string())


def _normalize(text: pa.Array, form: Any) -> pa.Array:
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array([unicodedata.normalize(form, cell) for cell in text.to_pylist()], pa.string())
