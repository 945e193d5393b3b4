"""The options of the built-in monitors, and the two monitors that stop a run."""

import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from pydantic import Field

from pipeline.core.console import format_value
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import TRAINING_LOSS, Config
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.monitor import (
    EvalReport,
    Monitor,
    MonitorContext,
    MonitorSpec,
    StepReport,
)


class _Stackable(MonitorSpec):
    works_in_stacks: ClassVar[bool] = True


class Progress(_Stackable):
    """Shows the loss, the speed and the time left: a live bar, or plain lines in a log."""

    line_seconds: float = Field(10, gt=0)
    """The time between lines when the output is not a terminal."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.components.monitors.progress import ProgressMonitor

        return ProgressMonitor(context, self.line_seconds)


class EarlyStopping(_Stackable):
    """Stops when a metric has ceased to improve."""

    stops_training: ClassVar[bool] = True

    metric: str | None = None
    """SPEC/METRIC, or train/loss for each epoch's mean. Null: the objective."""
    direction: Literal["min", "max"] | None = None
    """Which way `metric` improves. Null: as that metric says."""
    patience: int = Field(10, ge=1)
    """Stop after this many evaluations in a row without an improvement."""
    min_delta: float = Field(0.0, ge=0)
    """A change must be larger than this to count as an improvement."""

    def check(self, config: Config) -> None:
        if self.metric in (None, TRAINING_LOSS):
            return
        key = f"monitor.{self.name}.metric"
        name, _, metric = str(self.metric).partition("/")
        if not metric:
            raise UserError(f"{key}: write SPEC/METRIC, such as validation/{name or 'loss'}.")
        if name not in config.eval:
            choices = [f"{n}/{metric}" for n, spec in config.eval.items() if not spec.held_out]
            hint = suggest(str(self.metric), [*choices, TRAINING_LOSS])
            raise UserError(f"{key}: there is no eval spec '{name}'. {hint}")
        if config.eval[name].held_out:
            raise UserError(
                f"{key}: '{self.metric}' would stop on the test set, which is scored once and "
                f"selects nothing. Use validation/{metric} or another spec."
            )

    def check_fit(self, direction: Callable[[str], str]) -> None:
        if self.metric and not self.direction:
            direction(self.metric)

    def build(self, context: MonitorContext) -> Monitor:
        config = context.config
        if not self._is_wanted(config):
            return Monitor()
        metric = self.metric or config.objective
        direction = self.direction or context.direction(metric)
        return EarlyStoppingMonitor(context, self, metric, direction)

    def _is_wanted(self, config: Config) -> bool:
        """Returns whether to stop early.

        Unless the user asks for it, it leaves alone a solver, a schedule that spans the run and a
        module's own optimizer.
        """
        options = set(type(self).model_fields) - {"name"}
        if self.model_dump(exclude_defaults=True, include=options):
            return True
        if any(config.picked(f"monitor.{self.name}.{option}") for option in options):
            return True
        if config.trainer.converges:
            return False
        if config.origin.has_first_defaults:
            return not (config.objective == TRAINING_LOSS and config.optimizer.from_model)
        if config.picked(f"monitor.{self.name}"):
            return True
        return not (config.optimizer.from_model or config.scheduler.spans_run())


class TimeLimit(MonitorSpec):
    """Stops cleanly after a time, and still exports."""

    stops_training: ClassVar[bool] = True

    seconds: float = Field(3600, gt=0)
    """Training time, counted over all resumes."""

    def build(self, context: MonitorContext) -> Monitor:
        return TimeLimitMonitor(context, self.seconds)


class Phase(_Stackable):
    """Reports the weighted mean loss and the example count of each phase, and of the whole run."""

    minibatches_per_phase: int = Field(50, ge=1)
    """Updates in a phase."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.components.monitors.progress import PhaseMonitor

        return PhaseMonitor(context, self.minibatches_per_phase)


class Summaries(_Stackable):
    """Logs the norms of the gradient, the weights and the update."""

    reads_parameters: ClassVar[bool] = True

    every_n_steps: int = Field(100, ge=1)
    """Updates between summaries."""
    per_parameter: bool = False
    """Also log each parameter's own norms."""
    optimizer_state: bool = False
    """Also log the norm of each kind of tensor that the optimizer keeps, such as exp_avg."""
    relative_updates: bool = False
    """Also log the norm of each layer's update, divided by the norm of its weights."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.components.monitors.summaries import SummariesMonitor

        options = self.per_parameter, self.optimizer_state, self.relative_updates
        return SummariesMonitor(context, self.every_n_steps, *options)


class Sharpness(_Stackable):
    """Logs the largest eigenvalue of the training loss's Hessian."""

    reads_parameters: ClassVar[bool] = True

    every_n_steps: int = Field(100, ge=1)
    """Updates between measurements."""
    rows: int = Field(2048, ge=1)
    """The loss is taken over a fixed sample of this many training rows, in whole batches."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.components.monitors.sharpness import SharpnessMonitor

        return SharpnessMonitor(context, self.every_n_steps, self.rows)


class TensorBoard(_Stackable):
    """Writes TensorBoard event files under tensorboard/ in the run folder."""

    reads_parameters: ClassVar[bool] = True

    every_n_steps: int = Field(50, ge=1)
    """Updates between points of the training loss and the rate."""
    histograms_every_n_steps: int | None = Field(200, ge=1)
    """Updates between histograms of weights and gradients; also at the end. Null: none."""

    def check_fit(self, direction: Callable[[str], str]) -> None:
        # This is not in `check`, since a saved run must open where the extra is absent.
        if find_spec("tensorboard") is None:
            raise UserError(
                f"monitor.{self.name} needs an extra. Install it with: "
                "pip install 'experiment-pipeline[tensorboard]'"
            )

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.components.monitors.summaries import TensorBoardMonitor

        return TensorBoardMonitor(context, self.every_n_steps, self.histograms_every_n_steps)


class EarlyStoppingMonitor(Monitor):
    def __init__(
        self, context: MonitorContext, spec: EarlyStopping, metric: str, direction: str
    ) -> None:
        self._stop, self._spec, self._metric = context.stop, spec, metric
        self._sign = 1 if direction == "min" else -1
        self._best: float | None = None
        self._best_step: int | None = None
        # This lags the best by up to min_delta, so that small gains add up to an improvement.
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
        if cost < self._to_beat - self._spec.min_delta:
            self._to_beat, self._waited = cost, 0
            return
        self._waited += 1
        if self._waited >= self._spec.patience:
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


@hookimpl
def pipeline_components() -> dict[str, type[MonitorSpec]]:
    return {
        "progress": Progress,
        "early_stopping": EarlyStopping,
        "phase": Phase,
        "summaries": Summaries,
        "sharpness": Sharpness,
        "time_limit": TimeLimit,
        "tensorboard": TensorBoard,
    }
