"""One run under this trainer: its optimizer, its batches and its reports to the supervisor."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipeline.compat.torch import hook_count
from pipeline.errors import RunError, UserError
from pipeline.models.loss import build_loss
from pipeline.optim.build import build_update, evaluating
from pipeline.optim.groups import parameter_groups
from pipeline.optim.rule_spec import UpdateRuleSpec
from pipeline.optim.schedules import after_evaluation
from pipeline.optim.update import Update, clipper, training_loss
from pipeline.plugin.data import Batch, Plan
from pipeline.plugin.monitor import StepReport
from pipeline.plugin.scheduler import SchedulerContext
from pipeline.plugin.trainer import FitContext
from pipeline.stacked.dropout import Dropout
from pipeline.stacked.method import Method, trained_parameters
from pipeline.stacked.rules import RowOptimizer, is_batchable
from pipeline.training.raised_limit import RateWatch


class StackedTrial:
    def __init__(self, context: FitContext, method: Method) -> None:
        """Builds the optimizer and starts the supervisor. Call it in the run's random state."""
        config, self.supervisor = context.config, context.supervisor
        self.context, self.method = context, method
        self.device = torch.device(config.trainer.device_type())
        self.model = context.model.to(self.device)
        self.loss = build_loss(config.model, context.data.schema)
        self.params = trained_parameters(self.model)
        self.update = self._build_update()
        total_steps = self._total_steps()
        self.update.scheduler = config.scheduler.build(
            SchedulerContext(self.update.optimizer, total_steps, self.supervisor.direction)
        )
        self.dropout = Dropout(method.dropout_rates, config.seed, self.device)
        if saved := self.supervisor.resumed:
            self._load_state(saved)
        self._rates = RateWatch(context)
        steps_left = total_steps and total_steps - self.supervisor.steps
        self._rates.require_length(self.update.scheduler, steps_left)
        self._rates.check([self.update.optimizer])
        hooks = hook_count(self.model)
        self.supervisor.start(
            total_steps=total_steps,
            state=self._state,
            evaluating=lambda: evaluating(self.update.optimizer),
            on_evaluation=lambda r: after_evaluation(self.update.scheduler, r, config.objective),
        )
        if method.gradients and hook_count(self.model) != hooks:
            raise UserError(
                "A monitor puts hooks on the model, which a batched model would not call. "
                "Set trainer.batched=false."
            )

    def plan(self) -> Plan:
        """From where the run stands."""
        config = self.context.config
        return Plan(
            config.data.batch_size,
            training=True,
            shuffle=config.data.shuffle,
            seed=config.seed,
            epoch=self.supervisor.epoch,
            start=self.supervisor.position,
            device=self.device,
        )

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """Without end, each with whether it is the last of its epoch."""
        plan = self.plan()
        while True:
            # One batch ahead, since a stream does not tell its length.
            padded = itertools.chain(self.context.data.splits["train"].batches(plan), [None])
            batch = None
            for batch, following in itertools.pairwise(padded):
                assert batch is not None
                yield batch, following is None
            if batch is None:
                raise RunError(f"The training data gave no batch in epoch {plan.epoch}.")
            plan = dataclasses.replace(plan, epoch=plan.epoch + 1, start=0)

    def report(
        self, loss: Tensor | float, rate: float | None, rows: int, weight: float, ends_epoch: bool
    ) -> bool:
        """Returns whether to stop."""
        supervisor = self.supervisor
        place = supervisor.steps + 1, supervisor.epoch, supervisor.position + 1
        if supervisor.step(StepReport(*place, loss, rate, rows, weight, ends_epoch)):
            return True
        self._rates.check([self.update.optimizer])
        return False

    def train_alone(self) -> None:
        for batch, ends_epoch in self._batches():
            rate = self.update.rate
            loss = self.update.step(
                functools.partial(training_loss, self.model, self.loss, batch, self.device)
            )
            if self.report(loss, rate, batch.rows, batch.weight, ends_epoch):
                return

    def _build_update(self) -> Update[Optimizer]:
        config = self.context.config
        clip = clipper(config.trainer)
        if not (self.method.gradients and is_batchable(config, self.params)):
            return build_update(config.optimizer, self.model, clip)
        assert isinstance(config.optimizer, UpdateRuleSpec)
        groups = parameter_groups(config.optimizer, self.model)
        return Update(RowOptimizer(config.optimizer, groups, self.params), clip=clip)

    def _total_steps(self) -> int | None:
        spec = self.context.config.trainer
        batches = self.context.data.splits["train"].batch_count(self.plan())
        by_epochs = spec.epoch_limit * batches if spec.epoch_limit and batches else None
        return min(filter(None, [spec.max_steps, by_epochs]), default=None)

    def _state(self) -> dict[str, Any]:
        scheduler = self.update.scheduler
        return {
            "batched": self.method.gradients is not None,
            "optimizer": self.update.optimizer.state_dict(),
            "scheduler": scheduler and scheduler.state_dict(),
            "dropout": {self.device.type: self.dropout.generator.get_state()},
        }

    def _load_state(self, saved: dict[str, Any]) -> None:
        # The optimizer first, so that a schedule has the last word on the rate.
        self.update.optimizer.load_state_dict(saved["optimizer"])
        if self.update.scheduler:
            self.update.scheduler.load_state_dict(saved["scheduler"])
        if self.device.type in saved["dropout"]:
            self.dropout.generator.set_state(saved["dropout"][self.device.type])
