"""Maps the names that a user's module logs to ours, and finds the objective among them."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch

from pipeline.components.trainers.lightning.options import TrainerOptions, build_callbacks
from pipeline.core.compat.lightning import idle_trainer, is_instance, overrides, package_of, quiet
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.data import Data, Plan
from pipeline.core.plugin.task import Direction

_Value = TypeVar("_Value")
_STAGE_PREFIX = re.compile(r"^(val|valid|validation|test|train)[_/-]")
_LOADER_SUFFIX = re.compile(r"/dataloader_idx_\d+$")
_COUNTERS = ("step", "epoch", "global_step")
_FALLING = (
    *("loss", "nll", "cross_entropy", "log_loss", "perplexity", "ppl", "bits_per_byte"),
    *("error", "err", "error_rate", "wer", "cer", "mse", "rmse", "mae", "mape", "smape"),
)
_RISING = (
    *("acc", "accuracy", "balanced_accuracy", "acc1", "acc5", "top1_acc", "top5_acc"),
    *("f1", "f1_score", "precision", "recall", "auc", "auroc", "roc_auc", "average_precision"),
    *("r2", "r2_score", "iou", "miou", "jaccard", "dice", "psnr", "ssim", "bleu", "exact_match"),
)


def known_direction(name: str) -> Literal["min", "max"] | None:
    """Returns which way a metric improves, if its whole name, in any case, is a common one."""
    bare = _LOADER_SUFFIX.sub("", name.lower())
    return "min" if bare in _FALLING else "max" if bare in _RISING else None


def stage_and_name(logged: str) -> tuple[str | None, str]:
    """Splits a name such as val_acc into `val` and `acc`."""
    prefix = _STAGE_PREFIX.match(logged)
    return (prefix[1], logged[prefix.end() :]) if prefix else (None, logged)


def is_loss(returned: float, logged: Mapping[str, float], *, trusts_unknown: bool) -> bool:
    """Whether the number that a validation step returns may be minimised as its loss.

    A step may return a metric instead, which shows when it also logs that number. Unless the name
    is a known one, only `trusts_unknown` then makes it the loss.
    """
    directions = {
        known_direction(stage_and_name(name)[1])
        for name, value in logged.items()
        if math.isclose(returned, value, rel_tol=1e-6)
    }
    if "max" in directions:
        return False
    return not directions or "min" in directions or trusts_unknown


def without_stage(
    logged: Mapping[str, _Value], is_test: bool, taken: Mapping[str, float]
) -> dict[str, _Value]:
    """Returns the logged values under names without a prefix such as `val_`.

    If two would get the same name, the running stage's value gets it, and the other keeps its
    prefix. A training value also keeps its prefix if the short name is in `taken`.
    """

    def rank(name: str) -> int:
        stage = stage_and_name(name)[0]
        if stage is None:
            return 1
        if stage == "train":
            return 3
        return 0 if (stage == "test") == is_test else 2

    named: dict[str, _Value] = {}
    for name in sorted(logged, key=rank):
        short = _STAGE_PREFIX.sub("", name)
        is_taken = short in named or (rank(name) == 3 and short in taken)
        named.setdefault(name if is_taken else short, logged[name])
    return named


def with_declared_objective(config: Config, data: Data, model: torch.nn.Module) -> Config:
    """Returns the config with the objective and the direction that the project declares.

    A run that has begun has its direction on record, and keeps both that and its objective.
    """
    spec = config.trainer
    if not isinstance(spec, TrainerOptions) or config.objective == TRAINING_LOSS:
        return config
    is_unset = config.objective == DEFAULT_OBJECTIVE and not config.picked("objective")
    is_unset = is_unset and not config.origin.has_first_defaults
    if config.objective in config.origin.directions or (config.direction and not is_unset):
        return config

    watched: dict[str, Direction] = {}
    for checkpoint in _checkpoints(spec, data, model):
        watched.setdefault(_objective_for(checkpoint.monitor, config), checkpoint.mode)
    objective = config.objective
    if is_unset and watched and spec.batch_limit("validation") != 0:
        objective = next(iter(watched))
    config = config.model_copy(update={"objective": objective})
    if config.direction or objective == TRAINING_LOSS:
        return config

    metric = objective.partition("/")[2]
    usual = known_direction(metric)
    direction = watched.get(objective)
    if direction and usual and direction != usual:
        warn(
            f"your ModelCheckpoint has mode={direction}, so the weights with the worst {objective} "
            f"are kept. Set its mode to {usual}, or add direction={usual}."
        )
    if not (direction or usual):
        direction = _logged_directions(model, data).get(metric)
    return config.with_directions({objective: direction}) if direction else config


def _checkpoints(spec: TrainerOptions, data: Data, model: Any) -> list[Any]:
    """Returns the ModelCheckpoints that watch a metric, in the Trainer's order."""
    own = _module_callbacks(model, data)
    # A module's callback takes the place of the Trainer's callbacks of its class.
    given = [c for c in build_callbacks(spec) if not any(isinstance(o, type(c)) for o in own)]
    return [c for c in [*given, *own] if is_instance(c, "ModelCheckpoint") and c.monitor]


def _module_callbacks(model: Any, data: Data) -> list[Any]:
    if not (is_instance(model, "LightningModule") and overrides(model, "configure_callbacks")):
        return []
    # What the hook assigns stays on the copy, since the Trainer will call it again.
    module = copy.copy(model)
    module.trainer = idle_trainer(package_of(model), data.datamodule)
    try:
        callbacks = module.configure_callbacks() or []
    except Exception as error:  # This is the user's code, outside the Trainer that it expects.
        raise UserError(
            f"{type(model).__name__}.configure_callbacks fails before training has begun "
            f"({error!r}), so what it watches is unknown. Set both objective and direction."
        ) from error
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def _objective_for(monitor: str, config: Config) -> str:
    """Returns our name for the metric that a ModelCheckpoint watches."""
    spec = config.eval.get(monitor.partition("/")[0])
    if "/" in monitor and spec and not spec.held_out:
        return monitor
    stage, name = stage_and_name(monitor)
    # Only evaluations select weights here, so watching the training keeps the last ones.
    return TRAINING_LOSS if stage == "train" or name in _COUNTERS else f"validation/{name}"


def _logged_directions(model: Any, data: Data) -> dict[str, Direction]:
    """Returns the direction of each torchmetrics object that validation logs, by our name.

    Only `self.log` says which object has which name, so a copy validates one batch.
    """
    has_metrics = any(_direction_of(part) for part in model.modules())
    if not (has_metrics and is_instance(model, "LightningModule") and "validation" in data.splits):
        return {}
    logged: dict[str, Any] = {}
    results: list[tuple[Any, Any]] = []
    try:
        module = copy.deepcopy(model).eval()
        module.trainer = idle_trainer(package_of(model), data.datamodule)
        module.log = lambda name, value, *_, **__: logged.update({name: value})
        for metric in filter(_direction_of, module.modules()):
            metric.forward = _recording(metric, metric.forward, results)
            metric.compute = _recording(metric, metric.compute, results)
        batch = next(iter(data.splits["validation"].batches(Plan(2))))
        rows = [batch.inputs, batch.targets] if batch.original is None else batch.original
        with quiet(), torch.no_grad():
            module.validation_step(rows, 0)
            module.on_validation_epoch_end()
    except Exception:  # The user's step may need a running Trainer. The user is then asked.
        return {}
    directions = {}
    for name, value in without_stage(logged, False, {}).items():
        source = next((metric for metric, result in results if result is value), value)
        direction = _direction_of(source)
        if direction:
            directions[name] = direction
    return directions


def _recording(metric: Any, method: Callable[..., Any], results: list[tuple[Any, Any]]) -> Any:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        results.append((metric, result))
        return result

    return recorded


def _direction_of(metric: Any) -> Direction | None:
    higher_is_better = getattr(metric, "higher_is_better", None)
    if higher_is_better is None or not hasattr(metric, "compute"):
        return None
    return "max" if higher_is_better else "min"
