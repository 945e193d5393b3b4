"""Torchmetrics takes no row weights, so scikit-learn's equivalents stand in for weighted rows."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pipeline.plugin.schema import Schema
from pipeline.tasks import task_of

EQUIVALENTS = {
    "Accuracy": "accuracy_score",
    "AUROC": "roc_auc_score",
    "AveragePrecision": "average_precision_score",
    "CohenKappa": "cohen_kappa_score",
    "F1Score": "f1_score",
    "FBetaScore": "fbeta_score",
    "JaccardIndex": "jaccard_score",
    "MatthewsCorrCoef": "matthews_corrcoef",
    "Precision": "precision_score",
    "Recall": "recall_score",
    "ExplainedVariance": "explained_variance_score",
    "MeanAbsoluteError": "mean_absolute_error",
    "MeanAbsolutePercentageError": "mean_absolute_percentage_error",
    "MeanSquaredError": "mean_squared_error",
    "MeanSquaredLogError": "mean_squared_log_error",
    "R2Score": "r2_score",
    "TweedieDevianceScore": "mean_tweedie_deviance",
}
# Options that mean the same in both libraries.
SHARED = ("average", "beta", "max_fpr", "multioutput", "power", "weights", "zero_division")
# Options with no counterpart, and the value at which they change nothing.
NEUTRAL = {
    "adjusted": 0,
    "ignore_index": None,
    "multidim_average": "global",
    "num_outputs": 1,
    "squared": True,
    "thresholds": None,
    "top_k": 1,
}


class Twin:
    """Keeps one pass's rows, and scores them with a function of scikit-learn."""

    def __init__(self, function: Callable[..., Any], decide: Callable[..., torch.Tensor]) -> None:
        self._function = function
        self._decide = decide
        self._batches: list[tuple[torch.Tensor, ...]] = []

    def reset(self) -> None:
        self._batches = []

    def update(
        self, predictions: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
    ) -> None:
        self._batches.append((targets, self._decide(predictions), weights))

    def compute(self) -> Any:
        targets, predictions, weights = (
            torch.cat(part).cpu().numpy() for part in zip(*self._batches, strict=True)
        )
        if predictions.ndim > targets.ndim:
            targets = targets[:, None] == np.arange(predictions.shape[1])  # Each against the rest.
        value = self._function(targets, predictions, sample_weight=weights.astype(np.float64))
        return np.asarray(value)


def weighted_twin(metric: Any, schema: Schema) -> Twin | None:
    """The metric's equivalent that takes weights, or None if it has none with these options."""
    import sklearn.metrics

    name = re.sub("^(Binary|Multiclass)", "", type(metric).__name__)
    settings = vars(metric)
    neutral = NEUTRAL | ({"average": "micro"} if name == "Accuracy" else {})
    if name not in EQUIVALENTS or any(settings.get(k, v) != v for k, v in neutral.items()):
        return None
    function = getattr(sklearn.metrics, EQUIVALENTS[name])
    accepted = inspect.signature(function).parameters
    options = {key: settings[key] for key in SHARED if key in settings and key in accepted}
    options = {key: None if value == "none" else value for key, value in options.items()}
    ranks = "y_score" in accepted
    if "labels" in accepted and not ranks and options.get("average") is None:
        options["labels"] = np.arange(schema.outputs)  # Those with no row keep their place.
    predicts_amounts = task_of(schema).predicts_amounts

    def decide(predictions: torch.Tensor) -> torch.Tensor:
        if ranks or predicts_amounts:
            return predictions
        return predictions.argmax(1) if predictions.ndim == 2 else predictions > metric.threshold

    return Twin(functools.partial(function, **options), decide)
