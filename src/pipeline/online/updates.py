"""One optimizer update for each minibatch. Lightning's loop pulls its data, so it cannot serve."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipeline.data.splits import TensorSplit
from pipeline.models.loss import Loss
from pipeline.optim.build import build_optimizer, evaluating, freeze
from pipeline.optim.schedules import after_update
from pipeline.plugin.data import Batch, Plan
from pipeline.plugin.monitor import EvalReport, StepReport
from pipeline.plugin.scheduler import SchedulerContext
from pipeline.training.specs import Lightning
from pipeline.training.supervisor import Supervisor

if TYPE_CHECKING:
    from pipeline.config.settings import Config


class Updates:
    def __init__(
        self, config: Config, model: nn.Module, loss: Loss, direction: Literal["min", "max"]
    ) -> None:
        assert isinstance(config.trainer, Lightning)
        self._spec, self._objective = config.trainer, config.objective
        self._device = self._spec.device_type()
        self._model, self._loss = model.to(self._device), loss
        freeze(config.optimizer, model)
        self._optimizer = build_optimizer(config.optimizer, model)
        self._scheduler = config.scheduler.build(
            SchedulerContext(self._optimizer, self._spec.max_steps, direction)
        )

    def start(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        supervisor.start(
            total_steps=self._spec.max_steps,
            evaluating=lambda: evaluating(self._optimizer),
            on_evaluation=self._on_evaluation,
        )

    def train_on(self, minibatch: TensorSplit) -> bool:
        """Returns whether a monitor or a limit has ended training."""
        batch = next(minibatch.batches(Plan(minibatch.rows)))
        rate, losses = self._optimizer.param_groups[0].get("lr"), []

        def closure() -> torch.Tensor:
            losses.append(self._backward(batch))
            return losses[-1]

        self._optimizer.step(closure)  # type: ignore[arg-type]
        after_update(self._scheduler)
        step = self._supervisor.steps + 1
        rate = None if rate is None else float(rate)
        report = StepReport(step, 0, step, losses[0], rate, batch.rows, batch.weight)
        return self._supervisor.step(report)

    @torch.enable_grad()
    def _backward(self, batch: Batch) -> torch.Tensor:
        # One row has no batch statistics, so it is normalised by the running ones.
        layers = self._model.modules() if batch.rows == 1 else ()
        paused = [layer for layer in layers if isinstance(layer, _BatchNorm) and layer.training]
        for layer in paused:
            layer.eval()
        outputs = self._model(batch.inputs.to(self._device))
        for layer in paused:
            layer.train()
        weights = None if batch.weights is None else batch.weights.to(self._device)
        loss = self._loss(outputs, batch.targets.to(self._device), weights)
        self._optimizer.zero_grad()
        loss.backward()
        if limit := self._spec.gradient_clip_val:
            by_norm = self._spec.gradient_clip_algorithm == "norm"
            clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
            clip(self._model.parameters(), limit)
        return loss.detach()

    def _on_evaluation(self, report: EvalReport) -> None:
        spec, _, metric = self._objective.partition("/")
        if report.spec == spec and isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(report.metrics[metric])
