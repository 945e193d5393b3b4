"""Decides what each column is, and fits its scaling or its categories, on training rows."""

import re
from collections import Counter
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.table import cells as reading
from pipeline.components.data.table.cells import (
    BadCell,
    DistinctCells,
    Floats,
    matches,
    model_precision,
    read_values,
)
from pipeline.components.data.table.columns import (
    ONE_HOT_LIMIT,
    OUTLIER_RANGES,
    Column,
    ColumnNotes,
    Notation,
)
from pipeline.components.data.table.options import TableOptions
from pipeline.components.tasks.regression import mean_and_deviation
from pipeline.core.errors import UserError

MAX_CATEGORIES = 50_000
MIN_CATEGORY_ROWS = 3
MIN_ID_ROWS = 20
LATEST_COUNTER_START = 10
"""A column that rises by one from a later start may hold years, ages or seconds."""
DAYS_IN_A_YEAR = 365.2425
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)|^index|^row.?(no|num|number)?)$|[a-z]I[dD]$")
# These scripts put no spaces between words, so two characters count as one.
WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|\pL[^\s\p{Han}\p{Hiragana}\p{Katakana}]*"
PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
QUANTILES = 100
MAX_OUTLIER_SHARE = 0.05
"""At most this share of the cells that differ from the median can be outliers."""
MIN_ORDINARY = 10
FLOAT32_WHOLE_NUMBERS = 2**24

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
            *("%a %b %d %Y", "%a, %b %d, %Y", "%A, %b %d, %Y", "%a, %d %b %Y"),
        )
    ),
)
_MONTH_FIRST = (
    r"(?i:((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may"
    r"|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
    r"[-/.,\s]+(\d\d?(st|nd|rd|th)?[-/,\s]+(\d\d)?|\d\d)\d\d)"
)
LOOKS_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    r"|([A-Za-z]{3}, )?\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
    rf"|{_MONTH_FIRST})([T, ]+\d\d?:.*)?$"
)
ANY_NUMBER = f"{reading.POINT_NUMBER}|{reading.COMMA_NUMBER}"
# Up to this many different numbers may be sizes or grades, and more are amounts.
MOST_CODES = 10
UNIT = re.compile(r"[-+\d.,]+\s*([^\W\d][^\s\\]{0,7}|°\w?)")


class _UselessColumn(Exception):
    """Raised, with the reason, for a column that has nothing to learn from."""


def fit_columns(
    rows: pa.Table,
    head: pa.Table,
    spec: TableOptions,
    notation: Notation,
    notes: ColumnNotes,
    reads_text: bool,
) -> list[Column]:
    """Returns the columns to use. `notes` gets the reason why each other one is ignored.

    `head` has the file's first rows, whether they are trained on, held out or skipped.
    """
    columns, kinds = [], spec.chosen_kinds()
    texts = [name for name in rows.column_names if kinds.get(name) == "text"]
    if texts and not reads_text:
        raise UserError(
            f"data.columns: '{texts[0]}' is text, which this model does not read. Choose one that "
            "does, such as model=huggingface, or another kind for the column."
        )
    if reads_text:
        free = [name for name in rows.column_names if name not in kinds]
        texts += _find_texts(rows.select(free), notation, must_find=not texts)
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        chosen = kinds.get(name)
        try:
            if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
                raise _UselessColumn("lists, records or bytes")
            if PANDAS_INDEX.fullmatch(name) and not chosen:
                raise _UselessColumn("an index")
            if name in texts:
                columns.append(Column(name=name, kind="text"))
                continue
            column = infer_column(name, cells, notation, chosen)
            if column.kind == "category":
                cell = None if chosen else _stray_text(cells, notation)
                if cell:
                    notes.mostly_numbers[name] = cell
                fitted = _fit_categories(DistinctCells.of(cells, notation.missing), bool(chosen))
            else:
                values = read_values(cells, column, notation)
                may_be_id = not chosen and column.kind == "number" and rows.num_columns > 1
                if may_be_id and _is_id(column, values, head[name], spec, notation):
                    raise _UselessColumn("a row number or ID")
                fitted = _fit_values(column, values, spec.numeric)
            columns.append(column.model_copy(update=fitted))
        except _UselessColumn as reason:
            notes.ignored[name] = str(reason)
    return columns


def infer_column(
    name: str, cells: pa.ChunkedArray, notation: Notation, chosen: str | None
) -> Column:
    """Decides the column's kind. A few odd cells do not change it: reading reports them later."""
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
    if pa.types.is_duration(cells.type):  # Frames store durations in different units.
        return Column(name=name, kind="number", unit=reading.SECONDS)
    if reading.plain_numbers(cells, notation) is not None:
        return Column(name=name, kind="number", lenient=bool(chosen))
    text, counts = _filled_cells(cells, notation)
    unit = _unit(text) if chosen or len(text) > MOST_CODES else ""
    if chosen or _nearly_all(matches(reading.bare_numbers(text, unit), ANY_NUMBER), counts):
        return Column(name=name, kind="number", unit=unit, lenient=bool(chosen))
    return None


def _stray_text(cells: pa.ChunkedArray, notation: Notation) -> str | None:
    """Returns the commonest cell that is not a number, if the column is mostly numbers."""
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
    if notation.dates:
        fits |= ~np.isnan(reading.parse_dates(text, notation.dates))
    if notation.version > 1 and not fits.any() and _are_times_of_day(text, counts):
        form: str | None = reading.TIME_OF_DAY
    elif chosen or _nearly_all(fits, counts):
        form = _date_format(name, text, notation.dates)
    else:
        return None
    return Column(name=name, kind="date", date_format=form, any_time=True, lenient=bool(chosen))


def _are_times_of_day(text: pa.Array, counts: NDArray[np.int64]) -> bool:
    """A single cell such as 45:30 shows that the column holds durations or ratios instead."""
    are_too_late = matches(text, r"^(2[4-9]|[3-9]\d|\d{3,}):|^\d+:[6-9]\d")
    are_too_late &= ~matches(text, "^24:00(:00)?$")
    return _nearly_all(matches(text, f"^{reading.TIME}$"), counts) and not are_too_late.any()


def _filled_cells(cells: pa.ChunkedArray, notation: Notation) -> tuple[pa.Array, NDArray[np.int64]]:
    distinct = DistinctCells.of(cells, notation.missing)
    filled = distinct.filled
    return distinct.text.filter(filled), distinct.counts[filled]


def _nearly_all(fits: NDArray[np.bool_], counts: NDArray[np.int64]) -> bool:
    """Returns whether the cells that do not fit are few enough to be mistakes.

    That holds for 1, 2, 3 and so on with some `unknown`, but not for 0, 1, 2 and many of `3+`.
    """
    odd = int((~fits).sum())
    if not fits.any():
        return False
    if counts[fits].sum() >= 0.9 * counts.sum() or counts[~fits].sum() == 1 < fits.sum():
        return True
    return odd <= 3 and bool(fits.sum() >= 5 * odd)


def _unit(text: pa.Array) -> str:
    """Returns the text that follows nearly all of the numbers, such as kg."""
    some = text[:1000].to_pylist()
    units = Counter(found[1] for found in map(UNIT.fullmatch, some) if found)
    return next((unit for unit, count in units.items() if count >= 0.9 * len(some)), "")


def _date_format(name: str, text: pa.Array, given: str | None) -> str | None:
    """Returns the format of the days that are not ISO 8601, whatever times follow them."""
    text = text.filter(~matches(text, rf"^(\d{{4}}-\d\d-\d\d)([T, ]+{reading.TIME})?$"))
    if not len(text) or (given and not np.isnan(reading.parse_dates(text, given)).all()):
        return given
    spread = text.take(np.arange(0, len(text), 1 + len(text) // 2000))
    untimed = pc.replace_substring_regex(spread, reading.DAY_AND_TIME, r"\1")
    # Each try takes milliseconds, so a format is skipped if no cell has its marks or its month.
    signs = set("".join(untimed.to_pylist()))
    has_words = any(map(str.isalpha, signs))
    days = dict.fromkeys(DATE_FORMATS, np.full(len(untimed), np.nan))
    for form in days:
        if set(form) & set("/-.,") <= signs and (has_words or "%b" not in form.lower()):
            days[form] = reading.parse_dates(untimed, form, any_time=False)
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


def _find_texts(rows: pa.Table, notation: Notation, must_find: bool) -> list[str]:
    """Returns the columns of free text. With `must_find`, the wordiest one is the fallback."""
    found, words = [], {}
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        if "string" not in str(cells.type) or pa.types.is_nested(cells.type):
            continue
        distinct = DistinctCells.of(cells, notation.missing)
        text = distinct.text.filter(distinct.filled)
        if len(text) < 2 or infer_column(name, cells, notation, None).is_scaled:
            continue
        words[name] = pc.mean(pc.count_substring_regex(text, WORD)).as_py()
        is_varied = len(text) > 0.5 * distinct.counts[distinct.filled].sum()
        if words[name] >= (1.5 if is_varied else 4 if len(text) > ONE_HOT_LIMIT else 8):
            found.append(name)
    if must_find and not found and max(words.values(), default=0) >= 1.5:
        return [max(words, key=words.__getitem__)]
    return found


def _is_id(
    column: Column, values: Floats, head: pa.ChunkedArray, spec: TableOptions, notation: Notation
) -> bool:
    """Returns whether the values count the rows, or are named like an ID and hardly repeat."""
    values = values[~np.isnan(values)] if notation.version > 1 else values
    if len(values) < MIN_ID_ROWS or (values != np.rint(values)).any():
        return False
    if ID_NAME.search(column.name):
        return len(np.unique(values)) > 0.9 * len(values)
    if notation.version > 1 and np.diff(values).min() >= 1:
        # The training rows may lack the start of the count, and most of its steps.
        first = read_values(head, column.model_copy(update={"lenient": True}), notation)
        if _counts_rows(first[~np.isnan(first)], spec.skip_rows or 0):
            return True
    return _counts_rows(values, 0)


def _counts_rows(values: Floats, rows_above: int) -> bool:
    """Missing rows leave holes in the count, but most of its steps are of one."""
    if len(values) < MIN_ID_ROWS or not 0 <= values[0] <= LATEST_COUNTER_START + rows_above:
        return False
    steps = np.diff(values)
    return bool(steps.min() == 1 and np.median(steps) == 1)


def _fit_categories(distinct: DistinctCells, chosen: bool) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for value, count in zip(distinct.categories().to_pylist(), distinct.counts, strict=True):
        counts[value] += int(count)
    if len(counts) == 1:
        raise _UselessColumn("empty" if "" in counts else "constant")
    filled, different = counts.total() - counts[""], len(counts.keys() - {""})
    share = 0.5 if different > ONE_HOT_LIMIT else 0.9
    if not chosen and filled >= MIN_ID_ROWS and different > share * filled:
        raise _UselessColumn("an ID or free text")
    ranked = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    if len(ranked) > ONE_HOT_LIMIT:
        # Rare values share code 0 with unseen ones, so that its embedding gets trained.
        ranked = [value for value in ranked if counts[value] >= MIN_CATEGORY_ROWS] or ranked
    spellings = distinct.text.filter(pc.not_equal(distinct.text, distinct.composed().text))
    return {"values": tuple(sorted(ranked)), "spellings": tuple(sorted(spellings.to_pylist()))}


def _fit_values(column: Column, values: Floats, numeric: str) -> dict[str, Any]:
    known = values[np.isfinite(values)]
    if not len(known):
        raise _UselessColumn("empty")
    fitted: dict[str, Any] = {"has_gaps": len(known) < len(values)}
    known = without_outliers(known)
    if column.kind == "number":
        fitted["float64"] = _needs_float64(known)
        known = model_precision(column.model_copy(update=fitted), known)
    varies = known.min() < known.max()
    if not (varies or fitted["has_gaps"]):
        raise _UselessColumn("constant")
    fitted |= {"low": float(known.min()), "high": float(known.max())}
    if column.kind == "date":
        # A cycle is left out where the data covers too little of it to learn.
        periods = [period for period in (DAYS_IN_A_YEAR, 7.0) if np.ptp(known) >= period / 2]
        fitted["periods"] = (*periods, 1.0) if (known % 1).any() else tuple(periods)
    if numeric == "quantile" and column.kind == "number" and varies:
        return fitted | _fit_quantiles(known)
    mean, deviation = _moments(known)
    return fitted | {"mean": mean, "scale": deviation or 1.0}


def without_outliers(values: Floats) -> Floats:
    """Drops the few values that lie many times farther from the median than all the others.

    Long tails have no such gap, so they keep the plain mean and deviation.
    """
    with np.errstate(over="ignore"):
        distances = np.abs(values - np.median(values))
        ordered = np.sort(distances[distances > 0])
        first = max(MIN_ORDINARY, len(ordered) - max(1, int(MAX_OUTLIER_SHARE * len(ordered))))
        # The range of the ordinary values is up to twice their largest distance from the median.
        gaps = np.flatnonzero(ordered[first:] > (2 * OUTLIER_RANGES + 1) * ordered[first - 1 : -1])
    return values[distances < ordered[first + gaps[0]]] if len(gaps) else values


def _needs_float64(values: Floats) -> bool:
    """Returns whether float32 would blur the values, as it does epoch seconds."""
    mean, deviation = _moments(values)
    with np.errstate(over="ignore"):
        error = np.abs(values.astype(np.float32) - values).max()
    is_large_and_close = abs(mean) > max(FLOAT32_WHOLE_NUMBERS, 10 * deviation)
    return bool(deviation and error and (is_large_and_close or error > 1e-3 * deviation))


def _fit_quantiles(values: Floats) -> dict[str, Any]:
    ordered = np.sort(values)
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, QUANTILES + 1).astype(int)])
    # Equal values share the middle of their ranks.
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / 2
    scores = [NormalDist().inv_cdf(rank / len(ordered)) for rank in ranks]
    return {"knots": tuple(knots.tolist()), "scores": tuple(scores)}


def _moments(values: Floats) -> tuple[float, float]:
    if values.min() == values.max():
        return float(values[0]), 0.0
    mean, deviation = mean_and_deviation(values)
    return float(mean), float(deviation)
