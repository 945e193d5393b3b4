"""The loss of a batch: the mean over its rows, weighted when they have weights."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.components.tasks import task_of
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.custom import call, instantiate, locate
from pipeline.core.plugin.data import Batch, Schema
from pipeline.core.plugin.model import ModelSpec
from pipeline.core.plugin.task import Criterion, Task

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class MeanLoss:
    def __init__(self, criterion: Criterion, task: Task) -> None:
        self.criterion = criterion
        self.per_row = _unreduced(criterion)
        self.task = task
        self._device = torch.device("cpu")
        self.class_weights, self.ignored = _class_options(criterion)

    def __call__(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        outputs, targets = self.task.loss_inputs(self.criterion, outputs, targets)
        criterion = self.criterion if weights is None else self.per_row
        self.move_to(outputs.device)
        values = criterion(outputs, targets)
        if not isinstance(values, Tensor):
            raise UserError(f"model.loss must return a tensor, not a {type(values).__name__}.")
        if weights is None:
            return values.mean() if values.ndim else values
        if values.shape[:1] != outputs.shape[:1]:
            raise UserError(
                "model.loss gives one number for the whole batch, so row and class weights cannot "
                "count. Return one value per row, or take a `reduction` argument as torch's do."
            )
        return (values.reshape(weights.shape[0], -1).mean(1) * weights).sum() / weights.sum()

    def move_to(self, device: torch.device) -> None:
        """Moves the tensors of a loss module, or those among a loss function's arguments."""
        if device == self._device:
            return
        self._device = device
        for criterion in (self.criterion, self.per_row):
            if isinstance(criterion, functools.partial):
                for name, value in criterion.keywords.items():
                    if isinstance(value, Tensor | nn.Module):
                        criterion.keywords[name] = value.to(device)
            elif isinstance(criterion, nn.Module):
                criterion.to(device)

    def counted(self, batch: Batch) -> tuple[Batch, float]:
        """Returns the rows that the loss does not ignore, and the number that it divides by.

        A mean over batches that is weighted by this number does not depend on the batch size.
        """
        if self.ignored is None or batch.targets.is_floating_point():
            return batch, batch.weight
        is_counted = batch.targets != self.ignored
        if self.class_weights is None and is_counted.all():
            return batch, batch.weight
        kept = is_counted.reshape(len(is_counted), -1).any(1)
        rows, weights = int(kept.sum()), None if batch.weights is None else batch.weights[kept]
        weight = float(rows if weights is None else weights.sum())
        part = Batch(batch.inputs[kept], batch.targets[kept], weights, rows, weight)
        if weights is not None:
            return part, weight
        targets = batch.targets[is_counted].cpu()
        total = len(targets) if self.class_weights is None else self.class_weights[targets].sum()
        return part, float(total) / is_counted[0].numel()


def _class_options(criterion: Criterion) -> tuple[Tensor | None, int | None]:
    """Returns the `weight` and the `ignore_index` of torch's cross-entropy, in any form."""
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        return criterion.weight, criterion.ignore_index
    options = getattr(criterion, "keywords", {})
    if getattr(criterion, "func", criterion) in (functional.cross_entropy, functional.nll_loss):
        return options.get("weight"), options.get("ignore_index", -100)
    return None, None


def build_loss(spec: ModelSpec, schema: Schema) -> Loss:
    """Returns a function of the outputs, the targets, and the row weights or None."""
    task = task_of(schema)
    return MeanLoss(task.default_loss() if spec.loss is None else _chosen(spec.loss), task)


def _chosen(setting: str | dict[str, Any]) -> Criterion:
    if isinstance(setting, dict) and "_target_" not in setting:
        raise UserError("model.loss: name the loss with +model.loss._target_=module.Name.")
    arguments: dict[str, Any] = (
        dict(setting) if isinstance(setting, dict) else {"_target_": setting}
    )
    key = "model.loss._target_" if isinstance(setting, dict) else "model.loss"
    name = str(arguments.pop("_target_"))
    if "." not in name:
        raise UserError(f"{key}: give '{name}' with its module, such as torch.nn.L1Loss.")
    target = locate(name, key)
    # A config has no way to write the tensors that torch's losses want here.
    for option in ("weight", "pos_weight"):
        if name.startswith("torch.nn.") and isinstance(arguments.get(option), list | int | float):
            arguments[option] = torch.tensor(arguments[option], dtype=torch.float32)
    criterion: Criterion
    if inspect.isclass(target):
        criterion = call(target, "model.loss", arguments)
    else:
        criterion = _bound(target, arguments) if arguments else target
    if not callable(criterion):
        raise UserError(f"{key}: a {target.__name__} cannot be called on outputs and targets.")
    if getattr(criterion, "reduction", arguments.get("reduction")) == "sum":
        raise UserError("model.loss.reduction: the loss must be a mean over rows. Leave it out.")
    if isinstance(criterion, nn.Module) and any(p.requires_grad for p in criterion.parameters()):
        raise UserError(
            f"{key}: {target.__name__} has parameters, which would not be trained. "
            "Freeze them, or put the model and the loss in a LightningModule."
        )
    return criterion


def _bound(function: Criterion, arguments: dict[str, Any]) -> Criterion:
    """Returns the function with the arguments that follow the outputs and the targets filled in."""
    arguments = {name: value for name, value in arguments.items() if name != "_partial_"}
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            hint = suggest(name, list(parameters)[2:], "model.loss.")
            raise UserError(f"model.loss.{name}: the loss has no such argument. {hint}")
    return functools.partial(function, **instantiate(arguments, "model.loss"))


def _unreduced(criterion: Criterion) -> Criterion:
    """Returns the criterion with its averaging turned off, if it has torch's `reduction`."""
    if hasattr(criterion, "reduction"):
        unreduced: Any = copy.copy(criterion)
        unreduced.reduction = "none"
        criterion = unreduced
    elif "reduction" in inspect.signature(criterion).parameters:
        criterion = functools.partial(criterion, reduction="none")
    return criterion
