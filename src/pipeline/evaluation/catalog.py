"""Turns an entry of `metrics` into a torchmetrics object, with what the task implies filled in."""

import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import torchmetrics

from pipeline.errors import UserError, suggest
from pipeline.evaluation.metrics import Metric, is_from_torchmetrics
from pipeline.plugin.custom import call, locate
from pipeline.plugin.evaluation import MetricEntry, metric_key
from pipeline.plugin.schema import Schema
from pipeline.tasks import task_of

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
# Micro-averaged, these equal the accuracy or its complement, which is what their names promise.
MICRO_AVERAGED = ("Accuracy", "HammingDistance")
# Other tasks compute these themselves, so torchmetrics does not know them.
TASK_METRICS = ("rmse", "bits_per_byte", "perplexity")
# These average over several targets, unless they are told how many there are.
AVERAGE_TARGETS = ("MeanSquaredError", "MeanAbsoluteError")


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
    found: dict[str, Callable[..., Any]] = {
        _plain(known): target for known, target in classes.items()
    }
    if _plain(name) in found:
        return found[_plain(name)]
    elsewhere = {*_classes(other), *TASK_METRICS} - set(task.directions)
    if _plain(name) in map(_plain, elsewhere):
        raise UserError(
            f"{place}: '{name}' is not a metric for {schema.task}. "
            f"Choose one that is, such as {' or '.join(task.directions)}."
        )
    general = [known for known in classes if not known.startswith(("binary", "multi"))]
    hint = suggest(name, ["loss", *task.directions, *general])
    raise UserError(f"{place}: there is no metric '{name}'. {hint}")


def _classes(module: Any) -> dict[str, Any]:
    """The module's metrics, by their short names and their snake-case ones."""
    short = {name: own for name, own in SHORT_NAMES.items() if hasattr(module, own)}
    snake = {re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", own).lower(): own for own in module.__all__}
    return {name: getattr(module, own) for name, own in (short | snake).items()}


def _plain(name: str) -> str:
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
    if not is_from_torchmetrics(target):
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
