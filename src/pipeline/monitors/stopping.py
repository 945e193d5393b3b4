"""The monitors that end a run."""

import math
import time
from typing import Any

from pipeline.console import format_value
from pipeline.plugin.monitor import EvalReport, Monitor, MonitorContext, StepReport


class EarlyStoppingMonitor(Monitor):
    def __init__(
        self, context: MonitorContext, metric: str, direction: str, patience: int, min_delta: float
    ) -> None:
        self._stop = context.stop
        self._metric = metric
        self._sign = 1 if direction == "min" else -1
        self._patience = patience
        self._min_delta = min_delta
        self._best: float | None = None
        self._best_step: int | None = None
        # Lags behind the best by up to min_delta, so that small gains add up to an improvement.
        self._to_beat = math.inf
        self._waited = 0

    def on_evaluation(self, report: EvalReport) -> None:
        spec, _, name = self._metric.partition("/")
        if report.spec != spec:
            return
        value = report.metrics.get(name, math.nan)
        cost = self._sign * value if math.isfinite(value) else math.inf
        if cost < (math.inf if self._best is None else self._sign * self._best):
            self._best, self._best_step = value, report.step
        if cost < self._to_beat - self._min_delta:
            self._to_beat, self._waited = cost, 0
            return
        self._waited += 1
        if self._waited >= self._patience:
            evaluations = f"{self._waited} evaluation{'s' * (self._waited > 1)}"
            best = f"; the best was {format_value(self._best)} at step {self._best_step}"
            found = best if self._best is not None else "; it was never finite"
            self._stop(f"{self._metric} did not improve in {evaluations}{found}")

    def on_end(self) -> dict[str, Any]:
        return {"metric": self._metric, "best_step": self._best_step, "best_value": self._best}

    def state_dict(self) -> dict[str, Any]:
        return self.on_end() | {"to_beat": self._to_beat, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("metric") == self._metric:
            self._best, self._best_step = state["best_value"], state["best_step"]
            self._to_beat, self._waited = state["to_beat"], state["waited"]


class TimeLimitMonitor(Monitor):
    def __init__(self, context: MonitorContext, seconds: float) -> None:
        self._stop = context.stop
        self._seconds = seconds
        self._spent = 0.0
        self._origin = 0.0

    def on_start(self, step: int) -> None:
        self._origin = time.monotonic() - self._spent

    def on_step(self, report: StepReport) -> None:
        self._spent = time.monotonic() - self._origin
        if self._spent >= self._seconds:
            self._stop(f"training reached its limit of {self._seconds:g} seconds")

    def state_dict(self) -> dict[str, Any]:
        return {"spent": self._spent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._spent = state["spent"]
