"""A plugin that brings about a fault at a chosen point, once."""

from pathlib import Path

PLUGIN = """
import os, signal, time
from pathlib import Path
from pipeline import ExporterSpec, Monitor, MonitorSpec, hookimpl


def strike(point):
    order = Path("fault.txt")
    if not order.exists() or order.read_text().split()[0] != point:
        return
    fault = order.read_text().split()[1]
    order.unlink()
    if fault == "raise":
        raise RuntimeError("the planned fault")
    if fault == "wait":
        Path("waiting").touch()
        while Path("waiting").exists():
            time.sleep(0.01)
    else:
        os.kill(os.getpid(), signal.Signals[fault])


class Striker(Monitor):
    def on_step(self, report):
        strike(str(report.step))


class AtStep(MonitorSpec):
    def build(self, context):
        return Striker()


class AtExport(ExporterSpec):
    def export(self, context):
        (context.path / "half.txt").write_text("half")
        strike("export")
        (context.path / "half.txt").write_text("whole")
        return context.path / "half.txt"


@hookimpl
def pipeline_components():
    return {"fault": AtStep, "faulty": AtExport}
"""


def plan_fault(point, fault):
    """`point` is a step or `export`; `fault` is `raise`, `wait` or a signal's name."""
    Path("plugins").mkdir(exist_ok=True)
    Path("plugins/fault.py").write_text(PLUGIN)
    Path("fault.txt").write_text(f"{point} {fault}")
