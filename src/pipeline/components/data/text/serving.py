"""Reads a DataFrame for an MLflow model. Each holds a copy, so this imports nothing of ours."""

from typing import Any


def read(frame: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return {"text": frame["text"].fillna("").astype(str).to_numpy(object)}
