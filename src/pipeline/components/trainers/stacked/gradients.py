"""Computes the gradients of many models of one shape at once.

Trials are the first axis of every tensor. Each trial keeps its own batches and dropout masks.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

from pipeline.components.data.splits import IndexedSplit, TensorSplit, batch_spans, row_order
from pipeline.components.models.loss import Loss, MeanLoss
from pipeline.components.optim.update import running_statistics
from pipeline.components.tasks.classification import Classification
from pipeline.core.compat.torch import log_softmax_backward
from pipeline.core.plugin.data import Plan

# Each parameter starts at a multiple of 16 floats (64 bytes), so kernels round all rows alike.
ALIGNMENT = 16
Tensors = dict[str, Tensor]


class Layout:
    """Says where each of a model's trained parameters lies in one flat row."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.shapes = {name: param.shape for name, param in params.items()}
        self.spans: dict[str, slice] = {}
        """The columns of each parameter, including the padding after it."""
        self.size = 0
        for name, shape in self.shapes.items():
            start = self.size
            self.size += math.ceil(shape.numel() / ALIGNMENT) * ALIGNMENT
            self.spans[name] = slice(start, self.size)

    def views(self, flat: Tensor) -> Tensors:
        """Splits a [..., size] tensor into a [..., *shape] view for each parameter."""
        return {
            name: flat[..., self.spans[name]][..., : shape.numel()].view((*flat.shape[:-1], *shape))
            for name, shape in self.shapes.items()
        }

    @torch.no_grad()
    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = next(iter(tensors.values())).new_zeros(self.size)
        for name, view in self.views(flat).items():
            view.copy_(tensors[name])
        return flat


def alias(view: Tensor) -> Tensor:
    """Wraps a view in a storage of its own, so that `torch.save` does not write the whole stack."""
    return from_dlpack(view)


class TrialDropout:
    """Draws one trial's dropout masks. Site n is the nth call of dropout in a forward pass."""

    def __init__(self, rates: Sequence[float], seed: int, device: torch.device) -> None:
        self.rates, self.generator = rates, torch.Generator(device).manual_seed(seed)
        if device.type == "cpu":  # This gives the masks that the model would draw alone.
            self.generator.set_state(torch.get_rng_state())
        self.drawn: dict[int, Tensor] = {}
        """This step's masks, so that computing the step again gives the same result."""

    def rate(self, site: int) -> float:
        return self.rates[site] if site < len(self.rates) else 0.0

    def mask(self, site: int, shape: Sequence[int]) -> Tensor:
        if site not in self.drawn:
            mask = self.drawn[site] = torch.ones(shape, device=self.generator.device)
            kept = 1 - self.rate(site)
            if kept < 1:
                mask.bernoulli_(kept, generator=self.generator).div_(kept or 1)
        return self.drawn[site]


def stacked_masks(
    dropouts: Sequence[TrialDropout], site: int, shape: Sequence[int]
) -> Tensor | None:
    """Returns masks of shape [trials, *shape], or None if no trial drops anything at this site."""
    if not any(dropout.rate(site) for dropout in dropouts):
        return None
    return torch.stack([dropout.mask(site, shape) for dropout in dropouts])


class Batches(NamedTuple):
    """One batch for each trial."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor | None
    total_weights: list[float]
    ends_epoch: bool

    def of(self, trial: int) -> "Batches":
        """Copies one trial's batch, so that it is aligned in memory as in a stack of one."""
        row = slice(trial, trial + 1)
        weights = None if self.weights is None else self.weights[row].clone()
        own = self.inputs[row].clone(), self.targets[row].clone(), weights
        return Batches(*own, self.total_weights[row], self.ends_epoch)


def stacked_batches(split: IndexedSplit, plans: Sequence[Plan]) -> Iterator[Batches]:
    """Yields batches, epoch after epoch, forever. The plans may differ only in their seeds."""
    device = plans[0].device
    while True:
        order = np.stack([row_order(split.rows, plan) for plan in plans])
        indices = torch.from_numpy(order).to(split.index_device(plans[0]))
        for position, span in batch_spans(split.rows, plans[0]):
            inputs, targets = _gather(split, indices[:, span], plans, position)
            weights, totals = None, [float(inputs.shape[1])] * len(plans)
            if split.training_weights is not None:
                values = split.training_weights[order[:, span]]
                weights = torch.from_numpy(values).to(device)
                totals = values.sum(1, dtype=np.float64).tolist()
            inputs, targets = inputs.to(device, non_blocking=True), targets.to(device)
            yield Batches(inputs, targets, weights, totals, span.stop >= split.rows)
        plans = [
            dataclasses.replace(plan, epoch=plan.epoch + 1, start=0, skipped_rows=0)
            for plan in plans
        ]


def _gather(
    split: IndexedSplit, indices: Tensor, plans: Sequence[Plan], position: int
) -> tuple[Tensor, Tensor]:
    if type(split) is TensorSplit:  # Nothing depends on the plan, so one call serves all trials.
        inputs, targets = split.gather(indices.flatten(), plans[0], position)
        return inputs.unflatten(0, indices.shape), targets.unflatten(0, indices.shape)
    rows = {plan.seed: (own, plan) for own, plan in zip(indices, plans, strict=True)}
    by_seed = {seed: split.gather(own, plan, position) for seed, (own, plan) in rows.items()}
    pairs = [by_seed[plan.seed] for plan in plans]
    return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])


@dataclass(frozen=True)
class Models:
    """The stacked tensors of several models of one shape."""

    template: nn.Module
    """Supplies the forward pass. Its own weights are not used."""
    loss: Loss
    params: Tensors
    grads: Tensors
    untrained: Tensors
    """Buffers and frozen parameters."""
    dropouts: Sequence[TrialDropout]


Gradients = Callable[[Models, Batches], Tensor]
"""Fills `grads`, and returns each model's loss."""


def dense_gradients(models: Models, batches: Batches) -> Tensor:
    """Backpropagates by hand through Linear, ReLU and Dropout layers, twice as fast as vmap."""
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

    losses, grad = _losses_and_gradient(models.loss, values, batches.targets, batches.weights)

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
    return losses


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Computes `bmm` so that a trial's result has the same bits anywhere in any stack."""
    trials, rows, inner = left.shape
    columns = right.shape[2]
    # BLAS's rounding depends on the alignment of each result, hence the padding. It also uses other
    # kernels for a single thin matrix, so that one is doubled.
    padding = -rows % (ALIGNMENT // math.gcd(columns, ALIGNMENT))
    if padding:
        left = functional.pad(left, (0, 0, 0, padding))
    if trials == 1 and min(rows, inner, columns) < ALIGNMENT:
        left, right = left.expand(2, -1, -1), right.expand(2, -1, -1)
    product = left.bmm(right)
    return product[:trials, :rows] if padding or trials == 1 else product


def _losses_and_gradient(
    loss: Loss, outputs: Tensor, targets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each trial's mean loss, and its gradient with respect to the outputs."""
    assert isinstance(loss, MeanLoss)
    has_classes = type(loss.task) is Classification and targets.ndim == 2 and weights is None
    # A data plugin may mark rows that the loss ignores. To look for any would hold up a GPU.
    if has_classes and outputs.is_cpu and targets.min().item() >= 0:
        # These kernels give autograd's bits, and its graph would take as long as they do.
        logs, labels = outputs.log_softmax(2), targets.unsqueeze(2)
        by_log = torch.zeros_like(logs).scatter_(2, labels, -1.0).div_(targets.shape[1])
        return -logs.gather(2, labels).flatten(1).mean(1), log_softmax_backward(by_log, logs, 2)
    outputs.requires_grad_()
    pair = loss.task.loss_inputs(loss.criterion, outputs.flatten(0, 1), targets.flatten(0, 1))
    each: Tensor = loss.per_row(*pair)
    if has_classes and loss.ignored is not None:
        losses = each.reshape(targets.shape).sum(1) / (targets != loss.ignored).sum(1)
    elif weights is None:
        losses = each.reshape(len(outputs), -1).mean(1)
    else:
        losses = (each.reshape(*weights.shape, -1).mean(2) * weights).sum(1) / weights.sum(1)
    return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0]


def vmapped_gradients(models: Models, batches: Batches) -> Tensor:
    """Computes the gradients of any module and loss that `torch.vmap` can batch."""

    def loss_of_one(
        tensors: Tensors, trial: Tensor, inputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> Tensor:
        with _DropoutByTrial(models.dropouts, trial):
            placed = {place: tensors[name] for place, name in places.items()}
            outputs = torch.func.functional_call(
                models.template, placed, (inputs,), tie_weights=False
            )
        return models.loss(outputs, targets, weights)

    places = _places(models.template)
    params = {name: param.detach().requires_grad_() for name, param in models.params.items()}
    # The inputs are copied, since a model may write into them and the step may be repeated.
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
    """Maps each attribute that holds a parameter or a buffer to that tensor's first name.

    This replaces torch's `tie_weights`, which restores the wrong tensors if the model holds one
    layer twice.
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


class _DropoutByTrial(TorchFunctionMode):
    def __init__(self, dropouts: Sequence[TrialDropout], trial: Tensor) -> None:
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
