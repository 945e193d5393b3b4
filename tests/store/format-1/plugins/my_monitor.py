from typing import Any

from pipeline import EvalReport, Monitor, MonitorContext, MonitorSpec, hookimpl


class Watcher(Monitor):
    def __init__(self, context: MonitorContext, limit: float) -> None:
        self.context, self.limit = context, limit
        self.lowest = float("inf")

    def on_evaluation(self, report: EvalReport) -> None:
        if report.spec != "validation":
            return
        self.lowest = min(self.lowest, report.metrics["loss"])
        rise = report.metrics["loss"] - self.lowest
        self.context.log({"validation/rise": rise})
        if rise > self.limit:
            self.context.stop(f"the validation loss rose by {rise:.3g}")

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run must remember."""
        return {"lowest": self.lowest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lowest = state["lowest"]


class MyMonitorMonitor(MonitorSpec):
    """Stops when the validation loss has risen too far above its lowest."""

    limit: float = 0.1
    """The rise that stops the run."""

    def build(self, context: MonitorContext) -> Monitor:
        return Watcher(context, self.limit)


@hookimpl
def pipeline_components() -> dict[str, type[MonitorSpec]]:
    return {
        "my_monitor": MyMonitorMonitor,
    }
