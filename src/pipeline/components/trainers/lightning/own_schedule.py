"""Stretches a module's own schedules when a resume has raised the limit.

`configure_optimizers` builds them anew for the new length, but the saved state then brings the old
length back. So each new scheduler is stepped up to the saved position instead.
"""

import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pipeline.components.trainers.raised_limit import RateWatch, are_at_zero
from pipeline.core.compat.lightning import overrides
from pipeline.core.plugin.trainer import FitContext

State = tuple[dict[str, Any], list[dict[str, Any]]]
"""A scheduler's state, and the settings of its optimizer's groups."""


class Schedules:
    def __init__(self, context: FitContext, trainer: Any, ours: Any, total: int | None) -> None:
        """Call it once the optimizers are built, and before their saved state is loaded.

        `ours` is the scheduler that the config names, and `total` the updates in the whole run.
        """
        self._trainer, self.ours, self._watch = trainer, ours, RateWatch(context)
        self._steps_left = total and total - context.supervisor.steps
        self._is_pending = self._watch.is_newly_extended
        schedulers = _replayable(trainer) if self._is_pending else []
        self._as_built = [(scheduler, _state_of(scheduler)) for scheduler in schedulers]

    def before_batch(self) -> None:
        """Stretches the schedules at the first batch, by when the saved state has been loaded."""
        if not self._is_pending:
            return
        self._is_pending = False
        for scheduler, as_built in self._as_built:
            _stretch(scheduler, as_built)
        trainer = self._trainer
        self._watch.require_length(self.ours, self._steps_left)
        for config in trainer.lr_scheduler_configs:
            epochs_left = trainer.max_epochs - trainer.current_epoch
            left = self._steps_left if config.interval == "step" else max(epochs_left, 0)
            self._watch.require_length(config.scheduler, left and left // config.frequency)

    def before_update(self) -> None:
        self._watch.check(self._trainer.optimizers)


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
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _numbers(value: Any, key: str = "") -> dict[str, Any]:
    """Returns the numbers and nulls in nested state, by their dotted keys."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        nested = (_numbers(item, f"{key}.{name}") for name, item in items)
        return {place: number for found in nested for place, number in found.items()}
    return {key: value} if value is None or isinstance(value, int | float) else {}
