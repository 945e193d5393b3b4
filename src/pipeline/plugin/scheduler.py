"""The contract of a scheduler plugin."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from pipeline.plugin.spec import Spec

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class SchedulerContext:
    optimizer: torch.optim.Optimizer
    total_steps: int | None
    """The updates in the whole run; None when the data's length is unknown."""
    direction: Literal["min", "max"] = "min"
    """Which way the objective improves."""


class SchedulerSpec(Spec):
    """Builds a learning rate schedule."""

    kind: ClassVar[str] = "scheduler"

    def spans_run(self) -> bool:
        """Whether the schedule is planned for the whole run, which the default early stopping
        then leaves alone. Return False if the run may end at any step."""
        return True

    @abstractmethod
    def build(self, context: SchedulerContext) -> torch.optim.lr_scheduler.LRScheduler | None:
        """It is stepped after each update; a ReduceLROnPlateau, after each evaluation."""
