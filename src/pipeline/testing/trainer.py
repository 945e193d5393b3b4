"""The contract of a trainer."""

from pipeline.core.plugin.monitor import MonitorContext, StepReport
from pipeline.core.signals import Signals
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import Skip, checks, require

OBEY = "Return from `fit` as soon as supervisor.step(report) returns True."


class TrainerChecks(RunSuite):
    @checks(
        "trains, and stops at its limit",
        f"Call supervisor.start() once, and train context.model in place. {OBEY}",
        vital=True,
    )
    def trains(self) -> None:
        count, limit = len(self.whole.reports), self.config.trainer.max_steps or 0
        require(count, "It reported no step to the supervisor.")
        require(count <= limit, f"It took {count} steps with max_steps={limit}.")

    @checks("lowers the loss", "Train context.model in place: evaluations read its weights.")
    def learns(self) -> str:
        return self.require_learning()

    @checks("counts its steps from 1", "Report step=supervisor.steps + 1 after each update.")
    def counts(self) -> None:
        for expected, report in enumerate(self.whole.reports, 1):
            require(report.step == expected, f"Update {expected} was reported as {report.step}.")

    @checks("stops when a monitor asks", OBEY)
    def obeys(self) -> None:
        def stop(report: StepReport, context: MonitorContext, _: Signals) -> None:
            context.stop("the check asks")

        if len(self.whole.reports) < 2:
            raise Skip("the run ends after one step")
        count = len(self.start().fit(stop).reports)
        require(count == 1, f"Asked to stop after one step, it took {count}.")

    @checks("is deterministic", "Draw randomness from config.seed, or from the global generators.")
    def deterministic(self) -> None:
        self.require_repetition()

    @checks(
        "resumes exactly",
        "Give supervisor.start a `state` function, restore from supervisor.resumed, and begin at "
        "supervisor.epoch and supervisor.position.",
    )
    def resumes(self) -> None:
        self.require_exact_resume()
