from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline import SchedulerContext, SchedulerSpec, hookimpl

if TYPE_CHECKING:  # Importing torch late keeps every command quick to start.
    from torch.optim.lr_scheduler import LRScheduler


class MySchedulerScheduler(SchedulerSpec):
    """A linear warm-up, then decay with the inverse root of the step."""

    warmup_steps: int = 20
    """Updates until the full rate."""

    def factor(self, updates_done: int) -> float:
        progress = (updates_done + 1) / max(1, self.warmup_steps)
        return float(min(progress, progress**-0.5))

    def build(self, context: SchedulerContext) -> LRScheduler:
        from torch.optim.lr_scheduler import LambdaLR

        return LambdaLR(context.optimizer, self.factor)


@hookimpl
def pipeline_components() -> dict[str, type[SchedulerSpec]]:
    return {
        "my_scheduler": MySchedulerScheduler,
    }
