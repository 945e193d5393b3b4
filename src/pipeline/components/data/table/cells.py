"""Cleans a column's cells and reads them as text, numbers or dates, whatever their type.

Training, `predict` and the MLflow model all read cells with this file. Each MLflow model holds a
copy of it, so it imports nothing from this package when it runs.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pipeline.components.data.table.columns import Column, Notation

Floats = NDArray[np.float64]
FLOAT32_MAX = float(np.finfo(np.float32).max)
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
WHOLE_WITH_ZEROS = r"^(-?\d+)\.0+$"
SECONDS = "seconds"
SECONDS_IN_A_DAY = 86_400
ISO_DATE = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
TIME_OF_DAY = "time of day"
"""The date format of a column that holds times alone. They are read as times on `FIRST_DAY`."""
FIRST_DAY = "1970-01-01"
TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?( ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?))?"
DAY_AND_TIME = rf"^(.*?)[T, ]+({TIME})$"
# Loggers label an hour by its end, so their days run from 01:00 to 24:00.
END_OF_DAY = r" 24:00(:00)?( ?[^:\d].*)?$"
# strptime cannot read the ending of "1st" or the t of "Sept".
NOT_IN_STRPTIME = r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b"
# These cells are missing values among numbers or dates, but real values among categories.
NO_NUMBER = r"(?i)^([-.\x{2013}\x{2014}]+|n\.?a\.?|n/a|[+-]?(nan|inf|infinity)|#[a-z/0]+[!?])$"
POINT_NUMBER = r"^[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
COMMA_NUMBER = r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?$"
# Cleaning would join the digits of 10³, 5€20 or 2024 100 into another number.
_NOT_ONE_NUMBER = r"^[^\pL]*(\d[eE][+-]?\d*)?\p{No}|\d\s*\p{Sc}\s*\d|\d{4} \d{3}"
_NUMBER_SPELLINGS = (
    (r"\x{2212}", "-"),
    (r"\s*\p{Sc}\s*|\s*%$", ""),
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),  # Negatives as accountants write them.
    (r"([\d])[ '\x{2019}](\d{3})(?:[ '\x{2019}](\d{3}))?\b", r"\1\2\3"),
)


class BadCell(ValueError):
    """A cell that cannot be read. With `kind`, the fault is that it is not of that kind."""

    def __init__(self, column: str, cell: str, problem: str, kind: str | None = None) -> None:
        super().__init__(f"column '{column}' holds '{cell[:60]}', {problem}")
        self.column, self.cell, self.kind = column, cell, kind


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
        text = pc.utf8_trim(as_text(encoded.dictionary), WHITESPACE)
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
        text = pc.replace_substring_regex(self.text, WHOLE_WITH_ZEROS, r"\1")
        is_flag = pc.match_substring_regex(text, "(?i)^(true|false)$")
        return _normalize(pc.if_else(is_flag, pc.ascii_lower(text), text), "NFC")


def row_categories(cells: pa.ChunkedArray, missing: Iterable[str]) -> pa.Array:
    """Returns each row's category, and an empty string for a missing value."""
    distinct = DistinctCells.of(cells, missing)
    return distinct.categories().take(distinct.indices)


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern), dtype=np.bool_)


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def read_values(cells: pa.ChunkedArray, column: "Column", notation: "Notation") -> Floats:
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
        formats = notation.dates, column.date_format
        values = parse_dates(distinct.text, *formats, any_time=column.any_time)
    else:
        values = parse_numbers(distinct.text, column, notation)
    odd = np.isnan(values) & distinct.filled
    if odd.any() and not column.lenient:
        raise _odd_cell(column, distinct.text[odd.argmax()].as_py())
    return (values if column.kind == "date" else _mask_missing(values, notation))[distinct.indices]


def _odd_cell(column: "Column", cell: str) -> BadCell:
    form = f" ({column.date_format or 'like 2024-01-31'})" if column.kind == "date" else ""
    if column.kind == "number" and re.search(f"{POINT_NUMBER}|{COMMA_NUMBER}", cell, re.ASCII):
        problem = "whose decimal mark is not the file's. Use one mark, and name it in data.decimal."
        return BadCell(column.name, cell, problem)
    return BadCell(column.name, cell, f"which is not a {column.kind}{form}.", column.kind)


def plain_numbers(cells: pa.ChunkedArray, notation: "Notation") -> Floats | None:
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


def numeric_marks(missing: Iterable[str]) -> list[float]:
    """Returns the missing marks that are numbers, such as -999."""
    return [float(mark) for mark in missing if re.fullmatch(r"-?\d+(\.\d+)?", mark)]


def _mask_missing(numbers: Floats, notation: "Notation") -> Floats:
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


def parse_numbers(text: pa.Array, column: "Column", notation: "Notation") -> Floats:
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
    if notation.version > 1:
        valid = valid & ~matches(text, _NOT_ONE_NUMBER)
    numbers = pc.if_else(valid, pc.replace_substring(bare, ",", ""), None).cast(pa.float64())
    return np.asarray(numbers, dtype=np.float64)


def parse_dates(text: pa.Array, *formats: str | None, any_time: bool = True) -> Floats:
    """Returns days since 1970. With `any_time`, a time may follow a day in any of the formats."""
    days = np.full(len(text), np.nan)
    if not len(text):
        return days
    text = pc.replace_substring_regex(text, NOT_IN_STRPTIME, r"\1\2")
    if TIME_OF_DAY in formats:
        text = pc.replace_substring_regex(text, f"^{TIME}$", rf"{FIRST_DAY} \0")
    for form in dict.fromkeys(filter(None, (*formats, "ISO8601"))):
        wanted = np.isnan(days) & matches(text, f"^{ISO_DATE}$" if form == "ISO8601" else ".")
        if wanted.any():
            days[wanted] = _read_dates(text.filter(wanted), form)
    wanted = np.isnan(days) & matches(text, DAY_AND_TIME) if any_time else np.zeros(0, bool)
    if wanted.any():
        day = pc.replace_substring_regex(text.filter(wanted), DAY_AND_TIME, r"\1")
        time = pc.replace_substring_regex(text.filter(wanted), DAY_AND_TIME, rf"{FIRST_DAY} \2")
        ends_day = matches(time, END_OF_DAY)
        time = pc.replace_substring_regex(time, END_OF_DAY, r" 00:00\2")
        total = parse_dates(day, *formats, any_time=False) + _read_dates(time, "mixed") + ends_day
        days[wanted] = np.rint(total * SECONDS_IN_A_DAY) / SECONDS_IN_A_DAY
    return days


def _read_dates(text: pa.Array, form: str) -> Floats:
    import pandas as pd

    codes, distinct = pd.factorize(np.asarray(text))
    days = _days(pa.array(pd.to_datetime(distinct, format=form, utc=True, errors="coerce")))
    return np.take(days, np.asarray(codes, np.int64))


def timestamps(days: Floats) -> pa.Array:
    gaps = np.isnan(days)
    seconds = np.rint(np.where(gaps, 0, days) * SECONDS_IN_A_DAY).astype(np.int64)
    return pa.array(seconds, pa.timestamp("s"), mask=gaps)


def _days(dates: pa.Array | pa.ChunkedArray) -> Floats:
    seconds = np.asarray(dates).astype("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def as_text(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if pa.types.is_floating(values.type):
        # A gap makes pandas turn integers into floats, and Arrow writes large ones as 1e+10.
        numbers = np.asarray(values)
        text = [np.format_float_positional(number, trim="-") for number in numbers]
        return pa.array(text, pa.string(), mask=np.isnan(numbers)).fill_null("")
    return values.cast(pa.string()).fill_null("")


def _normalize(text: pa.Array, form: Any) -> pa.Array:
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array([unicodedata.normalize(form, cell) for cell in text.to_pylist()], pa.string())


def model_precision(column: "Column", values: Floats) -> Floats:
    """Rounds the values to the precision in which an export takes them."""
    if column.kind != "number" or column.float64:
        return values
    if column.low is not None:  # A huge number is an outlier, but in format 1 a gap.
        values = values.clip(-FLOAT32_MAX, FLOAT32_MAX)
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def as_feed(cells: pa.ChunkedArray, column: "Column", notation: "Notation") -> NDArray[Any]:
    """Returns the cleaned cells as an export takes them, with NaN or "" for a gap."""
    if column.kind == "number":
        values = model_precision(column, read_values(cells, column, notation))
        return values if column.float64 else values.astype(np.float32)
    if column.kind == "date":
        return np.asarray(as_text(timestamps(read_values(cells, column, notation))))
    distinct = DistinctCells.of(cells, notation.missing)
    text = distinct.text if column.kind == "text" else distinct.categories()
    return np.asarray(text.take(distinct.indices))


def read(frame: Any, settings: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """Returns the feeds for a DataFrame. This is the function that an MLflow model calls."""
    notation: Any = SimpleNamespace(**settings["notation"])
    columns: list[Any] = [SimpleNamespace(**column) for column in settings["columns"]]
    columns.sort(key=lambda column: column.kind == "text")
    return {c.name: as_feed(from_series(frame[c.name]), c, notation) for c in columns}


def from_series(cells: Any) -> pa.ChunkedArray:
    values = pa.table([pa.array(plain_column(cells), from_pandas=True)], names=[""]).column(0)
    return values.cast(plain_type(values.type))


def plain_column(cells: Any) -> Any:
    """Turns intervals, lists, and numbers mixed with text such as "?" into text."""
    import pandas as pd

    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    if isinstance((cells.cat.categories if is_categorical else cells).dtype, pd.IntervalDtype):
        return cells.map(str, na_action="ignore").astype("string")
    try:
        kind = pa.array(cells, from_pandas=True).type
        is_plain = cells.dtype != object or not pa.types.is_nested(kind)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        is_plain = False
    return cells if is_plain else cells.astype("string")


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Maps Arrow's newer types, which its compute functions refuse, to older ones."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    newer = {
        pa.string_view(): pa.string(),
        pa.binary_view(): pa.binary(),
        pa.float16(): pa.float32(),
    }
    return newer.get(kind, kind)
