"""Event files for TensorBoard."""

from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pipeline.monitors.summaries import gradients
from pipeline.monitors.window import Totals
from pipeline.plugin.config import TRAINING_LOSS
from pipeline.plugin.monitor import EvalReport, Monitor, MonitorContext, StepReport


class TensorBoardMonitor(Monitor):
    def __init__(
        self, context: MonitorContext, interval: int, histogram_interval: int | None
    ) -> None:
        self._context = context
        self._interval = interval
        self._histogram_interval = histogram_interval
        self._unread: list[StepReport] = []
        self._window = Totals()
        self._step = 0
        self._writer: Any = None

    def on_start(self, step: int) -> None:
        self._step = step
        # TensorBoard then hides what a killed process wrote after its last checkpoint.
        self._writer = SummaryWriter(self._context.path / "tensorboard", purge_step=step + 1)

    def on_step(self, report: StepReport) -> None:
        self._step = report.step
        self._unread.append(report)
        if report.step % self._interval == 0:
            self._write_loss()
            if report.lr is not None:
                self._writer.add_scalar("train/lr", report.lr, report.step)
        if self._histogram_interval and report.step % self._histogram_interval == 0:
            self._write_histograms()

    def on_evaluation(self, report: EvalReport) -> None:
        prefix = "train/epoch_" if report.spec == "train" else f"{report.spec}/"
        for name, value in report.metrics.items():
            if name != "rows":
                self._writer.add_scalar(f"{prefix}{name}", value, report.step)

    def on_end(self) -> None:
        if self._unread or self._window.steps:
            self._write_loss()
        if self._histogram_interval and self._step % self._histogram_interval:
            self._write_histograms()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write_loss(self) -> None:
        self._writer.add_scalar(TRAINING_LOSS, self._window.add(self._unread).loss, self._step)
        self._window, self._unread = Totals(), []

    def _write_histograms(self) -> None:
        model = self._context.model
        weights = {name: param.detach() for name, param in model.named_parameters()}
        for kind, tensors in {"weights": weights, "gradients": gradients(model)}.items():
            for name, tensor in tensors.items():
                # A histogram has no bin for NaN or infinity.
                values = tensor.detach()[tensor.isfinite()].float()
                if len(values):
                    self._writer.add_histogram(f"{kind}/{name}", values, self._step, bins=64)

    def state_dict(self) -> dict[str, Any]:
        if self._writer:
            self._writer.flush()
        self._window, self._unread = self._window.add(self._unread), []
        return self._window.as_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = Totals(**state)
