"""Decides what each column is, and fits its scaling or its categories, on training rows."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.components.data.table import infer as scaling
from pipeline.components.data.table.cells import Distinct, Floats, read_values
from pipeline.components.data.table.columns import ONE_HOT_LIMIT, Column, Notation, Notes
from pipeline.components.data.table.encode import model_precision
from pipeline.components.data.table.infer import infer_column, stray_text
from pipeline.components.data.table.specs import TableData
from pipeline.core.errors import UserError

MAX_CATEGORIES = 50_000
MIN_CATEGORY_ROWS = 3
MIN_ID_ROWS = 20
DAYS_IN_A_YEAR = 365.2425
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)|^index|^row.?(no|num|number)?)$|[a-z]I[dD]$")
# These scripts put no spaces between words, so two characters count as one.
WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|\pL[^\s\p{Han}\p{Hiragana}\p{Katakana}]*"
PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")


class Useless(Exception):
    """The column has nothing to learn from, for the reason given."""


def fit_columns(
    rows: pa.Table, spec: TableData, notation: Notation, notes: Notes, reads_text: bool
) -> list[Column]:
    """The columns to use. `notes` gets the reason for each of the others."""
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
                raise Useless("lists, records or bytes")
            if PANDAS_INDEX.fullmatch(name) and not chosen:
                raise Useless("an index")
            if name in texts:
                columns.append(Column(name=name, kind="text"))
                continue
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


def _find_texts(rows: pa.Table, notation: Notation, must_find: bool) -> list[str]:
    """Columns of words that vary too much to be categories, or else the one with most words."""
    found, words = [], {}
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        if "string" not in str(cells.type) or pa.types.is_nested(cells.type):
            continue
        distinct = Distinct.of(cells, notation.missing)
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
