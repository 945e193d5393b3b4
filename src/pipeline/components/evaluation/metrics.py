"""Builds a torchmetrics object from an entry of `metrics`, and turns its result into numbers.

Torchmetrics takes no row weights, so weighted rows go to the same metric in scikit-learn.
"""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torchmetrics

from pipeline.components.tasks import task_of
from pipeline.core.console import warn
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.custom import call, locate
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.evaluation import MetricEntry, metric_key
from pipeline.core.plugin.task import Direction, to_double

SHORT_NAMES = {
    "auc": "AUROC",
    "ece": "CalibrationError",
    "f1": "F1Score",
    "fbeta": "FBetaScore",
    "jaccard": "JaccardIndex",
    "kappa": "CohenKappa",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "mcc": "MatthewsCorrCoef",
    "mse": "MeanSquaredError",
    "msle": "MeanSquaredLogError",
    "pearson": "PearsonCorrCoef",
    "r2": "R2Score",
    "roc_auc": "AUROC",
    "smape": "SymmetricMeanAbsolutePercentageError",
    "spearman": "SpearmanCorrCoef",
}
# These are micro-averaged, since only then do they give the plain accuracy or its complement.
MICRO_AVERAGED = ("Accuracy", "HammingDistance")
# Other tasks compute these themselves, so torchmetrics does not know them.
TASK_METRICS = ("rmse", "bits_per_byte", "perplexity")
# These average over several targets, unless they are told how many there are.
AVERAGE_TARGETS = ("MeanSquaredError", "MeanAbsoluteError")
MAX_VALUES = 100
MAX_NAMED_CLASSES = 5
EXAMPLE_ROWS = 16
# These give a figure and the threshold that reaches it.
WITH_THRESHOLD = (
    "PrecisionAtFixedRecall",
    "RecallAtFixedPrecision",
    "SensitivityAtSpecificity",
    "SpecificityAtSensitivity",
)
# Torchmetrics does not set `higher_is_better` on these.
HIGHER_IS_BETTER = ("CorrCoef", "NegativePredictiveValue", "Specificity", *WITH_THRESHOLD)
LOWER_IS_BETTER = ("EER", "TweedieDevianceScore")
SKLEARN_FUNCTIONS = {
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
SHARED_OPTIONS = ("average", "beta", "max_fpr", "multioutput", "power", "weights", "zero_division")
# Options with no counterpart, and the value at which they change nothing.
NEUTRAL_OPTIONS = {
    "adjusted": 0,
    "ignore_index": None,
    "multidim_average": "global",
    "num_outputs": 1,
    "squared": True,
    "thresholds": None,
    "top_k": 1,
}


def _is_from_torchmetrics(kind: type) -> bool:
    return kind.__module__.startswith("torchmetrics.")


class Metric:
    """Feeds batches to one torchmetrics object, and gives its result as named numbers."""

    def __init__(self, key: str, metric: Any, schema: Schema, weighted: bool, place: str) -> None:
        """`place` is the config key to name in messages."""
        if not isinstance(metric, torchmetrics.Metric):
            raise UserError(f"{place}: '{key}' must be a torchmetrics.Metric.")
        self._key, self._schema, self._place = key, schema, place
        self._task = task_of(schema)
        self._metric: Any = metric
        self._warned: set[str] = set()
        self._is_from_library = _is_from_torchmetrics(type(metric))
        self._is_binary = any(base.__name__.startswith("Binary") for base in type(metric).__mro__)
        if self._is_binary and schema.outputs != 2:
            raise UserError(f"{place}: '{key}' is for two classes, not {schema.outputs}.")
        library_name = type(metric).__name__ if self._is_from_library else ""
        self._has_threshold = library_name.endswith(WITH_THRESHOLD)
        self._classes = None
        if library_name.startswith("Multi") and getattr(metric, "average", None) == "macro":
            self._classes = _ClassCounts(metric, schema.outputs)
        self.direction: Direction | None = None
        if metric.higher_is_better or library_name.endswith(HIGHER_IS_BETTER):
            self.direction = "max"
        elif metric.higher_is_better is not None or library_name.endswith(LOWER_IS_BETTER):
            self.direction = "min"
        for part in metric.modules():
            if isinstance(part, torchmetrics.Metric):
                part.distributed_available_fn = lambda: False  # Each rank sees every row.
        self._weighted = weighted
        self._takes_weights = "weights" in inspect.signature(metric.update).parameters
        if weighted and not self._takes_weights:
            self._metric = _weighted_equivalent(metric, schema) if self._is_from_library else None
            if self._metric is None:
                raise UserError(
                    f"{place}: the rows have weights, which '{key}' cannot take into account. "
                    "Add `weighted: false` to its entry in `metrics` to count each row once, "
                    "or use a metric whose `update` takes `weights`."
                )
        self.keys = self._find_keys()

    def reset(self, device: torch.device) -> None:
        if isinstance(self._metric, torchmetrics.Metric):
            if self._task.predicts_amounts:
                self._metric.set_dtype(to_double(torch.zeros(0, device=device)).dtype)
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
                if not self._is_from_library:
                    raise
                # There may be too few rows, for example, which should not end training.
                values, remarks = dict.fromkeys(self.keys, math.nan), [str(error)]
        # These remarks affect how the score should be read, so each is shown once.
        for remark in sorted(set(remarks) - self._warned):
            self._warned.add(remark)
            warn(f"{self._place}: {self._key}: {remark}")
        return values

    def _absent_classes(self) -> list[str]:
        absent = self._classes.absent() if self._classes else []
        if not absent:
            return []
        names = self._schema.labels or self._schema.target_names or range(self._schema.outputs)
        shown = ", ".join(str(names[index]) for index in absent[:MAX_NAMED_CLASSES])
        more = f" and {len(absent) - MAX_NAMED_CLASSES:,} more" * (len(absent) > MAX_NAMED_CLASSES)
        return [f"the average leaves out classes that these rows cannot score: {shown}{more}."]

    def _find_keys(self) -> list[str]:
        """Returns the names of its values. Scoring made-up rows also finds a misfit early."""
        targets = self._task.example_targets(EXAMPLE_ROWS)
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
            if not self._is_from_library:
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
        return self._flatten(self._key, result[0] if self._has_threshold else result)

    def _flatten(self, key: str, result: Any) -> dict[str, float]:
        if isinstance(result, Mapping):
            parts = (self._flatten(f"{key}_{name}", value) for name, value in result.items())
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


def build_metric(entry: MetricEntry, schema: Schema, has_weights: bool, place: str) -> Metric:
    key = metric_key(entry)
    options = dict(entry) if isinstance(entry, dict) else {"name": entry}
    name = str(options.pop("name", None) or options.pop("_target_"))
    options.pop("as", None)
    weighted = bool(options.pop("weighted", True)) and has_weights
    target = locate(name, place) if "." in name else _find(name, schema, place)
    where = f"{place}.{key}"
    if inspect.isclass(target) and issubclass(target, torchmetrics.Metric):
        built = _construct(target, options, schema, where)
    elif inspect.isclass(target) or len(inspect.signature(target).parameters) > len(options):
        raise UserError(f"{place}: '{name}' must be a subclass of torchmetrics.Metric.")
    else:
        built = call(target, where, options)
    return Metric(key, built, schema, weighted, place)


def _find(name: str, schema: Schema, place: str) -> Callable[..., Any]:
    modules = [torchmetrics.classification, torchmetrics.regression]
    task = task_of(schema)
    own, other = reversed(modules) if task.predicts_amounts else modules
    classes = _classes(own)
    found = {_normalised(known): target for known, target in classes.items()}
    if _normalised(name) in found:
        return found[_normalised(name)]
    elsewhere = {*_classes(other), *TASK_METRICS} - set(task.directions)
    if _normalised(name) in map(_normalised, elsewhere):
        raise UserError(
            f"{place}: '{name}' is not a metric for {schema.task}. "
            f"Choose one that is, such as {' or '.join(task.directions)}."
        )
    general = [known for known in classes if not known.startswith(("binary", "multi"))]
    hint = suggest(name, ["loss", *task.directions, *general])
    raise UserError(f"{place}: there is no metric '{name}'. {hint}")


def _classes(module: Any) -> dict[str, Callable[..., Any]]:
    """Returns the module's metric classes, by their short names and their snake-case names."""
    short = {name: own for name, own in SHORT_NAMES.items() if hasattr(module, own)}
    snake = {re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", own).lower(): own for own in module.__all__}
    return {name: getattr(module, own) for name, own in (short | snake).items()}


def _normalised(name: str) -> str:
    return re.sub(r"[_ -]", "", name).lower()


def _construct(target: Any, options: dict[str, Any], schema: Schema, where: str) -> Any:
    # A task wrapper, such as F1Score, picks its class in __new__.
    is_wrapper = "__new__" in vars(target)
    accepted = inspect.signature(target.__new__ if is_wrapper else target.__init__).parameters
    implied: dict[str, Any] = dict.fromkeys(("num_classes", "num_outputs"), schema.outputs)
    implied |= task_of(schema).metric_arguments(options) | {"validate_args": False}
    if target.__name__ in AVERAGE_TARGETS:
        del implied["num_outputs"]
    if is_wrapper:
        implied["average"] = "micro" if target.__name__ in MICRO_AVERAGED else "macro"
    arguments = {name: value for name, value in implied.items() if name in accepted} | options
    if not _is_from_torchmetrics(target):
        return call(target, where, arguments)
    names = [name for name in list(accepted)[1:] if name != "kwargs"]
    for name in options:
        if name not in names:
            raise UserError(f"{where}: there is no option '{name}'. {suggest(name, names)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            # The options are checked once here; the rows need no check at each batch.
            target(**arguments | ({"validate_args": True} if "validate_args" in names else {}))
            return target(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"{where}: {error}") from error


class _ClassCounts:
    """Counts the rows of each class, since torchmetrics would average an absent class in as 0."""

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


class _SklearnMetric:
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
        return np.asarray(self._function(targets, predictions, **options))


def _weighted_equivalent(metric: Any, schema: Schema) -> _SklearnMetric | None:
    """Returns scikit-learn's version of the metric, or None if it has none with these options."""
    import sklearn.metrics

    name = re.sub("^(Binary|Multiclass|Multilabel(?!Accuracy|Matthews))", "", type(metric).__name__)
    settings = vars(metric)
    neutral = NEUTRAL_OPTIONS | ({"average": "micro"} if name == "Accuracy" else {})
    if name not in SKLEARN_FUNCTIONS or any(settings.get(k, v) != v for k, v in neutral.items()):
        return None
    function = getattr(sklearn.metrics, SKLEARN_FUNCTIONS[name])
    accepted = inspect.signature(function).parameters
    options = {key: settings[key] for key in SHARED_OPTIONS if key in settings and key in accepted}
    options = {key: None if value == "none" else value for key, value in options.items()}
    ranks = "y_score" in accepted
    predicts_amounts = task_of(schema).predicts_amounts

    def decide(predictions: torch.Tensor) -> torch.Tensor:
        if ranks or predicts_amounts:
            return predictions
        is_one_of_many = predictions.ndim == 2 and not hasattr(metric, "num_labels")
        return predictions.argmax(1) if is_one_of_many else predictions > metric.threshold

    return _SklearnMetric(function, options, decide, schema.outputs)
