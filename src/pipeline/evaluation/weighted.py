"""Torchmetrics takes no row weights, so scikit-learn's equivalents stand in for weighted rows."""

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

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        decide: Callable[..., torch.Tensor],
        classes: int,
    ) -> None:
        self._function, self._options, self._decide = function, options, decide
        self.average = options.get("average")
        accepted = inspect.signature(function).parameters
        has_labels = "labels" in accepted and "y_score" not in accepted
        self._all_labels = {"labels": np.arange(classes)} if has_labels else {}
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
        options = self._options | {"sample_weight": weights.astype(np.float64)}
        if self.average is None:  # A class with no row keeps its place.
            options |= self._all_labels | ({"average": None} if "average" in options else {})
        value = self._function(targets, predictions, **options)
        return np.asarray(value)


def weighted_twin(metric: Any, schema: Schema) -> Twin | None:
    """The metric's equivalent that takes weights, or None if it has none with these options."""
    import sklearn.metrics

    name = re.sub("^(Binary|Multiclass|Multilabel(?!Accuracy|Matthews))", "", type(metric).__name__)
    settings = vars(metric)
    neutral = NEUTRAL | ({"average": "micro"} if name == "Accuracy" else {})
    if name not in EQUIVALENTS or any(settings.get(k, v) != v for k, v in neutral.items()):
        return None
    function = getattr(sklearn.metrics, EQUIVALENTS[name])
    accepted = inspect.signature(function).parameters
    options = {key: settings[key] for key in SHARED if key in settings and key in accepted}
    options = {key: None if value == "none" else value for key, value in options.items()}
    ranks = "y_score" in accepted
    predicts_amounts = task_of(schema).predicts_amounts

    def decide(predictions: torch.Tensor) -> torch.Tensor:
        if ranks or predicts_amounts:
            return predictions
        is_one_of_many = predictions.ndim == 2 and not hasattr(metric, "num_labels")
        return predictions.argmax(1) if is_one_of_many else predictions > metric.threshold

    return Twin(function, options, decide, schema.outputs)
