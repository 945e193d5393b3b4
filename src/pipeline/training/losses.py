"""Follows the training loss without reading it from the device at each step."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from pipeline.plugin.monitor import StepReport
from pipeline.record.status import Diverged

READ_EVERY = 50
NON_FINITE_STEPS = 10


@dataclass
class _Totals:
    # Each is [weighted sum, weight]. Adding step by step makes them independent of the reads.
    window: list[float] = field(default_factory=lambda: [0.0, 0.0])
    epoch: list[float] = field(default_factory=lambda: [0.0, 0.0])
    non_finite_since: int | None = None


class Losses:
    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._totals = _Totals(**(state or {}))
        self._unread: list[StepReport] = []

    def add(self, report: StepReport) -> None:
        self._unread.append(report)
        if len(self._unread) >= READ_EVERY:
            self._read()

    def take_mean(self, span: str) -> float | None:
        """The mean over the `window` or the `epoch`, which then starts anew; None if empty."""
        self._read()
        total, weight = getattr(self._totals, span)
        setattr(self._totals, span, [0.0, 0.0])
        return total / weight if weight else None

    def require_finite(self) -> None:
        self._read()
        if self._totals.non_finite_since is not None:
            raise self._divergence()

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return asdict(self._totals)

    def _read(self) -> None:
        reports, self._unread, totals = self._unread, [], self._totals
        if not reports:
            return
        raw = [report.raw_loss for report in reports]
        tensors = [loss for loss in raw if isinstance(loss, torch.Tensor)]
        losses = torch.stack(tensors).tolist() if len(tensors) == len(raw) else map(float, raw)
        for report, loss in zip(reports, losses, strict=True):
            for span in (totals.window, totals.epoch):
                span[0] += loss * (report.weight or 1.0)
                span[1] += report.weight or 1.0
            if math.isfinite(loss):
                totals.non_finite_since = None
                continue
            totals.non_finite_since = totals.non_finite_since or report.step
            if report.step - totals.non_finite_since + 1 >= NON_FINITE_STEPS:
                raise self._divergence()

    def _divergence(self) -> Diverged:
        return Diverged(
            f"Training diverged: the loss is not finite from step {self._totals.non_finite_since} "
            "on. Lower optimizer.lr, or set trainer.gradient_clip_val."
        )
