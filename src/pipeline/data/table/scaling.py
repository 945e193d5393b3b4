"""Fits the scale of a column of numbers or dates, so that no wild cell decides it."""

from statistics import NormalDist
from typing import Any

import numpy as np

from pipeline.data.table.cells import Floats
from pipeline.data.table.columns import WILD_RANGES

QUANTILES = 100
MOST_WILD = 0.05
"""Of the cells that differ from the median. More than this are a part of the distribution."""
MIN_ORDINARY = 10
FLOAT32_WHOLE_NUMBERS = 2**24


def without_wild(values: Floats) -> Floats:
    """Drops the few values that lie many times farther from the median than all the others.

    Long tails have no such gap, so they keep the plain mean and deviation.
    """
    with np.errstate(over="ignore"):
        distances = np.abs(values - np.median(values))
        ordered = np.sort(distances[distances > 0])
        first = max(MIN_ORDINARY, len(ordered) - max(1, int(MOST_WILD * len(ordered))))
        # The others span up to twice their largest distance.
        gaps = np.flatnonzero(ordered[first:] > (2 * WILD_RANGES + 1) * ordered[first - 1 : -1])
    return values[distances < ordered[first + gaps[0]]] if len(gaps) else values


def needs_float64(values: Floats) -> bool:
    """True for epoch seconds, and whatever else float32 would blur."""
    mean, deviation = _moments(values)
    with np.errstate(over="ignore"):
        error = np.abs(values.astype(np.float32) - values).max()
    is_large_and_close = abs(mean) > max(FLOAT32_WHOLE_NUMBERS, 10 * deviation)
    return bool(deviation and error and (is_large_and_close or error > 1e-3 * deviation))


def fit_standard(values: Floats) -> dict[str, Any]:
    mean, deviation = _moments(values)
    return {"mean": mean, "scale": deviation or 1.0}


def fit_quantiles(values: Floats) -> dict[str, Any]:
    ordered = np.sort(values)
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, QUANTILES + 1).astype(int)])
    # Equal values share the middle of their ranks.
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / 2
    scores = [NormalDist().inv_cdf(rank / len(ordered)) for rank in ranks]
    return {"knots": tuple(knots.tolist()), "scores": tuple(scores)}


def _moments(values: Floats) -> tuple[float, float]:
    if values.min() == values.max():
        return float(values[0]), 0.0
    # The squares of 1e155 overflow. Dividing by a power of two changes no digit.
    unit = np.ldexp(0.5, np.frexp(np.abs(values).max())[1])
    return float((values / unit).mean() * unit), float((values / unit).std() * unit)
