"""Tells numbers, dates and categories apart.

Fits the scale of a column of numbers or dates, so that no wild cell decides it.
"""

import re
from collections import Counter
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.components.data.table import cells as reading
from pipeline.components.data.table.cells import BadCell, Distinct, Floats, matches
from pipeline.components.data.table.columns import WILD_RANGES, Column, Notation

DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y"),
    *("%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%Y%m%d"),
    *(
        form.replace("%b", month)
        for month in ("%b", "%B")
        for form in (
            *("%b %d %Y", "%b. %d, %Y", "%b. %d %Y", "%b %d,%Y", "%b-%d-%Y", "%b/%d/%Y"),
            *("%b %d %y", "%b %d, %y", "%b-%d-%y", "%b %Y", "%b, %Y", "%b-%Y"),
            *("%a %b %d %Y", "%a, %b %d, %Y", "%A, %b %d, %Y"),
        )
    ),
)
TIME_FORMATS = {
    r"\d:\d\d:\d\d [AP]M$": " %I:%M:%S %p",
    r"\d:\d\d [AP]M$": " %I:%M %p",
    r"\d:\d\d[AP]M$": " %I:%M%p",
    r"\d:\d\d:\d\d UTC$": " %H:%M:%S UTC",
    r"\d:\d\d:\d\d$": " %H:%M:%S",
    r"\d:\d\d$": " %H:%M",
}
_MONTH_FIRST = (
    r"(?i:((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may"
    r"|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
    r"[-/.,\s]+(\d\d?(st|nd|rd|th)?[-/,\s]+(\d\d)?|\d\d)\d\d)"
)
LOOKS_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
    rf"|{_MONTH_FIRST})([T ]+\d\d?:.*)?$"
)
ANY_NUMBER = f"{reading.POINT_NUMBER}|{reading.COMMA_NUMBER}"
# Up to this many different numbers may be sizes or grades, and more are amounts.
MOST_CODES = 10
UNIT = re.compile(r"[-+\d.,]+\s*([^\W\d][^\s\\]{0,7}|°\w?)")


def infer_column(
    name: str, cells: pa.ChunkedArray, notation: Notation, chosen: str | None
) -> Column:
    """A column with a few odd cells is still one of numbers or dates: reading it names them."""
    return (
        infer_number(name, cells, notation, chosen)
        or _infer_date(name, cells, notation, chosen)
        or Column(name=name, kind="category")
    )


def infer_number(
    name: str, cells: pa.ChunkedArray, notation: Notation, chosen: str | None
) -> Column | None:
    if chosen not in (None, "number") or (not chosen and pa.types.is_boolean(cells.type)):
        return None
    if pa.types.is_duration(cells.type):  # Whose own unit differs from one frame to the next.
        return Column(name=name, kind="number", unit=reading.SECONDS)
    if reading.plain_numbers(cells, notation) is not None:
        return Column(name=name, kind="number", lenient=bool(chosen))
    text, counts = _filled_cells(cells, notation)
    unit = _unit(text) if chosen or len(text) > MOST_CODES else ""
    if chosen or _nearly_all(matches(reading.bare_numbers(text, unit), ANY_NUMBER), counts):
        return Column(name=name, kind="number", unit=unit, lenient=bool(chosen))
    return None


def stray_text(cells: pa.ChunkedArray, notation: Notation) -> str | None:
    """A cell that is no number, in a column of categories that may have been meant as numbers."""
    text, counts = _filled_cells(cells, notation)
    fits = matches(text, ANY_NUMBER)
    mixed = MOST_CODES < fits.sum() < len(fits) and 2 * counts[fits].sum() >= counts.sum()
    return text[np.where(fits, 0, counts).argmax()].as_py() if mixed else None


def _infer_date(
    name: str, cells: pa.ChunkedArray, notation: Notation, chosen: str | None
) -> Column | None:
    if chosen not in (None, "date"):
        return None
    if reading.is_date(cells.type):
        return Column(name=name, kind="date", lenient=bool(chosen))
    text, counts = _filled_cells(cells, notation)
    fits = matches(text, LOOKS_LIKE_A_DATE)
    if given := notation.dates:
        fits |= ~np.isnan(reading.parse_dates(text, given))
    if chosen or _nearly_all(fits, counts):
        form = _date_format(name, text, given)
        return Column(name=name, kind="date", date_format=form, lenient=bool(chosen))
    return None


def _filled_cells(cells: pa.ChunkedArray, notation: Notation) -> tuple[pa.Array, NDArray[np.int64]]:
    distinct = Distinct.of(cells, notation.missing)
    filled = distinct.filled
    return distinct.text.filter(filled), distinct.counts[filled]


def _nearly_all(fits: NDArray[np.bool_], counts: NDArray[np.int64]) -> bool:
    """True for 1, 2, 3 and so on with some `unknown`; false for 0, 1, 2 and many of `3+`."""
    odd = int((~fits).sum())
    if not fits.any():
        return False
    if counts[fits].sum() >= 0.9 * counts.sum() or counts[~fits].sum() == 1 < fits.sum():
        return True
    return odd <= 3 and bool(fits.sum() >= 5 * odd)


def _unit(text: pa.Array) -> str:
    """The text that follows nearly all of the numbers, such as kg."""
    some = text[:1000].to_pylist()
    units = Counter(found[1] for cell in some if (found := UNIT.fullmatch(cell)))
    return next((unit for unit, count in units.items() if count >= 0.9 * len(some)), "")


def _date_format(name: str, text: pa.Array, given: str | None) -> str | None:
    """The format of the dates that are not ISO 8601."""
    text = text.filter(~matches(text, f"^{reading.ISO_DATE}$"))
    if not len(text):
        return given
    if given and not np.isnan(reading.parse_dates(text, given)).all():
        return given
    spread = text.take(np.arange(0, len(text), 1 + len(text) // 2000))
    time = next((form for end, form in TIME_FORMATS.items() if matches(spread, end).any()), "")
    days = {form + time: reading.parse_dates(spread, form + time) for form in DATE_FORMATS}
    best, second, *_ = sorted(days, key=lambda form: np.isnan(days[form]).sum())
    if np.isnan(days[best]).all() and not matches(spread, LOOKS_LIKE_A_DATE).any():
        return given
    if np.isnan(days[best]).all():
        problem = "a date in an unknown form. Describe it in data.date_format, such as %d/%m/%Y."
        raise BadCell(name, spread[0].as_py(), problem)
    differs = np.abs(days[best] - days[second]) > 0
    if differs.any() and np.isnan(days[best]).sum() == np.isnan(days[second]).sum():
        raise BadCell(
            name,
            spread[differs.argmax()].as_py(),
            "where either the day or the month may come first. "
            f'Set "data.date_format={best}" or "data.date_format={second}".',
        )
    return best


QUANTILES = 100
MOST_WILD = 0.05
"""Of the cells that differ from the median. More than this are a part of the distribution."""
MIN_ORDINARY = 10
FLOAT32_WHOLE_NUMBERS = 2**24


def without_wild(values: Floats) -> Floats:
    """Drops the few values that lie many times farther from the median than all the others.

    Long tails have no such gap, so they keep the plain mean and deviation.
    """
    with np.errstate(over="ignore"):
        distances = np.abs(values - np.median(values))
        ordered = np.sort(distances[distances > 0])
        first = max(MIN_ORDINARY, len(ordered) - max(1, int(MOST_WILD * len(ordered))))
        # The others span up to twice their largest distance.
        gaps = np.flatnonzero(ordered[first:] > (2 * WILD_RANGES + 1) * ordered[first - 1 : -1])
    return values[distances < ordered[first + gaps[0]]] if len(gaps) else values


def needs_float64(values: Floats) -> bool:
    """True for epoch seconds, and whatever else float32 would blur."""
    mean, deviation = _moments(values)
    with np.errstate(over="ignore"):
        error = np.abs(values.astype(np.float32) - values).max()
    is_large_and_close = abs(mean) > max(FLOAT32_WHOLE_NUMBERS, 10 * deviation)
    return bool(deviation and error and (is_large_and_close or error > 1e-3 * deviation))


def fit_standard(values: Floats) -> dict[str, Any]:
    mean, deviation = _moments(values)
    return {"mean": mean, "scale": deviation or 1.0}


def fit_quantiles(values: Floats) -> dict[str, Any]:
    ordered = np.sort(values)
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, QUANTILES + 1).astype(int)])
    # Equal values share the middle of their ranks.
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / 2
    scores = [NormalDist().inv_cdf(rank / len(ordered)) for rank in ranks]
    return {"knots": tuple(knots.tolist()), "scores": tuple(scores)}


def _moments(values: Floats) -> tuple[float, float]:
    if values.min() == values.max():
        return float(values[0]), 0.0
    # The squares of 1e155 overflow. Dividing by a power of two changes no digit.
    unit = np.ldexp(0.5, np.frexp(np.abs(values).max())[1])
    return float((values / unit).mean() * unit), float((values / unit).std() * unit)
