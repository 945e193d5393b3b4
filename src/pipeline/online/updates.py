"""One optimizer update for each minibatch. Lightning's loop pulls its data, so it cannot serve."""

import functools
from typing import Literal

from torch import nn

from pipeline.data.splits import TensorSplit
from pipeline.models.loss import Loss
from pipeline.optim.build import build_update, evaluating, freeze
from pipeline.optim.schedules import after_evaluation
from pipeline.optim.update import clipper, training_loss
from pipeline.plugin.config import Config
from pipeline.plugin.data import Plan
from pipeline.plugin.monitor import StepReport
from pipeline.plugin.scheduler import SchedulerContext
from pipeline.plugin.trainer import Supervisor


class Updates:
    def __init__(
        self, config: Config, model: nn.Module, loss: Loss, direction: Literal["min", "max"]
    ) -> None:
        self._spec, self._objective = config.trainer, config.objective
        self._device = self._spec.device_type()
        self._model, self._loss = model.to(self._device), loss
        freeze(config.optimizer, model)
        self._update = build_update(config.optimizer, model, clipper(config.trainer))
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
        loss = self._update.step(
            functools.partial(training_loss, self._model, self._loss, batch, self._device)
        )
        report = StepReport(step, 0, step, loss, rate, batch.rows, batch.weight)
        return self._supervisor.step(report)
