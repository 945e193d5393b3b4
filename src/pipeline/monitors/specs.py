"""The options of the built-in monitors."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from pipeline.errors import UserError, suggest
from pipeline.plugin.config import TRAINING_LOSS
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.monitor import Monitor, MonitorContext, MonitorSpec

if TYPE_CHECKING:
    from pipeline.plugin.config import Config


class Progress(MonitorSpec):
    """Shows the loss, the speed and the time left: a live bar, or plain lines in a log."""

    line_seconds: float = Field(10, gt=0)
    """The time between lines when the output is not a terminal."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.monitors.progress import ProgressMonitor

        return ProgressMonitor(context, self.line_seconds)


class EarlyStopping(MonitorSpec):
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
        from pipeline.monitors.stopping import EarlyStoppingMonitor

        config = context.config
        if not self._is_wanted(config):
            return Monitor()
        metric = self.metric or config.objective
        direction = self.direction or context.direction(metric)
        return EarlyStoppingMonitor(context, metric, direction, self.patience, self.min_delta)

    def _is_wanted(self, config: Config) -> bool:
        """Unasked, it cuts short no solver, no planned schedule and no module's own training."""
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
        from pipeline.monitors.stopping import TimeLimitMonitor

        return TimeLimitMonitor(context, self.seconds)


class Phase(MonitorSpec):
    """Reports the weighted mean loss and the example count of each phase, and of the whole run."""

    minibatches_per_phase: int = Field(50, ge=1)
    """Updates in a phase."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.monitors.phase import PhaseMonitor

        return PhaseMonitor(context, self.minibatches_per_phase)


class Summaries(MonitorSpec):
    """Logs the norms of the gradient, the weights and the update."""

    reads_parameters: ClassVar[bool] = True

    every_n_steps: int = Field(100, ge=1)
    """Updates between summaries."""
    per_parameter: bool = False
    """Also log each parameter's own norms."""

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.monitors.summaries import SummariesMonitor

        return SummariesMonitor(context, self.every_n_steps, self.per_parameter)


class TensorBoard(MonitorSpec):
    """Writes TensorBoard event files under tensorboard/ in the run folder."""

    reads_parameters: ClassVar[bool] = True

    every_n_steps: int = Field(50, ge=1)
    """Updates between points of the training loss and the rate."""
    histograms_every_n_steps: int | None = Field(200, ge=1)
    """Updates between histograms of weights and gradients; also at the end. Null: none."""

    def check_fit(self, direction: Callable[[str], str]) -> None:
        # Not in `check`: a saved run must open where the extra is absent.
        if find_spec("tensorboard") is None:
            raise UserError(
                f"monitor.{self.name} needs an extra. Install it with: "
                "pip install 'experiment-pipeline[tensorboard]'"
            )

    def build(self, context: MonitorContext) -> Monitor:
        from pipeline.monitors.tensorboard import TensorBoardMonitor

        return TensorBoardMonitor(context, self.every_n_steps, self.histograms_every_n_steps)


@hookimpl
def pipeline_components() -> dict[str, type[MonitorSpec]]:
    return {
        "progress": Progress,
        "early_stopping": EarlyStopping,
        "phase": Phase,
        "summaries": Summaries,
        "time_limit": TimeLimit,
        "tensorboard": TensorBoard,
    }
