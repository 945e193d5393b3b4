"""Reads a DataFrame for an MLflow model. Exports copy this file, so it imports nothing of ours."""

import re
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def read(frame: Any, settings: dict[str, Any]) -> dict[str, NDArray[Any]]:
    notation = settings["notation"]
    columns = sorted(settings["columns"], key=lambda column: column["kind"] == "text")
    return {c["name"]: _feed(frame[c["name"]], c | notation) for c in columns}


def _feed(cells: Any, column: dict[str, Any]) -> NDArray[Any]:
    """Converts a column of any type to numbers with NaN for a gap, or to text with "" for one."""
    if column["kind"] != "number":
        codes, distinct = cells.factorize()  # A gap has the code -1.
        texts = np.array([*(_text(cell, column) for cell in distinct), ""], object)
        return np.asarray(texts[codes])
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, distinct = cells.factorize()
        values = np.array([*(_number(cell, column) for cell in distinct), np.nan])[codes]
    if column["float64"]:
        return np.asarray(values)
    if column["low"] is not None:  # A huge number is an outlier, and not a gap.
        largest = np.finfo(np.float32).max
        values = np.where(np.isinf(values), values, values.clip(-largest, largest))
    return np.asarray(values, np.float32)


def _number(cell: Any, column: dict[str, Any]) -> float:
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if not isinstance(cell, str):
        return float(cell)
    text = cell.strip()
    if text in column["missing"] or (column["lenient"] and not re.search(r"\d", text)):
        return np.nan
    # Where the training file had decimal commas, 1.234 may be over a thousand.
    fraction = r"(\.\d*)?" if column["decimal"] in (None, "point") else ""
    if not re.fullmatch(rf"[+-]?\d+{fraction}([eE][+-]?\d+)?", text):
        raise ValueError(f"The column {column['name']!r} holds {cell!r}. Give it as a number.")
    return float(text)


def _text(cell: Any, column: dict[str, Any]) -> str:
    if isinstance(cell, date):
        return cell.isoformat()
    is_float = isinstance(cell, float | np.floating)
    text = np.format_float_positional(cell, trim="-") if is_float else str(cell).strip()
    if form := column["date_format"]:
        plain = re.sub(r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b", r"\1\2", text)  # 1st and Sept.
        moment = pd.to_datetime(plain, format=form, utc=True, errors="coerce")
        return text if moment is pd.NaT else str(moment.isoformat())
    return "" if column["kind"] == "text" and text in column["missing"] else text
