"""Two ways to compute the gradients of many models at once. Trials are the first axis."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.models.loss import Loss, MeanLoss
from pipeline.optim.update import running_statistics
from pipeline.stacked.dropout import Dropout, stacked_masks
from pipeline.stacked.feed import Batches
from pipeline.stacked.layout import ALIGNMENT, Tensors


@dataclass(frozen=True)
class Models:
    """Models of one shape."""

    template: nn.Module
    """Gives the forward pass, and none of the weights."""
    loss: Loss
    params: Tensors
    grads: Tensors
    untrained: Tensors
    """Buffers and frozen parameters."""
    dropouts: Sequence[Dropout]


Gradients = Callable[[Models, Batches], Tensor]
"""Fills `grads`, and returns each model's loss."""


def dense_gradients(models: Models, batches: Batches) -> Tensor:
    """Backpropagation through Linear, ReLU and Dropout layers, in half the time that vmap takes."""
    params, grads = models.params, models.grads
    values, sites = batches.inputs.flatten(2), itertools.count()
    passed: list[tuple[str, nn.Module, Tensor]] = []
    for name, layer in models.template.named_modules():
        prefix = name and f"{name}."
        if isinstance(layer, nn.Linear):
            passed.append((prefix, layer, values))
            values = _product(values, params[f"{prefix}weight"].mT)
            values.add_(params[f"{prefix}bias"][:, None])
        elif isinstance(layer, nn.ReLU):
            passed.append((prefix, layer, values.relu_()))
        elif isinstance(layer, nn.Dropout):
            masks = stacked_masks(models.dropouts, next(sites), values.shape[1:])
            if masks is not None:
                passed.append((prefix, layer, masks))
                values = values * masks

    losses = _mean_losses(models.loss, values.requires_grad_(), batches.targets, batches.weights)
    (grad,) = torch.autograd.grad(losses.sum(), values)

    while passed:
        prefix, layer, saved = passed.pop()
        if isinstance(layer, nn.Linear):
            grads[f"{prefix}weight"].copy_(_product(grad.mT, saved))
            grads[f"{prefix}bias"].copy_(grad.sum(1))
            grad = _product(grad, params[f"{prefix}weight"]) if passed else grad
        elif isinstance(layer, nn.ReLU):
            torch.ops.aten.threshold_backward.grad_input(grad, saved, 0, grad_input=grad)
        else:
            grad.mul_(saved)
    return losses.detach()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`bmm`, such that a trial's result has the same bits in any place of a stack of any size."""
    trials, rows, inner = left.shape
    columns = right.shape[2]
    # BLAS rounds by the alignment of its result, and has other kernels for a single thin matrix.
    if padding := -rows % (ALIGNMENT // math.gcd(columns, ALIGNMENT)):
        left = functional.pad(left, (0, 0, 0, padding))
    if trials == 1 and min(rows, inner, columns) < ALIGNMENT:
        left, right = left.expand(2, -1, -1), right.expand(2, -1, -1)
    product = left.bmm(right)
    return product[:trials, :rows] if padding or trials == 1 else product


def _mean_losses(loss: Loss, outputs: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    assert isinstance(loss, MeanLoss)
    pair = loss.task.loss_inputs(loss.criterion, outputs.flatten(0, 1), targets.flatten(0, 1))
    each: Tensor = loss.per_row(*pair)
    if weights is None:
        return each.reshape(len(outputs), -1).mean(1)
    return (each.reshape(*weights.shape, -1).mean(2) * weights).sum(1) / weights.sum(1)


def vmapped_gradients(models: Models, batches: Batches) -> Tensor:
    """Any module and any loss that `torch.vmap` can batch."""

    def loss_of_one(
        tensors: Tensors, trial: Tensor, inputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> Tensor:
        with _TrialDropout(models.dropouts, trial):
            placed = {place: tensors[name] for place, name in places.items()}
            outputs = torch.func.functional_call(
                models.template, placed, (inputs,), tie_weights=False
            )
        return models.loss(outputs, targets, weights)

    places = _places(models.template)
    params = {name: param.detach().requires_grad_() for name, param in models.params.items()}
    # A copy, since a model may write into its input, and the step may be computed again.
    inputs, targets, weights = batches.inputs.clone(), batches.targets, batches.weights
    trials = torch.arange(len(inputs), device=inputs.device)
    # Only the dropout masks are drawn in here, each from its trial's own generator.
    loss_of_each = torch.vmap(loss_of_one, (0, 0, 0, 0, None if weights is None else 0), 0, "same")
    with running_statistics(models.template, inputs.shape[1] == 1):
        losses: Tensor = loss_of_each(params | models.untrained, trials, inputs, targets, weights)
    found = torch.autograd.grad(losses.sum(), list(params.values()))
    for name, grad in zip(params, found, strict=True):
        models.grads[name].copy_(grad)
    return losses.detach()


def _places(model: nn.Module) -> dict[str, str]:
    """Each attribute that holds a parameter or a buffer, with that tensor's first name.

    torch's `tie_weights` replaces a layer's tensors twice if the model holds the layer twice, and
    then puts the wrong ones back.
    """
    first_names: dict[Tensor, str] = {}
    return {
        place: first_names.setdefault(tensor, place)
        for prefix, layer in model.named_modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for place, tensor in named(prefix, recurse=False, remove_duplicate=False)
    }


def dropout_arguments(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[Tensor, float, bool]:
    """Binds the arguments of `functional.dropout`. The rate is 0 outside training."""
    return input, p if training else 0.0, inplace


class _TrialDropout(TorchFunctionMode):
    def __init__(self, dropouts: Sequence[Dropout], trial: Tensor) -> None:
        super().__init__()
        self.dropouts, self.trial, self.sites = dropouts, trial, itertools.count()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.dropout:
            return func(*args, **(kwargs or {}))
        values, _, inplace = dropout_arguments(*args, **(kwargs or {}))
        masks = stacked_masks(self.dropouts, next(self.sites), values.shape)
        if masks is None:
            return values
        mask = masks.index_select(0, self.trial[None])[0]
        return values.mul_(mask) if inplace else values * mask
