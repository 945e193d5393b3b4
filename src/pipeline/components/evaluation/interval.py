"""Says how sure it is that one model's score on some rows differs from another's on the same rows.

The interval is the paired percentile bootstrap's. Each resample scores both models afresh, so it
also holds for a metric that is no mean over rows, such as AUROC, F1 or r2.
"""

import io
import math
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.core.plugin.task import to_double

RESAMPLES = 2000
CONFIDENCE = 0.95
MOST_UNDEFINED = 0.01
"""The share of resamples that may have no score, as r2 has none for a constant target."""


class Interval(NamedTuple):
    first: float
    second: float
    low: float
    high: float
    """The ends are those of the first score minus the second. They are NaN if it is undefined."""


class Scorer:
    """Computes one of an evaluator's metrics on any rows, from outputs that were kept."""

    def __init__(self, evaluator: Evaluator, metric: str) -> None:
        self._evaluator, self._metric = evaluator, metric

    def kept(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns what to keep of a batch's outputs. A language model's would fill the memory."""
        if self._metric in self._evaluator._summed:
            return to_double(self._evaluator._task.terms(outputs, targets))
        return outputs

    def __call__(self, kept: Tensor, targets: Tensor, weights: Tensor | None) -> float:
        evaluator, name = self._evaluator, self._metric
        if name in evaluator._summed:
            means = kept.mean(0) if weights is None else weights.double() @ kept / weights.sum()
            return evaluator._task.scores(means)[evaluator._summed[name]]
        if name == "loss":
            return float(evaluator._loss(kept, targets, weights))
        if not kept.isfinite().all():
            return math.nan
        metric = next(metric for metric in evaluator._metrics if name in metric.keys)
        predicted, actual = evaluator._task.metric_inputs(kept, targets)
        if weights is not None:
            weights = weights.repeat_interleave(len(actual) // len(weights))
        metric.reset(kept.device)
        metric.update(predicted, actual, weights)
        return metric.compute()[name]


@torch.no_grad()
def paired_interval(
    score: Callable[[Tensor, Tensor, Tensor | None], float],
    first: Tensor,
    second: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    groups: NDArray[Any] | None = None,
) -> Interval:
    """Rows of one group are drawn together, since they do not vary independently."""
    units = np.arange(len(targets)) if groups is None else np.unique(groups, return_inverse=True)[1]
    count, random = int(units.max()) + 1, np.random.default_rng(0)
    scores = score(first, targets, weights), score(second, targets, weights)
    differences = np.empty(RESAMPLES)
    with redirect_stderr(io.StringIO()):  # A metric warns of each class that a resample lacks.
        for number in range(RESAMPLES):
            times = np.bincount(random.integers(count, size=count), minlength=count)
            rows = torch.from_numpy(np.repeat(np.arange(len(units)), times[units]))
            drawn = targets[rows], None if weights is None else weights[rows]
            differences[number] = score(first[rows], *drawn) - score(second[rows], *drawn)
    is_defined = np.isfinite(differences)
    if is_defined.mean() < 1 - MOST_UNDEFINED:
        return Interval(*scores, math.nan, math.nan)
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(differences[is_defined], [tail, 1 - tail]).tolist()
    return Interval(*scores, low, high)
