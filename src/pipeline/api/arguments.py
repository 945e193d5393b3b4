"""Turns what Python callers give into the overrides that the commands take."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.config.overrides import HYDRA_FUNCTION, override_key, quote
from pipeline.errors import UserError
from pipeline.record.frames import store_frame

if TYPE_CHECKING:
    import pandas as pd

Overrides = Iterable[str] | Mapping[str, Any]


def as_overrides(
    overrides: Overrides, data: pd.DataFrame | None = None, *, sweeps: bool = False
) -> list[str]:
    """With `sweeps`, a tuple or a range in a mapping gives the values to sweep over."""
    if isinstance(overrides, str):
        raise UserError('Give the overrides as a list: ["optimizer=sgd", "seed=1"], or as a dict.')
    if isinstance(overrides, Mapping):
        texts = [_override(key, value, sweeps) for key, value in overrides.items()]
    else:
        texts = list(overrides)
    if data is None:
        return texts
    if "data.path" in map(override_key, texts):
        raise UserError("Give either the DataFrame or data.path, not both.")
    return ["data=table", f"data.path={quote(_store_frame(data))}", *texts]


def _override(key: str, value: Any, sweeps: bool) -> str:
    if key.startswith("~") and value is None:
        return key
    if sweeps and isinstance(value, tuple | range):
        if not value:
            raise UserError(f"{key}: there is no value to sweep over.")
        return f"{key}={','.join(_typed(key, item) for item in value)}"
    if sweeps and isinstance(value, str) and HYDRA_FUNCTION.match(value):
        return f"{key}={value}"
    return f"{key}={_typed(key, value)}"


def _typed(key: str, value: Any) -> str:
    """The value in Hydra's grammar."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return quote(f"{value.__module__}.{value.__qualname__}")
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        value = value.tolist()
    match value:
        case None:
            return "null"
        case bool() | int() | float():
            return str(value).lower()
        case str() | os.PathLike():
            return quote(str(os.fspath(value)))
        case Mapping():
            return f"{{{','.join(f'{name}:{_typed(key, item)}' for name, item in value.items())}}}"
        case list() | tuple() | range():
            return f"[{','.join(_typed(key, item) for item in value)}]"
    raise UserError(
        f"{key}: a config cannot hold a {type(value).__name__}. Give numbers, text, lists and "
        "dicts, or a class as a _target_. A DataFrame goes in the keyword `data`."
    )


def _store_frame(frame: pd.DataFrame) -> str:
    import pandas as pd

    from pipeline.data.table.frames import storable

    if not isinstance(frame, pd.DataFrame):
        raise UserError(f"data: give a pandas DataFrame, not a {type(frame).__name__}.")
    frame = frame.rename(columns=str)
    if frame.columns.nlevels > 1 or frame.columns.has_duplicates:
        raise UserError("data: give each column of the DataFrame one name of its own.")
    return store_frame(storable(frame).to_parquet(index=False)).as_posix()
