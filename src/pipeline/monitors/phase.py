"""Reports training phase by phase, as Kaldi's trainers do."""

from typing import Any

from pipeline.console import format_value, say
from pipeline.monitors.window import Totals
from pipeline.plugin.monitor import Monitor, MonitorContext, StepReport


class PhaseMonitor(Monitor):
    def __init__(self, context: MonitorContext, length: int) -> None:
        self._log = context.log
        self._length = length
        self._unread: list[StepReport] = []
        self._phase = Totals()
        self._run = Totals()
        self._finished_phases = 0

    def on_step(self, report: StepReport) -> None:
        self._unread.append(report)
        if self._phase.steps + len(self._unread) >= self._length:
            self._read()
            self._report_phase()
            self._phase = Totals()
            self._finished_phases += 1

    def on_end(self) -> dict[str, Any]:
        # The unfinished phase stays open, for a resume with a higher limit to complete.
        self._read()
        if self._phase.steps:
            self._report_phase(" (unfinished)")
        say(f"total: {_describe(self._run)}")
        phases = self._finished_phases + bool(self._phase.steps)
        return {"phases": phases, "loss": self._run.loss, "examples": self._run.rows}

    def _read(self) -> None:
        self._phase.add(self._unread)
        self._run.add(self._unread)
        self._unread.clear()

    def _report_phase(self, remark: str = "") -> None:
        self._log({"phase/loss": self._phase.loss, "phase/examples": self._phase.rows})
        say(f"phase {self._finished_phases + 1}{remark}: {_describe(self._phase)}")

    def state_dict(self) -> dict[str, Any]:
        self._read()
        totals = {"phase": self._phase.as_dict(), "run": self._run.as_dict()}
        return totals | {"finished_phases": self._finished_phases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._phase, self._run = Totals(**state["phase"]), Totals(**state["run"])
        self._finished_phases = state["finished_phases"]


def _describe(totals: Totals) -> str:
    return f"mean loss {format_value(totals.loss)} over {totals.rows:,} examples"
