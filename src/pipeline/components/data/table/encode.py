"""Turns raw rows into the model's inputs. `onnx_front` does the same inside an ONNX file."""

import functools
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.table.cells import (
    BadCell,
    DistinctCells,
    Floats,
    as_feed,
    as_text,
    model_precision,
    read_values,
    timestamps,
)
from pipeline.components.data.table.columns import (
    OUTLIER_RANGES,
    Column,
    Notation,
    Preprocessing,
    kind_override,
    list_override,
)
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.data import Schema

Inputs = NDArray[np.float32]
Lookup = tuple[pa.Array, NDArray[np.int64]]
"""A column's spellings, and the code of each, followed by 0 for any other."""
FAR_RANGES = 0.5
"""A value is far if it lies this share of the training range outside that range."""
UNSEEN = "with a category that training did not have"
UNSEEN_OR_RARE = "with a category that was unseen or rare in training"
NEW_GAP = "with a gap, where training had none"
FAR = "with a value far outside the training range"
OUTLIER = "with a value so far outside the training range that it is read as the range's end"


class UnusualCounts(Counter[tuple[str, str]]):
    """Counts the rows that are unlike the training rows, by column and by reason."""

    def lines(self) -> list[str]:
        return [
            f"column '{name}': {count:,} row{'s' * (count != 1)} {what}."
            for (name, what), count in self.most_common()
            if count
        ]


def encode(schema: Schema, rows: pa.Table, unusual: UnusualCounts | None = None) -> Inputs:
    """Returns the dense inputs, followed by a code for each embedded category column.

    Extra columns are ignored. `unusual` counts the cells that are unlike those of training.
    """
    columns, notation, lookups = _prepared(json.dumps(schema.preprocessing))
    unusual = UnusualCounts() if unusual is None else unusual
    inputs = np.zeros((len(rows), sum(column.width for column in columns)), np.float32)
    first = 0
    for column, cells in zip(columns, _select(rows, columns), strict=True):
        if column.kind == "category":
            distinct = DistinctCells.of(cells, notation.missing)
            codes = _codes(column, distinct, lookups[column.name], unusual)
            if column.embedded:
                inputs[:, first] = codes
            else:
                known = np.flatnonzero(codes)
                inputs.reshape(-1)[known * inputs.shape[1] + codes[known] + (first - 1)] = 1
        else:
            try:
                values = model_precision(column, read_values(cells, column, notation))
            except BadCell as error:
                raise UserError(describe_bad_cell(error)) from error
            _count_unusual(column, values, unusual)
            for offset, feature in enumerate(_features(column, values)):
                inputs[:, first + offset] = feature
        first += column.width
    return inputs


def onnx_feeds(schema: Schema, rows: pa.Table) -> dict[str, NDArray[Any]]:
    """Returns the ONNX file's inputs, text columns last. Categories stay as the file has them."""
    preprocessing = Preprocessing.of(schema)
    columns = [*preprocessing.encoded, *preprocessing.texts]
    feeds = {}
    for column, cells in zip(columns, _select(rows, columns), strict=True):
        if column.kind == "category":
            feeds[column.name] = np.asarray(as_text(cells))
        else:
            feeds[column.name] = as_feed(cells, column, preprocessing.notation)
    return feeds


def typed_columns(rows: pa.Table, columns: Sequence[Column], notation: Notation) -> pa.Table:
    """Selects these columns, and parses their numbers and dates with the file's notation."""
    typed = {}
    for column, cells in zip(columns, _select(rows, columns), strict=True):
        if column.is_scaled:
            values = read_values(cells, column, notation)
            cells = timestamps(values) if column.kind == "date" else pa.array(values)
        typed[column.name] = cells
    return pa.table(typed)


def find_columns(wanted: Sequence[str], names: Sequence[str], place: str) -> list[int]:
    """Returns each wanted column's position. Case and spaces count only to tell two apart."""
    taken = set(wanted)
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in taken:
            loose.setdefault(name_key(name), []).append(position)
    positions = []
    for name in wanted:
        found = exact.get(name) or loose.get(name_key(name))
        if not found:
            others = [other for other in names if other and other not in taken]
            hint = suggest(name, others)
            if not hint.endswith("?"):
                hint = "Add it, empty if its values are unknown."
            raise UserError(f"The column '{name}' is missing from {place}. {hint}")
        if len(found) > 1:
            raise UserError(f"Two columns are named '{name}' in {place}. Rename or remove one.")
        positions.append(found[0])
    return positions


def name_key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("_", " ")


@functools.lru_cache(maxsize=1)
def _prepared(stored: str) -> tuple[list[Column], Notation, dict[str, Lookup]]:
    """Caches the look-up tables, which take longer to build than a chunk takes to encode."""
    preprocessing, lookups = Preprocessing.model_validate_json(stored), {}
    for column in preprocessing.columns:
        if column.kind == "category":
            codes = column.codes(preprocessing.notation.missing)
            lookups[column.name] = pa.array(list(codes)), np.array([*codes.values(), 0])
    return preprocessing.input_order, preprocessing.notation, lookups


def _codes(
    column: Column, distinct: DistinctCells, lookup: Lookup, unusual: UnusualCounts
) -> NDArray[np.int64]:
    spellings, codes = lookup
    found = pc.index_in(distinct.categories(), spellings).fill_null(len(spellings))
    codes = codes[found.to_numpy()]
    if not codes.all():
        is_gap, counts = np.asarray(pc.equal(distinct.text, "")), distinct.counts * (codes == 0)
        unseen = UNSEEN_OR_RARE if column.embedded else UNSEEN
        unusual[column.name, unseen] += int(counts[~is_gap].sum())
        unusual[column.name, NEW_GAP] += int(counts[is_gap].sum())
    return np.asarray(codes[distinct.indices])


def _select(rows: pa.Table, columns: Sequence[Column]) -> list[pa.ChunkedArray]:
    positions = find_columns([column.name for column in columns], rows.column_names, "the rows")
    return [rows.column(position) for position in positions]


def _features(column: Column, values: Floats) -> list[NDArray[Any]]:
    if column.knots:
        features = [np.interp(values, column.knots, column.scores)]
    else:
        features = [(column.clip_outliers(values) - column.mean) / column.scale]
    for period in column.periods:
        turns = values / period
        angle = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
        features += [np.sin(angle), np.cos(angle)]
    gaps = ~np.isfinite(values)
    for feature in features:
        feature[gaps] = 0
    return [*features, gaps] if column.has_gaps else features


def _count_unusual(column: Column, values: Floats, unusual: UnusualCounts) -> None:
    least, most = column.limits(FAR_RANGES)
    far = values[(values < least) | (values > most)]
    if len(far):
        least, most = column.limits(OUTLIER_RANGES)
        outliers = int(((far < least) | (far > most)).sum())
        unusual[column.name, FAR] += len(far) - outliers
        unusual[column.name, OUTLIER] += outliers
    if not column.has_gaps:
        unusual[column.name, NEW_GAP] += int((~np.isfinite(values)).sum())


def describe_bad_cell(error: BadCell) -> str:
    """Returns the error's message, with the overrides that would settle it."""
    if not error.kind:
        return str(error)
    return (
        f"{error} Correct the cell, or train with one of these:\n"
        f"  {list_override('data.missing', error.cell[:200])} to count it as missing\n"
        f"  {kind_override(error.column, error.kind)} to count all such cells as missing\n"
        f"  {kind_override(error.column, 'category')} to read the column as categories"
    )
