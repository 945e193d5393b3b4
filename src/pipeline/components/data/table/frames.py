"""Converts DataFrames and other rows in memory to types that Arrow can hold."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from pipeline.components.data.table.cells import from_series, plain_column
from pipeline.components.data.table.columns import Preprocessing
from pipeline.components.data.table.encode import find_columns
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Schema


def read_in_memory(source: Any, schema: Schema) -> Iterator[pa.Table]:
    """Yields the rows of a DataFrame, a list of dicts or the like as one Arrow table."""
    if isinstance(source, pa.Table):
        yield source
        return
    frame = _frame(source)
    if frame.shape == (0, 0):
        return
    wanted = [column.name for column in Preprocessing.of(schema).columns]
    places = find_columns(wanted, [str(name) for name in frame.columns], "the rows")
    yield pa.table([from_series(frame.iloc[:, place]) for place in places], names=wanted)


def _frame(source: Any) -> Any:
    if hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.DataFrame | pd.Series):
        return pa.table(source).to_pandas()
    is_one_row = isinstance(source, pd.Series) or (
        isinstance(source, Mapping) and not any(map(pd.api.types.is_list_like, source.values()))
    )
    try:
        frame = pd.DataFrame([source] if is_one_row else source)
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read the rows as a table: {error}") from error
    is_unnamed = isinstance(frame.columns, pd.RangeIndex) and not isinstance(source, pd.DataFrame)
    if len(frame) and is_unnamed:
        raise UserError("This run takes named columns: give a DataFrame or a list of dicts.")
    return frame


def storable(frame: Any) -> Any:
    """Returns a copy of the frame that can be saved as Parquet."""
    plain = frame.copy(deep=False)
    for name in frame:
        cells = plain[name] = plain_column(frame[name])
        if pd.api.types.infer_dtype(cells).startswith("mixed"):
            plain[name] = cells.astype("string")
    return plain
