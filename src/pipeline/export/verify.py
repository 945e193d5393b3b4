"""Compares a reloaded export with the trained model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.errors import RunError
from pipeline.export.answers import Answering, to_arrays
from pipeline.plugin.exporter import ExportContext, Reloaded

BATCH_SIZES = (1, 2, 37)
TOLERANCE = 1e-4


def require_sample(context: ExportContext) -> None:
    if context.sample is None:
        raise RunError(
            "there is no sample input to trace and check the model with, because the data's "
            "batches do not begin with one tensor. Set exporter=[] and use model.safetensors."
        )


def verify(reloaded: Reloaded, context: ExportContext) -> None:
    """Raises RunError unless the two agree on real rows at each batch size."""
    require_sample(context)
    for size in BATCH_SIZES:
        indices = np.arange(size) % len(context.sample)
        is_array = isinstance(context.sample, np.ndarray)
        rows = context.sample[indices] if is_array else context.sample.take(indices)
        with torch.no_grad():
            outputs = context.model(context.inputs[indices])
            given = reloaded(rows, context.inputs[indices])
        try:
            if isinstance(given, Mapping):
                _compare_answers(given, outputs, context)
            else:
                _compare("output", np.asarray(given), np.asarray(outputs))
        except _Mismatch as mismatch:
            raise RunError(
                f"the reloaded export differs from the trained model at batch size {size}: "
                f"{mismatch}."
            ) from None


class _Mismatch(Exception):
    pass


def _compare_answers(given: Mapping[str, Any], outputs: Any, context: ExportContext) -> None:
    decoded = Answering(context.model, context.schema).decode(outputs)
    expected = to_arrays(decoded, context.schema)
    if "prediction" not in given:
        raise _Mismatch("it gives no `prediction`")
    for name in sorted(given.keys() & expected.keys(), key="prediction".__eq__):
        if name == "prediction" and "logits" in expected:
            _compare_choices(np.asarray(given[name]), expected[name], expected["logits"])
        else:
            _compare(name, np.asarray(given[name]), expected[name])


def _compare(name: str, given: NDArray[Any], expected: NDArray[Any]) -> None:
    _compare_shapes(name, given, expected)
    if np.isnan(expected).any():
        raise RunError("the trained model answers NaN on its own training rows.")
    allowed = TOLERANCE * _scale(expected)
    differs = ~np.isclose(given, expected, rtol=0, atol=allowed)
    if differs.any():
        gap = np.abs(given[differs].astype(float) - expected[differs]).max()
        raise _Mismatch(f"`{name}` is off by {gap:.3g}, where {allowed:.3g} is allowed")


def _compare_choices(given: NDArray[Any], expected: NDArray[Any], logits: NDArray[Any]) -> None:
    _compare_shapes("prediction", given, expected)
    # Rounding may decide a near tie either way.
    lead = np.diff(np.sort(logits)[..., -2:])[..., 0]
    wrong = (given != expected) & ~(lead <= 2 * TOLERANCE * _scale(logits))
    if wrong.any():
        raise _Mismatch(f"it predicts {given[wrong].item(0)!r}, not {expected[wrong].item(0)!r}")


def _compare_shapes(name: str, given: NDArray[Any], expected: NDArray[Any]) -> None:
    if given.shape != expected.shape:
        raise _Mismatch(f"`{name}` has shape {given.shape}, not {expected.shape}")


def _scale(values: NDArray[Any]) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
