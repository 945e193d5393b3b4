"""The contract of a monitor."""

from pipeline.core.plugin.monitor import MonitorContext, StepReport
from pipeline.core.signals import Signals
from pipeline.testing.short_runs import RunSuite, require_same_weights
from pipeline.testing.suite import checks


class MonitorChecks(RunSuite):
    @checks(
        "watches a whole run",
        "Return a pipeline.Monitor from `build`, log only numbers, and return plain values from "
        "`on_end`.",
        vital=True,
    )
    def watches(self) -> str:
        result = self.whole.folder.read_result()
        stopped = (result.stopped or {}).get("by") == self.subject.name
        return f"it stopped the run at step {result.steps}" if stopped else ""

    @checks(
        "leaves training as it is",
        "Only read the model. To run it, use eval mode under torch.no_grad() and restore the mode. "
        "Draw from a generator of your own.",
    )
    def only_watches(self) -> None:
        def stop_alike(report: StepReport, context: MonitorContext, _: Signals) -> None:
            if report.step == len(self.whole.reports):
                context.stop("as the watched run did")

        alone = self.start(monitor={}).fit(stop_alike)
        require_same_weights(alone, self.whole, "The weights differ from a run without it")

    @checks(
        "resumes exactly",
        "Return all that it remembers from `state_dict`, and restore it in `load_state_dict`.",
    )
    def resumes(self) -> None:
        self.require_exact_resume()
