"""The contract of a trainer plugin."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from pipeline.plugin.spec import Spec

if TYPE_CHECKING:
    import torch

    from pipeline.config.settings import Config
    from pipeline.plugin.data import Data
    from pipeline.training.supervisor import Supervisor

DEFAULT_EPOCHS = 100


@dataclass(frozen=True)
class FitContext:
    path: Path
    """The run folder."""
    config: Config
    data: Data
    model: torch.nn.Module
    """Train it in place: evaluations and checkpoints read its weights."""
    supervisor: Supervisor
    """Runs the monitors, evaluations and checkpoints, and says when to stop."""


class TrainerSpec(Spec):
    """Fits the model, reporting each step to the supervisor."""

    kind: ClassVar[str] = "trainer"
    converges: ClassVar[bool] = False
    """Set it if the trainer solves to an optimum. Its last weights are then kept unless a
    monitor stopped it, and `early_stopping` acts only when configured."""

    max_steps: int | None = Field(None, ge=1)
    """Stop after this many updates."""
    max_epochs: int | None = Field(None, ge=1)
    """Stop after this many passes; 100 when neither limit is set."""
    threads: int | None = Field(None, ge=1)
    """CPU threads for each process. Null: one for a small dense network, or else the cores."""

    @property
    def epoch_limit(self) -> int | None:
        return self.max_epochs or (None if self.max_steps else DEFAULT_EPOCHS)

    def check_fit(self, config: Config, data: Data, model: torch.nn.Module) -> None:
        """Raises UserError if it cannot train this model on this data here. No run exists yet."""

    def process_count(self) -> int:
        """How many ranks to start on this machine. With one, training stays in this process."""
        return 1

    def rank_count(self) -> int:
        """Ranks over all machines."""
        return self.process_count()

    def device_type(self) -> str:
        """Where the kept weights are scored: `cpu`, `cuda` or `mps`."""
        return "cpu"

    @abstractmethod
    def fit(self, context: FitContext) -> None:
        """Calls `supervisor.start` once, then `supervisor.step` after each update until True."""
