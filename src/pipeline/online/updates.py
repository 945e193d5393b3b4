"""One optimizer update for each minibatch. Lightning's loop pulls its data, so it cannot serve."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import nn

from pipeline.data.splits import TensorSplit
from pipeline.models.loss import Loss
from pipeline.optim.build import build_update, evaluating, freeze
from pipeline.optim.schedules import after_evaluation
from pipeline.optim.update import clipper, running_statistics
from pipeline.plugin.data import Batch, Plan
from pipeline.plugin.monitor import StepReport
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
        clip = clipper(self._spec.gradient_clip_val, self._spec.gradient_clip_algorithm)
        self._update = build_update(config.optimizer, model, clip)
        self._update.scheduler = config.scheduler.build(
            SchedulerContext(self._update.optimizer, self._spec.max_steps, direction)
        )

    def start(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        supervisor.start(
            total_steps=self._spec.max_steps,
            evaluating=lambda: evaluating(self._update.optimizer),
            on_evaluation=lambda report: after_evaluation(
                self._update.scheduler, report, self._objective
            ),
        )

    def train_on(self, minibatch: TensorSplit) -> bool:
        """Returns whether a monitor or a limit has ended training."""
        batch = next(minibatch.batches(Plan(minibatch.rows)))
        step, rate = self._supervisor.steps + 1, self._update.rate
        loss = self._update.step(lambda: self._batch_loss(batch))
        report = StepReport(step, 0, step, loss, rate, batch.rows, batch.weight)
        return self._supervisor.step(report)

    def _batch_loss(self, batch: Batch) -> torch.Tensor:
        with running_statistics(self._model, batch.rows == 1):
            outputs = self._model(batch.inputs.to(self._device))
        weights = None if batch.weights is None else batch.weights.to(self._device)
        return self._loss(outputs, batch.targets.to(self._device), weights)
