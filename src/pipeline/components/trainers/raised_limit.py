"""Keeps a run whose limit was raised from training on at a learning rate of zero."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch.optim.lr_scheduler import OneCycleLR

from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.trainer import LIMITS, FitContext
from pipeline.store.folder import RunFolder

# A decay to zero may end a rounding error above it.
_ZERO_FRACTION = 1e-12


class RateWatch:
    """Refuses or stops a run whose schedule is over. It acts only after a limit has changed."""

    def __init__(self, context: FitContext) -> None:
        self._supervisor, self._run = context.supervisor, RunFolder(context.path)
        self._first_step = context.supervisor.steps
        changes = self._run.read_result().changes if self._first_step else []
        steps = [change["step"] for change in changes if change["key"] in LIMITS]
        fork = context.config.lineage.fork
        is_held = context.config.optimizer.lr == 0  # The user has asked for that rate.
        if fork and not is_held and any(change["key"] in LIMITS for change in fork.changes):
            steps += [fork.step] if fork.step else []
        self._is_extended = bool(steps)
        self.is_newly_extended = any(step >= self._first_step for step in steps)
        """Whether the checkpoint was written under another limit than the present one."""
        self._zero_at: int | None = None

    def require_length(self, scheduler: Any, steps_left: float | None) -> None:
        """Refuses a OneCycleLR that ends before the run does, since its last rate is near zero."""
        cycle = getattr(scheduler, "inner", scheduler)
        if not (self.is_newly_extended and steps_left and isinstance(cycle, OneCycleLR)):
            return
        if cycle.last_epoch + steps_left > cycle.total_steps:
            self._refuse(f"ends after {cycle.total_steps:,} steps of its own")

    def check(self, optimizers: Iterable[Any]) -> None:
        """Call it for each update, while the optimizers hold that update's rates."""
        if not self._is_extended or not are_at_zero(optimizers):
            return
        step = self._supervisor.steps
        if step == self._first_step and self.is_newly_extended:
            self._refuse(f"has reached a learning rate of zero at step {step:,}")
        # A cyclic schedule may touch zero for one update.
        if self._zero_at == step - 1:
            warn(f"the learning rate has fallen to zero, so step {step + 1:,} is the last.")
            self._supervisor.stop("the schedule reached a learning rate of zero")
        self._zero_at = step

    def _refuse(self, problem: str) -> NoReturn:
        raise UserError(
            f"The schedule {problem}, and its length does not follow the new limit. To train on "
            f"under a new schedule, give `pipeline train` the override model.init_from={self._run}."
        )


def are_at_zero(optimizers: Iterable[Any]) -> bool:
    """Returns whether all rates have decayed to zero. Rates that began at zero do not count."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("lr") is None for group in groups):
        return False
    first_rates = [float(group.get("initial_lr", 0)) for group in groups]
    if all("initial_lr" in group for group in groups) and not any(first_rates):
        return False
    pairs = zip(groups, first_rates, strict=True)
    return all(float(group["lr"]) <= _ZERO_FRACTION * first for group, first in pairs)
