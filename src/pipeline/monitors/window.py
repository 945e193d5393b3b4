"""The mean loss over a stretch of updates, with one read of the device."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from pipeline.plugin.monitor import StepReport


@dataclass
class Totals:
    weighted_loss: float = 0.0
    weight: float = 0.0
    rows: int = 0
    steps: int = 0

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.weight if self.weight else math.nan

    def add(self, reports: Iterable[StepReport]) -> "Totals":
        """Adds one by one, so that the sum is the same wherever a checkpoint divides it."""
        for report in reports:
            weight = report.weight or 1.0
            self.weighted_loss += report.loss * weight
            self.weight += weight
            self.rows += report.rows
            self.steps += 1
        return self

    def as_dict(self) -> dict[str, float]:
        return asdict(self)
