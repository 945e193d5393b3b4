"""Gives each column of a DataFrame a type that Arrow holds, for training and prediction alike."""

from typing import Any

import pandas as pd
import pyarrow as pa


def plain_column(cells: Any) -> Any:
    """Intervals become their text, as do numbers that are mixed with text such as "?"."""
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    if isinstance((cells.cat.categories if is_categorical else cells).dtype, pd.IntervalDtype):
        return cells.map(str, na_action="ignore").astype("string")
    try:
        pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return cells.astype("string")
    return cells


def storable(frame: Any) -> Any:
    plain = frame.copy(deep=False)
    for name in frame:
        cells = plain[name] = plain_column(frame[name])
        is_mixed = pd.api.types.infer_dtype(cells).startswith("mixed")
        if is_mixed and not pa.types.is_nested(pa.array(cells, from_pandas=True).type):
            plain[name] = cells.astype("string")
    return plain
