"""Shows how training is going: a live bar in a terminal or a notebook, plain lines elsewhere."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING

from pipeline.console import format_value, say
from pipeline.monitors.window import Totals
from pipeline.plugin.monitor import EvalReport, Monitor, MonitorContext, StepReport

if TYPE_CHECKING:
    from pipeline.monitors.bar import LiveBar
    from pipeline.monitors.notebook import NotebookBar

BAR_SECONDS = 0.15
NOTEBOOK_SECONDS = 0.5
RECENT_STEPS = 20
SPEED_SECONDS = 5


class ProgressMonitor(Monitor):
    def __init__(self, context: MonitorContext, line_seconds: float) -> None:
        self._total = context.total_steps
        self._objective = context.config.objective
        self._interval = line_seconds
        self._bar: LiveBar | NotebookBar | None = None
        self._recent: deque[StepReport] = deque(maxlen=RECENT_STEPS)
        self._evaluation: EvalReport | None = None
        self._marks: deque[tuple[float, int]] = deque()
        """When the latest steps were shown, which gives the speed."""
        self._due = 0.0

    def on_start(self, step: int) -> None:
        self._marks.append((time.monotonic(), step))
        self._in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        if self._in_notebook:
            from pipeline.monitors.notebook import NotebookBar

            self._bar, self._interval = NotebookBar(), NOTEBOOK_SECONDS
        elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            from pipeline.monitors.bar import LiveBar

            self._bar, self._interval = LiveBar(), BAR_SECONDS
        self._due = time.monotonic() + min(self._interval, 1.0)

    def on_step(self, report: StepReport) -> None:
        self._recent.append(report)
        if time.monotonic() >= self._due:
            self._show(self._bar)

    def on_evaluation(self, report: EvalReport) -> None:
        watched = self._objective.partition("/")[0]
        has_watched = self._evaluation is not None and self._evaluation.spec == watched
        if report.spec != "train" and (report.spec == watched or not has_watched):
            self._evaluation = report

    def on_end(self) -> None:
        if not self._in_notebook:  # A terminal keeps a plain line.
            self.close()
        if self._recent:
            self._show(self._bar, ended=True)

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None

    def _show(self, bar: LiveBar | NotebookBar | None, ended: bool = False) -> None:
        now, last = time.monotonic(), self._recent[-1]
        while len(self._marks) > 1 and now - self._marks[1][0] > SPEED_SECONDS:
            self._marks.popleft()
        since, first_step = self._marks[0]
        speed = (last.step - first_step) / max(now - since, 1e-9)
        self._marks.append((now, last.step))
        self._due = now + self._interval
        # No further back than an epoch, for trainers whose step is a whole pass.
        recent = (
            r for r in self._recent if (r.epoch + 1, r.position) > (last.epoch, last.position)
        )
        parts = [
            f"epoch {last.epoch + 1}",
            f"step {last.step}" + (f"/{self._total}" if self._total else ""),
            f"loss {format_value(Totals().add(recent).loss)}",
            f"{speed:.{0 if speed >= 10 else 2}f} steps/s",
        ]
        if self._total and speed and not ended:
            parts.append(f"{timedelta(seconds=round((self._total - last.step) / speed))} left")
        scores = self._scores()
        if bar:
            bar.draw(last.step, last.step if ended else self._total, "  ".join(parts), scores)
        else:
            say("  ".join([*parts, scores]).rstrip())

    def _scores(self) -> str:
        """The latest evaluation: the objective's metric first, and two others at most."""
        if self._evaluation is None:
            return ""
        metrics, watched = self._evaluation.metrics, self._objective.partition("/")[2]
        names = sorted((name for name in metrics if name != "rows"), key=lambda n: n != watched)
        figures = (f"{name} {format_value(metrics[name])}" for name in names[:3])
        return f"{self._evaluation.spec}: {'  '.join(figures)}"
