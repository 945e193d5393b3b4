"""The contract of a monitor plugin. Monitors know nothing of the trainer that calls them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pipeline.core.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.core.plugin.config import Config
    from pipeline.core.plugin.data import Data


@dataclass(slots=True)
class StepReport:
    """Describes the optimizer update that has just ended. The model still holds its gradients."""

    step: int
    """The number of updates so far, counting this one."""
    epoch: int
    """The epoch, counted from 0."""
    position: int
    """The number of batches done in this epoch."""
    raw_loss: torch.Tensor | float
    """The update's weighted mean loss. Read several at once, to avoid a GPU sync for each."""
    lr: float | None = None
    """The first parameter group's learning rate in this update."""
    rows: int = 0
    """Rows in this update, over all ranks."""
    weight: float = 0.0
    """The sum of those rows' weights."""
    ends_epoch: bool = False
    group_rates: Sequence[float | None] = ()
    """Each parameter group's learning rate in this update."""

    @property
    def loss(self) -> float:
        """Returns the loss as a float, which waits for the device."""
        return float(self.raw_loss)


@dataclass(frozen=True)
class EvalReport:
    spec: str
    step: int
    epoch: int
    metrics: Mapping[str, float]
    """The scores by name, such as `loss`, without the spec's prefix."""


@dataclass(frozen=True)
class MonitorContext:
    path: Path
    """The run folder."""
    config: Config
    model: torch.nn.Module
    total_steps: int | None
    log: Callable[[Mapping[str, float]], None]
    """Records metrics at the current step, in metrics.jsonl and so in MLflow."""
    stop: Callable[[str], None]
    """Ends training after this step, for the given reason. Exports still run."""
    direction: Callable[[str], Literal["min", "max"]]
    """Returns which way a metric such as `validation/accuracy` improves."""
    optimizers: Sequence[torch.optim.Optimizer] = ()
    """To read `param_groups` and `state` from. A module may have several, and a solver none."""
    data: Data | None = None
    """The run's data. Reading from a stream or from a user's loader may change the training."""


class Monitor:
    """Watches training, on the first rank only. Override what you need."""

    def on_start(self, step: int) -> None:
        """Called before the first update. On a resume, `step` is above 0."""

    def on_step(self, report: StepReport) -> None:
        """Called after each update."""

    def on_evaluation(self, report: EvalReport) -> None:
        """Called after each evaluation during training, but never for the test set."""

    def on_end(self) -> Mapping[str, Any] | None:
        """Called when training has ended normally. What it returns goes into result.json."""
        return None

    def close(self) -> None:
        """Always called last, even after a failure or an interruption."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs: numbers, strings, tensors, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_start`, on a resume."""


class MonitorSpec(Spec):
    """Builds a monitor."""

    kind: ClassVar[str] = "monitor"
    reads_parameters: ClassVar[bool] = False
    """Set it if the monitor reads the model's weights or gradients, which FSDP shards."""
    stops_training: ClassVar[bool] = False
    """Set it if the monitor ends runs early, which a fair comparison must know."""
    works_in_stacks: ClassVar[bool] = False
    """Set it if the monitor only reads the model and the optimizer, puts no hook on them, and goes
    by no clock. A sweep that names no trainer may then batch its trials in one process."""

    def check_fit(self, direction: Callable[[str], Literal["min", "max"]]) -> None:
        """Raises UserError, before the run is created, if the monitor cannot watch it. Calling
        `direction` raises one for a metric that the run never computes."""

    @abstractmethod
    def build(self, context: MonitorContext) -> Monitor: ...
