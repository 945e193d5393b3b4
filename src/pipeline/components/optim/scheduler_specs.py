"""The built-in learning rate schedules."""

from __future__ import annotations

import inspect
import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from pydantic import Field

from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import Custom, call, locate
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.optimizer import DECAYED, SchedulerContext, SchedulerSpec

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

_LENGTHS = ("total_steps", "T_max", "num_training_steps")
"""The arguments through which scheduler classes take the length of the run."""


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


class WarmedUp(SchedulerSpec):
    warmup_steps: int = Field(0, ge=0)
    """First raise the rate in a straight line, over this many updates."""

    def _total(self, context: SchedulerContext) -> int:
        if context.total_steps is None:
            raise UserError(
                f"scheduler={self.name} spans the whole run, and this data does not tell its "
                "length. Set trainer.max_steps."
            )
        return context.total_steps

    def _length(self, context: SchedulerContext) -> int:
        """The updates after the warm-up."""
        return max(self._total(context) - self.warmup_steps, 1)

    def _warm_plateau(self, plateau: ReduceLROnPlateau) -> LRScheduler:
        from pipeline.components.optim.schedules import WarmPlateau

        return WarmPlateau(plateau, self.warmup_steps) if self.warmup_steps else plateau


class Curve(WarmedUp):
    @abstractmethod
    def factor(self, updates: int, context: SchedulerContext) -> float:
        """The fraction of the rate to use, this many updates after the warm-up."""

    def ends_decayed(self, total_steps: int) -> bool | None:
        no_optimizer: Any = None
        context, length = (
            SchedulerContext(no_optimizer, total_steps),
            total_steps - self.warmup_steps,
        )
        if length < 1 or not self.spans_run():
            return False
        # The last update comes one step before the end, and must have had a lower rate too.
        return (
            self.factor(length - 1, context) < 1 and self.factor(length, context) < DECAYED + 1e-9
        )

    def build(self, context: SchedulerContext) -> LRScheduler | None:
        from pipeline.components.optim.schedules import Schedule

        self.factor(0, context)  # Refuses an unknown length now, and not after the warm-up.

        def warmed_up(updates: int) -> float:
            if updates < self.warmup_steps:
                return (updates + 1) / self.warmup_steps
            return self.factor(updates - self.warmup_steps, context)

        return Schedule(context.optimizer, warmed_up)


class Constant(Curve):
    """Keeps the rate as it is."""

    def factor(self, updates: int, context: SchedulerContext) -> float:
        return 1.0

    def spans_run(self) -> bool:
        return False

    def shared_steps(self, total_steps: int) -> int:
        return total_steps

    def build(self, context: SchedulerContext) -> LRScheduler | None:
        return super().build(context) if self.warmup_steps else None


class Cosine(Curve):
    """Lowers the rate along half a cosine, to the end of the run."""

    final_factor: float = Field(0.0, ge=0, le=1)
    """The fraction of the rate that is left at the end."""

    def factor(self, updates: int, context: SchedulerContext) -> float:
        return _half_cosine(1, self.final_factor, updates / self._length(context))


class LinearDecay(Curve):
    """Lowers the rate in a straight line, to the end of the run."""

    final_factor: float = Field(0.0, ge=0, le=1)
    """The fraction of the rate that is left at the end."""

    def factor(self, updates: int, context: SchedulerContext) -> float:
        return 1 - (1 - self.final_factor) * min(updates / self._length(context), 1)


class WarmupStableDecay(Curve):
    """Holds the rate, and then lowers it in a straight line over the last part of the run."""

    decay_fraction: float = Field(0.2, ge=0, le=1)
    """The fraction of the run's updates that the decay takes, rounded to a whole number."""
    final_factor: float = Field(0.0, ge=0, le=1)
    """The fraction of the rate that is left at the end."""

    def shared_steps(self, total_steps: int) -> int:
        before_decay = total_steps - round(self.decay_fraction * total_steps)
        return min(max(before_decay, self.warmup_steps), total_steps)

    def factor(self, updates: int, context: SchedulerContext) -> float:
        total = self._total(context)
        start = self.shared_steps(total)
        progress = (updates + self.warmup_steps - start) / max(total - start, 1)
        return 1 - (1 - self.final_factor) * min(max(progress, 0), 1)


class StepDecay(Curve):
    """Cuts the rate at regular intervals."""

    step_size: int | None = Field(None, ge=1)
    """Updates between cuts. Null: a third of the run."""
    gamma: float = Field(0.1, gt=0, le=1)
    """Each cut multiplies the rate by this."""

    def factor(self, updates: int, context: SchedulerContext) -> float:
        return self.gamma ** (updates // (self.step_size or math.ceil(self._length(context) / 3)))

    def spans_run(self) -> bool:
        return self.step_size is None

    def shared_steps(self, total_steps: int) -> int:
        return 0 if self.spans_run() else total_steps


class OneCycle(WarmedUp):
    """Raises the rate to optimizer.lr and then lowers it to nearly zero, both along cosines."""

    warmup_steps: int = Field(0, ge=0)
    """The updates that the rise takes. 0: as pct_start says."""
    pct_start: float = Field(0.3, gt=0, lt=1)
    """The fraction of the run that the rise takes."""
    div_factor: float = Field(25.0, ge=1)
    """The first rate is the peak divided by this."""
    final_div_factor: float = Field(1e4, ge=1)
    """The last rate is the first divided by this."""

    def build(self, context: SchedulerContext) -> LRScheduler:
        from pipeline.components.optim.schedules import Schedule

        total = self._total(context)
        peak = max((self.warmup_steps or self.pct_start * total) - 1, 0)
        first = 1 / self.div_factor

        def factor(updates: int) -> float:
            if updates < peak:
                return _half_cosine(first, 1, updates / peak)
            progress = (updates - peak) / max(total - 1 - peak, 1)
            return _half_cosine(1, first / self.final_div_factor, progress)

        return Schedule(context.optimizer, factor)


class Plateau(WarmedUp):
    """Cuts the rate when the objective stops improving."""

    factor: float = Field(0.5, gt=0, lt=1)
    """Each cut multiplies the rate by this."""
    patience: int = Field(3, ge=0)
    """Evaluations without improvement that pass before the one that cuts."""
    threshold: float = Field(1e-4, ge=0)
    """A smaller relative change is no improvement."""
    min_lr: float = Field(0.0, ge=0)
    """The rate is not cut below this."""

    def spans_run(self) -> bool:
        return False

    def shared_steps(self, total_steps: int) -> int:
        return total_steps

    def build(self, context: SchedulerContext) -> LRScheduler:
        from pipeline.components.optim.schedules import SignedPlateau

        settings = self.model_dump(include={"factor", "patience", "threshold", "min_lr"})
        return self._warm_plateau(SignedPlateau(context.optimizer, context.direction, **settings))


class CustomScheduler(Custom, WarmedUp):
    """Any scheduler class, by its import path. It is stepped after each update."""

    def ends_decayed(self, total_steps: int) -> bool | None:
        typed = [self.arguments[key] for key in (*_LENGTHS, "total_iters") if key in self.arguments]
        # A length that was typed for one budget is not planned for the others.
        fits = all(length in (total_steps, total_steps - self.warmup_steps) for length in typed)
        return super().ends_decayed(total_steps) if fits else False

    def spans_run(self) -> bool:
        accepted = inspect.signature(locate(self.import_path, "scheduler._target_")).parameters
        return any(name in accepted for name in (*_LENGTHS, "total_iters", "milestones"))

    def build(self, context: SchedulerContext) -> LRScheduler:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        from pipeline.components.optim.schedules import Replayed

        target = locate(self.import_path, "scheduler._target_")
        arguments = self.arguments
        arguments.pop("_partial_", None)  # In Hydra configs this means "add the optimizer later".
        accepted = inspect.signature(target).parameters
        for name in _LENGTHS:
            if name in accepted and not {name, "epochs"} & set(arguments):
                arguments[name] = self._length(context)

        def construct() -> Any:
            try:
                return call(target, "scheduler", arguments, context.optimizer)
            except ValueError as error:
                raise UserError(f"scheduler: {self.import_path} says: {error}") from error

        if isinstance(target, type) and issubclass(target, ReduceLROnPlateau):
            if "mode" in accepted:
                arguments.setdefault("mode", context.direction)
            return self._warm_plateau(construct())
        return Replayed(context.optimizer, self.warmup_steps, construct)


@hookimpl
def pipeline_components() -> dict[str, type[SchedulerSpec]]:
    return {
        "constant": Constant,
        "cosine": Cosine,
        "linear": LinearDecay,
        "wsd": WarmupStableDecay,
        "one_cycle": OneCycle,
        "step": StepDecay,
        "plateau": Plateau,
        "custom": CustomScheduler,
    }
