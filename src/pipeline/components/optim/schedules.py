"""Schedulers that save only their position, so that a resume may lengthen the run."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, ReduceLROnPlateau

from pipeline.core.compat.torch import allow_scheduler_step
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.monitor import EvalReport


def after_update(scheduler: LRScheduler | None) -> None:
    """Steps the scheduler after an update. For a plateau scheduler, only its warm-up moves."""
    if isinstance(scheduler, WarmPlateau):
        scheduler.after_update()
    elif scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step()


def after_evaluation(scheduler: LRScheduler | None, report: EvalReport, objective: str) -> None:
    spec, _, metric = objective.partition("/")
    if report.spec == spec and isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step(report.metrics[metric])


class Schedule(LRScheduler):
    """Multiplies each group's rate by a function of the updates so far."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        self.optimizer = optimizer
        self.factor = factor
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise UserError(
                "scheduler: this optimizer has no learning rate to schedule. "
                "Set optimizer.lr, or use scheduler=constant without a warm-up."
            )
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self._seek(0)

    def step(self, epoch: int | None = None) -> None:
        self._seek(self.last_epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seek(state_dict["updates"])

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _seek(self, updates: int) -> None:
        self.last_epoch = updates
        self._scale(self.factor(updates))

    def _scale(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * factor


class Replayed(Schedule):
    """A warm-up, then any scheduler. A resume builds that anew and steps it up to the position."""

    def __init__(self, optimizer: Optimizer, warmup: int, build: Callable[[], Any]) -> None:
        super().__init__(optimizer, lambda updates: min(1, (updates + 1) / max(warmup, 1)))
        self.warmup = warmup
        self.build = build
        allow_scheduler_step(optimizer)
        self.load_state_dict({"updates": 0})

    def step(self, epoch: int | None = None) -> None:
        if self.last_epoch < self.warmup:
            super().step()
            return
        self.last_epoch += 1
        # OneCycleLR raises past its end, so the last rate stays.
        length = getattr(self.inner, "total_steps", None)
        if not length or self.last_epoch - self.warmup < length:
            self.inner.step()
        if (
            isinstance(self.inner, CosineAnnealingLR)
            and self.inner.last_epoch == self.inner.T_max + 1
        ):
            warn(
                f"the rate rises again, since T_max={self.inner.T_max} counts updates, not "
                "epochs. Leave it out to span the run."
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = group.setdefault(
                "configured_lr", group["initial_lr"]
            )
        self.inner = self.build()
        self.base_lrs = self.get_last_lr()
        self._seek(0)
        for _ in range(state_dict["updates"]):
            self.step()


class SignedPlateau(ReduceLROnPlateau):
    """Corrects torch's relative threshold, which points the wrong way for scores below zero."""

    def step(self, metrics: Any, epoch: Any = None) -> None:  # type: ignore[override]
        self.threshold = math.copysign(self.threshold, self.best if math.isfinite(self.best) else 1)
        super().step(metrics)


class WarmPlateau(ReduceLROnPlateau):
    """A warm-up, during which evaluations do not count, then any plateau scheduler."""

    def __init__(self, inner: ReduceLROnPlateau, warmup: int) -> None:
        self.optimizer = inner.optimizer
        self.inner = inner
        self.warmup = warmup
        self.ramp = Schedule(self.optimizer, lambda updates: min(1, (updates + 1) / warmup))

    def after_update(self) -> None:
        if self.ramp.last_epoch < self.warmup:
            self.ramp.step()

    def step(self, metrics: Any, epoch: Any = None) -> None:  # type: ignore[override]
        if self.ramp.last_epoch >= self.warmup:
            self.inner.step(metrics)

    def get_last_lr(self) -> list[Any]:
        return self.ramp.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return self.ramp.state_dict() | {"plateau": self.inner.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The rates themselves come back with the optimizer's state.
        self.ramp.last_epoch = state_dict["updates"]
        self.inner.load_state_dict(state_dict["plateau"])
