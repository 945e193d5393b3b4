"""The monitors that read weights and gradients: their norms, and event files for TensorBoard."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from pipeline.components.monitors.progress import Totals
from pipeline.core.plugin.config import TRAINING_LOSS
from pipeline.core.plugin.monitor import EvalReport, Monitor, MonitorContext, StepReport


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: param.detach() for name, param in model.named_parameters()}


def _gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns each gradient by its parameter's name. A sparse one gives its stored values."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: g.coalesce().values() if g.is_sparse else g for name, g in found.items()}


@dataclass(eq=False)
class SummariesMonitor(Monitor):
    context: MonitorContext
    interval: int
    per_parameter: bool
    optimizer_state: bool
    relative_updates: bool

    def __post_init__(self) -> None:
        self._before: dict[str, torch.Tensor] = {}
        """A copy of the weights, held only across an update that will be summarised."""

    def on_start(self, step: int) -> None:
        if (step + 1) % self.interval:
            self._before = {}
        elif not self._before:
            self._remember()

    def on_step(self, report: StepReport) -> None:
        if report.step % self.interval == 0:
            self._summarise()
        if (report.step + 1) % self.interval == 0:
            self._remember()

    def _remember(self) -> None:
        self._before = {name: value.clone() for name, value in _weights(self.context.model).items()}

    def _summarise(self) -> None:
        weights = _weights(self.context.model)
        updates = {n: weights[n] - old.to(weights[n].device) for n, old in self._before.items()}
        metrics = self._relative(updates) if self.relative_updates else {}
        self._before = {}
        kinds = {"gradient": _gradients(self.context.model), "weight": weights, "update": updates}
        if self.optimizer_state:
            kinds |= self._state_tensors()
        for kind, tensors in kinds.items():
            if tensors:
                norms = torch.stack([value.float().norm().cpu() for value in tensors.values()])
                key = f"summaries/{kind}_norm"
                metrics[key] = float(norms.norm())
                if self.per_parameter:
                    named = zip(tensors, norms.tolist(), strict=True)
                    metrics |= {f"{key}/{name}": norm for name, norm in named}
        self.context.log(metrics)

    def _relative(self, updates: dict[str, torch.Tensor]) -> dict[str, float]:
        """Divides each update's norm by that of the weights before it, unless those were zero."""
        sizes = {name: float(old.float().norm()) for name, old in self._before.items()}
        return {
            f"summaries/relative_update/{name}": float(update.float().norm()) / sizes[name]
            for name, update in updates.items()
            if sizes[name]
        }

    def _state_tensors(self) -> dict[str, dict[str, torch.Tensor]]:
        """Returns the state's tensors by their key, and then by their parameter's name."""
        names = {param: name for name, param in self.context.model.named_parameters()}
        kinds: dict[str, dict[str, torch.Tensor]] = {}
        for optimizer in self.context.optimizers:
            state = getattr(optimizer, "state", {})  # A class need not derive from torch's.
            for param, name in names.items():
                for key, value in state.get(param, {}).items():
                    # A scalar is a counter, such as Adam's `step`.
                    if isinstance(value, torch.Tensor) and value.ndim:
                        kinds.setdefault(f"state/{key}", {})[name] = value.detach().to_dense()
        return kinds

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before = state["before"]


@dataclass(eq=False)
class TensorBoardMonitor(Monitor):
    context: MonitorContext
    interval: int
    histogram_interval: int | None

    def __post_init__(self) -> None:
        self._unread: list[StepReport] = []
        self._window = Totals()
        self._step = 0
        self._writer: Any = None

    def on_start(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # It needs the tensorboard extra.

        self._step = step
        # With purge_step, TensorBoard hides what a killed run wrote after its last checkpoint.
        self._writer = SummaryWriter(self.context.path / "tensorboard", purge_step=step + 1)

    def on_step(self, report: StepReport) -> None:
        self._step = report.step
        self._unread.append(report)
        if report.step % self.interval == 0:
            self._write_loss()
            if report.lr is not None:
                self._writer.add_scalar("train/lr", report.lr, report.step)
        if self.histogram_interval and report.step % self.histogram_interval == 0:
            self._write_histograms()

    def on_evaluation(self, report: EvalReport) -> None:
        prefix = "train/epoch_" if report.spec == "train" else f"{report.spec}/"
        for name, value in report.metrics.items():
            if name != "rows":
                self._writer.add_scalar(f"{prefix}{name}", value, report.step)

    def on_end(self) -> None:
        if self._unread or self._window.steps:
            self._write_loss()
        if self.histogram_interval and self._step % self.histogram_interval:
            self._write_histograms()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write_loss(self) -> None:
        self._writer.add_scalar(TRAINING_LOSS, self._window.add(self._unread).loss, self._step)
        self._window, self._unread = Totals(), []

    def _write_histograms(self) -> None:
        model = self.context.model
        for kind, tensors in {"weights": _weights(model), "gradients": _gradients(model)}.items():
            for name, tensor in tensors.items():
                # A histogram has no bin for NaN or infinity.
                values = tensor.detach()[tensor.isfinite()].float()
                if len(values):
                    self._writer.add_histogram(f"{kind}/{name}", values, self._step, bins=64)

    def state_dict(self) -> dict[str, Any]:
        if self._writer:
            self._writer.flush()
        self._window, self._unread = self._window.add(self._unread), []
        return asdict(self._window)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = Totals(**state)
