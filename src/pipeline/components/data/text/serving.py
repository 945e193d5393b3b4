"""Reads a DataFrame for an MLflow model. Exports copy this file, so it imports nothing of ours."""

from typing import Any


def read(frame: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return {"text": frame["text"].fillna("").astype(str).to_numpy(object)}
