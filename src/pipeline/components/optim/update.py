"""The update step, which every trainer, the exported step and `pipeline check` share."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pipeline.components.optim.modify import Modifiers
from pipeline.components.optim.schedules import after_update
from pipeline.core.compat.torch import BatchNorm
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import Batch
from pipeline.core.plugin.optimizer import OptimizerNeeds
from pipeline.core.plugin.trainer import TrainerSpec

Clip = Callable[[Sequence[Tensor]], object]
"""Limits the gradients of the given parameters, in place."""
Rates = Sequence[float | None]


class WithheldLoss(Tensor):
    """Stands for the loss where an optimizer is thought to ignore it. Any use of it raises."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise RunError(
            "The optimizer read the loss that its closure returned, unlike in its first steps. "
            "Declare that with +optimizer.needs.reads_loss=true, or in a plugin's `needs`."
        )


@dataclass
class Update:
    optimizer: Optimizer
    needs: OptimizerNeeds = field(default_factory=OptimizerNeeds)
    penalty: Penalty | None = None
    clip: Clip | None = None
    scheduler: LRScheduler | None = None
    modifiers: Modifiers | None = None
    hook: Callable[[Batch, int], None] | None = None
    """The spec's `after_update`. Trainers call it with the batch and the number of updates."""
    checks_calls: bool = False
    """Whether to raise if the optimizer calls its closure more or less often than `needs` says."""
    withholds_loss: bool = False
    """Whether to raise, as part of that check, if the optimizer reads the loss."""

    def __post_init__(self) -> None:
        # This is read now, since torch's schedulers replace `step` and spoil its signature.
        self.takes_closure = bool(inspect.signature(self.optimizer.step).parameters)

    def step(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Makes one update, and returns the loss from before it, without the penalty."""
        losses = []

        def gradients() -> Tensor:
            self.optimizer.zero_grad()
            loss = compute_loss()
            self.backward(loss)
            if self.clip:
                self.clip([p for group in self.optimizer.param_groups for p in group["params"]])
            losses.append(loss.detach())
            return loss

        self.apply(gradients)
        after_update(self.scheduler)
        return losses[0]

    def backward(self, loss: Tensor) -> None:
        if not self.needs.gradient_graph:
            torch.autograd.backward(loss)
            return
        with warnings.catch_warnings():
            # The reference cycle that torch warns of ends at the next `zero_grad`.
            warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
            torch.autograd.backward(loss, create_graph=True)

    def apply(self, gradients: Callable[[], Any], scaler: Any = None) -> Any:
        """Steps the optimizer, which may call `gradients` more than once.

        `gradients` returns the loss, and leaves its gradients unscaled and clipped. `scaler` is
        the GradScaler of 16-mixed.
        """

        def closure() -> Any:
            with torch.enable_grad():
                loss = gradients()
            if self.penalty:
                self.penalty.add_to_gradients()
                if self.needs.reads_loss and loss is not None:
                    loss = loss + self.penalty.value()
            if self.modifiers:
                self.modifiers.after_backward()
            return loss

        if not self.modifiers:
            return self._step_optimizer(closure, scaler)
        self.modifiers.before_step(moves_weights_first=self.needs.repeats_closure)
        scale = scaler.get_scale() if scaler else None
        loss = self._step_optimizer(closure, scaler)
        # A scaler lowers its scale when it has skipped a step whose gradients overflowed.
        if not scaler or scaler.get_scale() >= scale:
            self.modifiers.after_step()
        return loss

    def _step_optimizer(self, closure: Callable[[], Any], scaler: Any) -> Any:
        if self.takes_closure and not (self.needs.gradient_first or scaler):
            return self._step_with(closure, least_calls=1)
        loss = closure()
        if not scaler and self.takes_closure:
            self._step_with(closure, least_calls=0)
        elif not scaler:
            self.optimizer.step()
        elif loss is not None:  # A LightningModule skips a batch by returning None.
            scaler.step(self.optimizer, *[lambda: loss] * self.takes_closure)
            scaler.update()
        return loss

    def _step_with(self, closure: Callable[[], Any], least_calls: int) -> Any:
        if not self.checks_calls:
            return self.optimizer.step(closure)
        losses = []

        def counted() -> Any:
            losses.append(closure())
            return WithheldLoss() if self.withholds_loss and losses[-1] is not None else losses[-1]

        loss = self.optimizer.step(counted)
        calls = len(losses)
        if calls < least_calls or (calls > 1 and not self.needs.repeats_closure):
            need = "repeats_closure" if calls else "gradient_first"
            raise RunError(
                f"{type(self.optimizer).__name__} called its closure {calls} times in one update, "
                f"unlike in its first steps. Declare that with +optimizer.needs.{need}=true, or "
                "in a plugin's `needs`."
            )
        return losses[0] if isinstance(loss, WithheldLoss) else loss

    @property
    def rates(self) -> Rates:
        """Each group's learning rate in the next update."""
        groups = self.optimizer.param_groups
        return [None if group.get("lr") is None else float(group["lr"]) for group in groups]


def penalty_gradient(param: Tensor, kind: str) -> Tensor:
    if kind == "l2":
        return param
    return param.sign() if kind == "l1" else param.sign() + param


@dataclass(frozen=True)
class Penalty:
    """L1 or L2 regularization, for optimizers that do not apply it themselves."""

    kind: str
    strengths: dict[Tensor, float]

    @torch.no_grad()
    def add_to_gradients(self) -> None:
        for param, strength in self.strengths.items():
            if param.grad is not None:
                param.grad.add_(penalty_gradient(param, self.kind), alpha=strength)

    @torch.no_grad()
    def value(self) -> Tensor | float:
        """Returns the loss term that has those gradients, which a line search needs."""
        total: Tensor | float = 0.0
        for param, strength in self.strengths.items():
            if param.grad is not None:
                l1 = param.abs().sum() if "l1" in self.kind else 0.0
                l2 = param.square().sum() / 2 if "l2" in self.kind else 0.0
                total = total + strength * (l1 + l2)
        return total


def clipper(trainer: TrainerSpec) -> Clip | None:
    clipping = trainer.gradient_clipping()
    if clipping is None:
        return None
    algorithm, limit = clipping
    if algorithm == "value":
        return lambda params: nn.utils.clip_grad_value_(params, limit)
    return lambda params: nn.utils.clip_grad_norm_(params, limit)


def training_loss(
    model: nn.Module, loss: Callable[..., Tensor], batch: Batch, device: torch.device | str
) -> Tensor:
    with running_statistics(model, batch.rows == 1):
        outputs = model(batch.inputs.to(device, non_blocking=True))
    weights = None if batch.weights is None else batch.weights.to(device)
    return loss(outputs, batch.targets.to(device), weights)


@contextmanager
def running_statistics(model: nn.Module, needed: bool) -> Iterator[None]:
    """Puts batch norm in eval mode if `needed`, since a batch of one row has no statistics."""
    layers = model.modules() if needed else ()
    paused = [layer for layer in layers if isinstance(layer, BatchNorm) and layer.training]
    for layer in paused:
        layer.eval()
    try:
        yield
    finally:
        for layer in paused:
            layer.train()
