"""Records up to which step a run with a larger budget could go on from this run's checkpoints.

The schedule declares that step. Whether the run's other parts allow it is for the sweep to decide,
in `sweep/trunks.py`.
"""

import sys
from collections.abc import Mapping

from torch import nn

from pipeline.core.compat.lightning import is_instance
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.trainer import LIMITS
from pipeline.store.folder import RunFolder


class Trunk:
    def __init__(
        self, config: Config, model: nn.Module, total_steps: int | None, has_own_evaluations: bool
    ) -> None:
        self._config = config
        # A limit ends training before a trainer's own evaluation or a user's hook could, and the
        # last checkpoint would not tell that they had asked for a stop too.
        self._shares_last_step = not (has_own_evaluations or is_instance(model, "LightningModule"))
        total = total_steps or sys.maxsize
        self.end = min(config.scheduler.shared_steps(total), total - (not self._shares_last_step))
        """The last step that every longer run has in common with this one."""

    def resume(self, folder: RunFolder, step: int) -> None:
        """Keeps an earlier end, since a resume cannot make the steps after it shared."""
        if step:
            recorded = folder.read_result().shared_steps
            if recorded < min(step, self.end):
                self.end = recorded

    def shared_steps(self, steps: int, stopped: Mapping[str, str] | None) -> int:
        """Returns how many of the steps so far a longer run would take in the same way."""
        by = stopped["by"] if stopped else None
        may_go_on = f"trainer.{by}" in LIMITS and self._shares_last_step
        has_last = by is None or by in self._config.monitor or may_go_on
        return max(0, min(self.end, steps if has_last else steps - 1))
