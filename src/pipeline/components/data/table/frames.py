"""Gives each column of a DataFrame a type that Arrow holds, for training and prediction alike."""

from typing import Any

import pandas as pd
import pyarrow as pa


def plain_column(cells: Any) -> Any:
    """Intervals and lists become their text, as do numbers mixed with text such as "?"."""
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


def storable(frame: Any) -> Any:
    plain = frame.copy(deep=False)
    for name in frame:
        cells = plain[name] = plain_column(frame[name])
        if pd.api.types.infer_dtype(cells).startswith("mixed"):
            plain[name] = cells.astype("string")
    return plain
