"""The contract of a monitor plugin. Monitors know nothing of the trainer that calls them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.config import Config


@dataclass(slots=True)
class StepReport:
    """One optimizer update, just done. The model still holds its gradients."""

    step: int
    """Updates so far, from 1."""
    epoch: int
    """From 0."""
    position: int
    """Batches done in this epoch."""
    raw_loss: torch.Tensor | float
    """The update's weighted mean loss. Keep these and read them together, to spare the device."""
    lr: float | None = None
    """The first group's rate in this update."""
    rows: int = 0
    """Rows in this update, over all ranks."""
    weight: float = 0.0
    """The sum of those rows' weights."""
    ends_epoch: bool = False

    @property
    def loss(self) -> float:
        """Reading it waits for the device."""
        return float(self.raw_loss)


@dataclass(frozen=True)
class EvalReport:
    spec: str
    step: int
    epoch: int
    metrics: Mapping[str, float]
    """By bare name, such as `loss`."""


@dataclass(frozen=True)
class MonitorContext:
    path: Path
    """The run folder."""
    config: Config
    model: torch.nn.Module
    total_steps: int | None
    log: Callable[[Mapping[str, float]], None]
    """Records metrics at the current step, in the journal and so in MLflow."""
    stop: Callable[[str], None]
    """Ends training after this step, for the given reason. Exports still run."""
    direction: Callable[[str], Literal["min", "max"]]
    """Which way a metric such as `validation/accuracy` improves."""


class Monitor:
    """Watches training, on the first rank only. Override what you need."""

    def on_start(self, step: int) -> None:
        """Before the first update; `step` is above 0 on a resume."""

    def on_step(self, report: StepReport) -> None:
        """After each update."""

    def on_evaluation(self, report: EvalReport) -> None:
        """After each evaluation during training. Never sees the test set."""

    def on_end(self) -> Mapping[str, Any] | None:
        """When training has ended by itself. What it returns goes into result.json."""
        return None

    def close(self) -> None:
        """Always last, after a failure or an interruption too."""

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs: numbers, strings, tensors, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before `on_start`, on a resume."""


class MonitorSpec(Spec):
    """Builds a monitor."""

    kind: ClassVar[str] = "monitor"
    reads_parameters: ClassVar[bool] = False
    """Set it if the monitor reads the model's weights or gradients, which FSDP shards."""
    stops_training: ClassVar[bool] = False
    """Set it if the monitor ends runs early, which a fair comparison must know."""

    def check_fit(self, direction: Callable[[str], Literal["min", "max"]]) -> None:
        """Raises UserError if it cannot watch this run, as `direction` does for a metric that is
        never computed. No run exists yet."""

    @abstractmethod
    def build(self, context: MonitorContext) -> Monitor: ...
