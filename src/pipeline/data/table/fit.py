"""Decides what each column is, and fits its scaling or its categories, on training rows."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.table import scaling
from pipeline.data.table.cells import Distinct, Floats, read_values
from pipeline.data.table.columns import ONE_HOT_LIMIT, Column, Notation
from pipeline.data.table.encode import model_precision
from pipeline.data.table.infer import infer_column, stray_text
from pipeline.data.table.notes import Notes
from pipeline.data.table.specs import Table

MAX_CATEGORIES = 50_000
MIN_CATEGORY_ROWS = 3
MIN_ID_ROWS = 20
DAYS_IN_A_YEAR = 365.2425
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)|^index|^row.?(no|num|number)?)$|[a-z]I[dD]$")
PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")


class Useless(Exception):
    """The column has nothing to learn from, for the reason given."""


def fit_columns(rows: pa.Table, spec: Table, notation: Notation, notes: Notes) -> list[Column]:
    """The columns to use. `notes` gets the reason for each of the others."""
    columns, kinds = [], spec.chosen_kinds()
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        chosen = kinds.get(name)
        try:
            if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
                raise Useless("lists, records or bytes")
            if PANDAS_INDEX.fullmatch(name) and not chosen:
                raise Useless("an index")
            column = infer_column(name, cells, notation, chosen)
            if column.kind == "category":
                if not chosen and (cell := stray_text(cells, notation)):
                    notes.mostly_numbers[name] = cell
                fitted = _fit_categories(Distinct.of(cells, notation.missing), bool(chosen))
            else:
                values = read_values(cells, column, notation)
                if not chosen and column.kind == "number" and _is_id(name, values, rows):
                    raise Useless("a row number or ID")
                fitted = _fit_values(column, values, spec.numeric)
            columns.append(column.model_copy(update=fitted))
        except Useless as reason:
            notes.ignored[name] = str(reason)
    return columns


def _is_id(name: str, values: Floats, rows: pa.Table) -> bool:
    """Whole numbers that hardly repeat, and that are named like an ID or just count the rows."""
    if len(values) < MIN_ID_ROWS or rows.num_columns == 1 or (values != np.rint(values)).any():
        return False
    if ID_NAME.search(name):
        return len(np.unique(values)) > 0.9 * len(values)
    # Other splits and skipped rows leave holes in the count, but most steps are of one.
    steps = np.diff(values)
    return bool(0 <= values[0] <= 10 and steps.min() == 1 and np.median(steps) == 1)


def _fit_categories(distinct: Distinct, chosen: bool) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for value, count in zip(distinct.categories().to_pylist(), distinct.counts, strict=True):
        counts[value] += int(count)
    if len(counts) == 1:
        raise Useless("empty" if "" in counts else "constant")
    filled, different = counts.total() - counts[""], len(counts.keys() - {""})
    share = 0.5 if different > ONE_HOT_LIMIT else 0.9
    if not chosen and filled >= MIN_ID_ROWS and different > share * filled:
        raise Useless("an ID or free text")
    ranked = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    if len(ranked) > ONE_HOT_LIMIT:
        # The rare ones share code 0, which so learns to stand for unseen ones.
        ranked = [value for value in ranked if counts[value] >= MIN_CATEGORY_ROWS] or ranked
    return {"values": tuple(sorted(ranked))}


def _fit_values(column: Column, values: Floats, numeric: str) -> dict[str, Any]:
    known = values[np.isfinite(values)]
    if not len(known):
        raise Useless("empty")
    fitted: dict[str, Any] = {"has_gaps": len(known) < len(values)}
    known = scaling.without_wild(known)
    if column.kind == "number":
        fitted["float64"] = scaling.needs_float64(known)
        known = model_precision(column.model_copy(update=fitted), known)
    varies = known.min() < known.max()
    if not (varies or fitted["has_gaps"]):
        raise Useless("constant")
    fitted |= {"low": float(known.min()), "high": float(known.max())}
    if column.kind == "date":
        # A cycle is left out where the data covers too little of it to learn.
        periods = [period for period in (DAYS_IN_A_YEAR, 7.0) if np.ptp(known) >= period / 2]
        fitted["periods"] = (*periods, 1.0) if (known % 1).any() else tuple(periods)
    if numeric == "quantile" and column.kind == "number" and varies:
        return fitted | scaling.fit_quantiles(known)
    return fitted | scaling.fit_standard(known)
