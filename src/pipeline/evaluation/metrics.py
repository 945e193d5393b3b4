"""Runs one torchmetrics object: feeds it, weights it, and turns its result into named numbers."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torchmetrics

from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.evaluation.weighted import weighted_twin
from pipeline.plugin.schema import Schema
from pipeline.plugin.task import Direction, precise
from pipeline.tasks import task_of

MAX_VALUES = 100
MOST_NAMED = 5
TRIAL_ROWS = 16
# These give a figure and the threshold that reaches it.
WITH_THRESHOLD = (
    "PrecisionAtFixedRecall",
    "RecallAtFixedPrecision",
    "SensitivityAtSpecificity",
    "SpecificityAtSensitivity",
)
# Torchmetrics leaves their directions open.
RISING = ("CorrCoef", "NegativePredictiveValue", "Specificity", *WITH_THRESHOLD)
FALLING = ("EER", "TweedieDevianceScore")


def is_from_torchmetrics(kind: type) -> bool:
    return kind.__module__.startswith("torchmetrics.")


class ClassCounts:
    """The rows of each class. Torchmetrics averages a class with none in as a score of 0."""

    def __init__(self, metric: Any, classes: int) -> None:
        self._classes = classes
        self._needs_negatives = type(metric).__name__.endswith(("AUROC", "EER"))
        self._ignored = metric.ignore_index if hasattr(metric, "num_classes") else None

    def reset(self, device: torch.device) -> None:
        self._counts, self._rows = torch.zeros(self._classes, dtype=torch.long, device=device), 0

    def update(self, targets: torch.Tensor) -> None:
        self._rows += len(targets)
        if targets.ndim == 1:
            self._counts.index_add_(0, targets, torch.ones_like(targets))
        else:
            self._counts += targets.sum(0)

    def absent(self) -> list[int]:
        useless = (0, self._rows) if self._needs_negatives else (0,)
        return [index for index, count in enumerate(self._counts.tolist()) if count in useless]

    def mean(self, per_class: Any) -> float:
        kept = sorted(set(range(self._classes)) - {*self.absent(), self._ignored})
        return float(torch.as_tensor(per_class)[kept].mean())


class Metric:
    def __init__(self, key: str, metric: Any, schema: Schema, weighted: bool, place: str) -> None:
        """`place` is the config key to name in messages."""
        if not isinstance(metric, torchmetrics.Metric):
            raise UserError(f"{place}: '{key}' must be a torchmetrics.Metric.")
        self._key, self._schema, self._place = key, schema, place
        self._task = task_of(schema)
        self._metric: Any = metric
        self._warned: set[str] = set()
        self._is_stock = is_from_torchmetrics(type(metric))
        self._is_binary = any(base.__name__.startswith("Binary") for base in type(metric).__mro__)
        if self._is_binary and schema.outputs != 2:
            raise UserError(f"{place}: '{key}' is for two classes, not {schema.outputs}.")
        stock_name = type(metric).__name__ if self._is_stock else ""
        self._has_threshold = stock_name.endswith(WITH_THRESHOLD)
        self._classes = None
        if stock_name.startswith("Multi") and getattr(metric, "average", None) == "macro":
            self._classes = ClassCounts(metric, schema.outputs)
        self.direction: Direction | None = None
        if metric.higher_is_better or stock_name.endswith(RISING):
            self.direction = "max"
        elif metric.higher_is_better is not None or stock_name.endswith(FALLING):
            self.direction = "min"
        for part in metric.modules():
            if isinstance(part, torchmetrics.Metric):
                part.distributed_available_fn = lambda: False  # Each rank sees every row.
        self._weighted = weighted
        self._takes_weights = "weights" in inspect.signature(metric.update).parameters
        if weighted and not self._takes_weights:
            self._metric = weighted_twin(metric, schema) if self._is_stock else None
            if self._metric is None:
                raise UserError(
                    f"{place}: the rows have weights, which '{key}' cannot take into account. "
                    "Add `weighted: false` to its entry in `metrics` to count each row once, "
                    "or use a metric whose `update` takes `weights`."
                )
        self.keys = self._trial()

    def reset(self, device: torch.device) -> None:
        if isinstance(self._metric, torchmetrics.Metric):
            if self._task.predicts_amounts:
                self._metric.set_dtype(precise(torch.zeros(0, device=device)).dtype)
            self._metric.to(device)
        self._metric.reset()
        if self._classes:
            self._classes.reset(device)

    def update(
        self, predictions: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        if self._classes:
            self._classes.update(targets)
        if self._is_binary:
            predictions = predictions[:, 1]
        if self._weighted or self._takes_weights:
            if weights is None or not self._weighted:
                weights = predictions.new_ones(len(targets))
            self._metric.update(predictions, targets, weights=weights)
        else:
            self._metric.update(predictions, targets)

    def compute(self) -> dict[str, float]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                values = self._values()
                remarks = self._absent_classes() or [str(item.message) for item in caught]
            except ValueError as error:
                if not self._is_stock:
                    raise
                # Too few rows, say. Training need not end for that.
                values, remarks = dict.fromkeys(self.keys, math.nan), [str(error)]
        # These qualify the figure, as when a class has no row, so each is passed on once.
        for remark in sorted(set(remarks) - self._warned):
            self._warned.add(remark)
            warn(f"{self._place}: {self._key}: {remark}")
        return values

    def _absent_classes(self) -> list[str]:
        if not (absent := self._classes and self._classes.absent()):
            return []
        names = self._schema.labels or self._schema.target_names or range(self._schema.outputs)
        shown = ", ".join(str(names[index]) for index in absent[:MOST_NAMED])
        more = f" and {len(absent) - MOST_NAMED:,} more" * (len(absent) > MOST_NAMED)
        return [f"the average leaves out classes that these rows cannot score: {shown}{more}."]

    def _trial(self) -> list[str]:
        """Scores made-up rows, so that a metric that does not fit is found before training."""
        targets = self._task.example_targets(TRIAL_ROWS)
        outputs = torch.rand(self._task.output_shape(targets), generator=torch.Generator())
        predictions, targets = self._task.metric_inputs(outputs, targets)
        if self._task.predicts_amounts:  # Some metrics take logarithms.
            predictions, targets = predictions.abs() + 1, targets.abs() + 1
        self.reset(predictions.device)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.update(predictions, targets, None)
                return list(self._values())
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if not self._is_stock:
                raise
            raise UserError(
                f"{self._place}: '{self._key}' does not fit {self._schema.task} on this data: "
                f"{error}"
            ) from error

    def _values(self) -> dict[str, float]:
        if self._classes and self._classes.absent():
            self._metric.average = None
            try:
                return {self._key: self._classes.mean(self._metric.compute())}
            finally:
                self._metric.average = "macro"
        result = self._metric.compute()
        return self._spread(self._key, result[0] if self._has_threshold else result)

    def _spread(self, key: str, result: Any) -> dict[str, float]:
        if isinstance(result, Mapping):
            parts = (self._spread(f"{key}_{name}", value) for name, value in result.items())
            return {name: value for part in parts for name, value in part.items()}
        values = None if isinstance(result, tuple | list) else torch.as_tensor(result).squeeze()
        if values is None or values.ndim > 1 or values.numel() > MAX_VALUES:
            raise UserError(
                f"{self._place}: '{key}' gives a curve, a matrix or over {MAX_VALUES} values. "
                "Choose a metric that gives one number, a dict of them, or one for each class."
            )
        if values.ndim == 0:
            return {key: float(values)}
        labels = self._schema.labels or self._schema.target_names
        names = labels if len(values) == len(labels) and not self._is_binary else range(len(values))
        return {f"{key}_{name}": float(v) for name, v in zip(names, values.tolist(), strict=True)}
