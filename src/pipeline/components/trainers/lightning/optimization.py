"""Runs our scheduler and modifiers on the Trainer's optimizers, and stretches a module's schedules.

When a resume has raised the limit, `configure_optimizers` builds the module's schedules for the new
length, but the saved state then brings the old length back. So each new scheduler is stepped up to
the saved position instead.
"""

import math
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pipeline.components.optim.build import evaluating
from pipeline.components.optim.carry import rescheduled, scheduled_settings
from pipeline.components.optim.fused import unfuse_16_bit_sgd
from pipeline.components.optim.modify import Modifiers, build_modifiers
from pipeline.components.optim.schedules import after_evaluation, after_update
from pipeline.components.trainers.budget import last_step_by_epochs
from pipeline.components.trainers.forking import FORKED
from pipeline.components.trainers.raised_limit import RateWatch, are_at_zero
from pipeline.components.trainers.ranks import map_tensors
from pipeline.core.compat.lightning import is_instance, overrides
from pipeline.core.errors import UserError
from pipeline.core.plugin.monitor import EvalReport
from pipeline.core.plugin.optimizer import SchedulerContext
from pipeline.core.plugin.trainer import FitContext

State = tuple[dict[str, Any], list[dict[str, Any]]]
"""A scheduler's state, and the settings of its optimizer's groups."""


def has_own_schedule(module: Any) -> UserError:
    return UserError(
        f"scheduler: {type(module).__name__} has a schedule of its own. "
        "Pick an optimizer too, which replaces both."
    )


def weights_to_score(trainer: Any) -> ExitStack:
    """Returns a context in which optimizers that keep an average have put it in the model."""
    stack = ExitStack()
    for optimizer in trainer.optimizers:
        stack.enter_context(evaluating(optimizer))
    return stack


class Optimization:
    def __init__(self, trainer: Any, context: FitContext, step_limit: int | None) -> None:
        """`step_limit` is the lower of `max_steps` and the update that reaches `max_examples`."""
        self._trainer, self._context, self._step_limit = trainer, context, step_limit
        self._config, self._supervisor = context.config, context.supervisor
        self._has_new_batch_size = (self._supervisor.resumed or {}).get("has_new_batch_size", False)
        self._scheduler: Any = None
        self._modifiers: Modifiers | None = None
        self._watch = RateWatch(context)
        self._must_stretch = self._watch.is_newly_extended

    def on_fit_start(self) -> None:
        trainer = self._trainer
        if trainer.lr_scheduler_configs and self._config.picked("scheduler"):
            raise has_own_schedule(self._context.model)
        finetunes = any(is_instance(callback, "BaseFinetuning") for callback in trainer.callbacks)
        for optimizer in trainer.optimizers:
            unfuse_16_bit_sgd(optimizer)
            # Beside groups with names, torch would refuse the unnamed ones of BaseFinetuning.
            for group in optimizer.param_groups if finetunes else ():
                group.pop("param_names", None)
        if self._config.modifier:
            update = trainer.precision_plugin.update
            self._modifiers = update.modifiers = build_modifiers(self._config, update.optimizer)
        if trainer.optimizers:
            self._unscheduled = scheduled_settings(trainer.optimizers[0])
            self._scheduler = self._build_scheduler()

    def on_train_start(self) -> None:
        """Notes how the module's schedules were built, before their saved state is loaded."""
        self.total_steps = self._count_steps()
        schedulers = _replayable(self._trainer) if self._must_stretch else []
        self._as_built = [(scheduler, _state_of(scheduler)) for scheduler in schedulers]

    def before_batch(self) -> None:
        """Stretches the schedules at the first batch, by when the saved state has been loaded."""
        if not self._must_stretch:
            return
        self._must_stretch = False
        for scheduler, as_built in self._as_built:
            _stretch(scheduler, as_built)
        trainer = self._trainer
        steps_left = self.total_steps and self.total_steps - self._supervisor.steps
        self._watch.require_length(self._scheduler, steps_left)
        for config in trainer.lr_scheduler_configs:
            epochs_left = trainer.max_epochs - trainer.current_epoch
            left = steps_left if config.interval == "step" else max(epochs_left, 0)
            self._watch.require_length(config.scheduler, left and left // config.frequency)

    def before_update(self) -> None:
        self._watch.check(self._trainer.optimizers)

    def after_update(self) -> None:
        if self._scheduler and not self._trainer.lr_scheduler_configs:  # SWA adds a scheduler.
            after_update(self._scheduler)

    def after_evaluation(self, report: EvalReport) -> None:
        if not self._trainer.lr_scheduler_configs:
            after_evaluation(self._scheduler, report, self._config.objective)

    def state_dict(self) -> dict[str, Any]:
        return {
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "modifiers": self._modifiers and self._modifiers.state_dict(),
            "has_new_batch_size": self._has_new_batch_size,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["scheduler"]:
            self._scheduler.load_state_dict(saved["scheduler"])
        forked = saved.get(FORKED)
        if forked and forked["reschedules"] and self._trainer.optimizers:
            self._scheduler = rescheduled(
                self._trainer.optimizers[0],
                self._unscheduled,
                self._build_scheduler,
                forked["step"],
                forked["plateau"],
            )
        if self._modifiers:
            self._modifiers.load_state_dict(saved["modifiers"])

    def _count_steps(self) -> int | None:
        spec, trainer = self._config.trainer, self._trainer
        if spec.max_examples and not self._step_limit:
            return None
        estimate = trainer.estimated_stepping_batches
        batches, window = trainer.num_training_batches, trainer.accumulate_grad_batches
        if self._has_new_batch_size and spec.epoch_limit and batches < math.inf:
            estimate = last_step_by_epochs(spec.epoch_limit, batches, self._supervisor, window)
        return min((n for n in (self._step_limit or 0, estimate) if 0 < n < math.inf), default=None)

    def _build_scheduler(self) -> Any:
        spec, optimizer = self._config.scheduler, self._trainer.optimizers[0]
        # Counting makes Lightning ask for the training loader, earlier than it would alone.
        total = None if spec.name == "constant" else self._count_steps()
        return spec.build(SchedulerContext(optimizer, total, self._supervisor.direction))


def _replayable(trainer: Any) -> list[LRScheduler]:
    """Returns the schedulers whose rates follow from the number of their steps alone."""
    if overrides(trainer.lightning_module, "lr_scheduler_step"):
        return []
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [
        scheduler
        for scheduler in schedulers
        if isinstance(scheduler, LRScheduler)
        and not isinstance(scheduler, ReduceLROnPlateau)
        and sum(other.optimizer is scheduler.optimizer for other in schedulers) == 1
    ]


def _stretch(scheduler: LRScheduler, as_built: State) -> None:
    """Steps a new schedule up to the saved position, if it depends on the run's length."""
    saved, position = _state_of(scheduler), _position(scheduler)
    if len(saved[1]) != len(as_built[1]):  # Groups were added in training, at unknown steps.
        return
    was_at_zero = are_at_zero([scheduler.optimizer])
    _load(scheduler, as_built)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of steps that follow no update.
        for _ in range(position - _position(scheduler)):
            scheduler.step()
    replayed = _state_of(scheduler)
    _load(scheduler, saved)
    first, now, before = (_numbers(state[0]) for state in (as_built, replayed, saved))
    # What stepping leaves unchanged is a setting, such as T_max.
    settings = [key for key in first if first[key] == now.get(key) and "_last_lr" not in key]
    has_changed = any(key not in before or before[key] != first[key] for key in settings)
    # The function of a LambdaLR is no part of its state, so a change to it cannot be seen.
    has_function = any("lr_lambdas" in key for key in first)
    if has_changed or has_function or was_at_zero:
        _load(scheduler, replayed)


def _position(scheduler: Any) -> int:
    """Returns the steps taken. A ChainedScheduler does not count them, but its parts do."""
    state = scheduler.state_dict()
    while "last_epoch" not in state and state.get("_schedulers"):
        state = state["_schedulers"][0]
    return int(state.get("last_epoch", 0))


def _state_of(scheduler: LRScheduler) -> State:
    groups = scheduler.optimizer.param_groups
    settings = [{key: v for key, v in group.items() if key != "params"} for group in groups]
    return _copied(scheduler.state_dict()), _copied(settings)


def _load(scheduler: LRScheduler, state: State) -> None:
    scheduler.load_state_dict(_copied(state[0]))
    for group, settings in zip(scheduler.optimizer.param_groups, state[1], strict=True):
        group.update(_copied(settings))


def _copied(value: Any) -> Any:
    """Copies containers and tensors only, since a scheduler may hold the whole module."""
    return map_tensors(torch.clone, value)


def _numbers(value: Any, key: str = "") -> dict[str, Any]:
    """Returns the numbers and nulls in nested state, by their dotted keys."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        nested = (_numbers(item, f"{key}.{name}") for name, item in items)
        return {place: number for found in nested for place, number in found.items()}
    return {key: value} if value is None or isinstance(value, int | float) else {}
