import json
import time
from pathlib import Path

import psutil
import pytest

from pipeline.core.processes import is_running
from pipeline.store.journal import read_history
from pipeline.sweep import driver

TRAP = '''
import ctypes, os, signal, time
from pathlib import Path

from pipeline import Monitor, MonitorSpec, hookimpl

STARTS = []


class Trap(MonitorSpec):
    """Misbehaves at one step, for as long as the project has no file named `mended`."""

    does: str = "nothing"
    at: int = 5
    seeds: list[int] | None = None

    def build(self, context):
        return Sprung(self, context)


class Sprung(Monitor):
    def __init__(self, spec, context):
        self.spec, self.context = spec, context

    def on_start(self, step):
        import torch

        STARTS.append(step)
        with (self.context.path / "starts").open("a") as file:
            print(step, len(STARTS), torch.get_num_threads(), file=file)

    def on_step(self, report):
        spec, context = self.spec, self.context
        chosen = spec.seeds is None or context.config.seed in spec.seeds
        if report.step != spec.at or not chosen or Path("mended").exists():
            return
        if spec.does == "raise":
            raise ValueError("a fault of the user's")
        if spec.does == "diverge":
            next(context.model.parameters()).data.fill_(float("nan"))
        if spec.does == "segfault":
            ctypes.string_at(0)
        if spec.does == "oom":
            os.kill(os.getpid(), signal.SIGKILL)
        if spec.does == "await_signal":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            handler = signal.signal(signal.SIGTERM, lambda *_: STARTS.append("signal"))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            (context.path / "pid").write_text(str(os.getpid()))
            (context.path / "pid").rename(context.path / "waiting")
            while "signal" not in STARTS:
                time.sleep(0.01)
            signal.signal(signal.SIGTERM, handler)
            signal.raise_signal(signal.SIGTERM)


@hookimpl
def pipeline_components():
    return {"trap": Trap}
'''


class Sweep:
    """A sweep of tiny trials in the folder `sweep`, with the trap among its monitors."""

    quick = ("trainer.max_steps=12", "model.hidden=[8]", "monitor=[trap]", "exporter=[]")

    def __init__(self, project):
        self.path = project / "sweep"

    def command(self, *overrides):
        return ["train", "-m", "hydra.sweep.dir=sweep", *self.quick, *overrides]

    def stacked(self, *overrides):
        """Leaves the trap out, so that all trials share one process."""
        return self.command("monitor=[]", "hydra.launcher.n_jobs=1", *overrides)

    @property
    def summary(self):
        return json.loads((self.path / "sweep.json").read_text())

    @property
    def statuses(self):
        return [trial["status"] for trial in self.summary["trials"]]

    def result(self, trial):
        return json.loads((self.path / str(trial) / "result.json").read_text())

    def starts(self, trial):
        """The step that each of its starts began from."""
        lines = (self.path / str(trial) / "starts").read_text().splitlines()
        return [int(line.split()[0]) for line in lines]

    def files(self, trial):
        files = (file for file in (self.path / str(trial)).rglob("[!.]*") if file.is_file())
        return {file: file.stat().st_mtime_ns for file in files if file.name != "tracking.json"}

    def is_waiting(self, trial):
        return (self.path / str(trial) / "waiting").exists()

    def process(self, trial):
        return psutil.Process(int((self.path / str(trial) / "waiting").read_text()))

    def mend(self):
        (self.path.parent / "mended").touch()

    def assert_equal(self, trial, run):
        one, other = self.path / str(trial), Path(run)
        weights = [(path / "model.safetensors").read_bytes() for path in (one, other)]
        assert weights[0] == weights[1]
        assert read_history(one / "metrics.jsonl") == read_history(other / "metrics.jsonl")

    @staticmethod
    def await_end(processes):
        deadline = time.monotonic() + 120
        while alive := [process for process in processes if is_running(process.pid)]:
            assert time.monotonic() < deadline, f"still alive: {alive}"
            time.sleep(0.05)


@pytest.fixture
def sweep(project, monkeypatch):
    monkeypatch.setattr(driver, "write_report", lambda folder: None)  # It takes a second.
    (project / "plugins").mkdir()
    (project / "plugins" / "trap.py").write_text(TRAP)
    return Sweep(project)


@pytest.fixture
def children(shared_store):
    """The MLflow runs under a sweep's parent run, by name."""
    from mlflow import MlflowClient

    def find(sweep):
        client = MlflowClient(shared_store)
        parent = client.get_run(sweep.summary["run_id"]).info
        query = f"tags.mlflow.parentRunId = '{parent.run_id}'"
        runs = client.search_runs([parent.experiment_id], query)
        return parent, sorted((run.info.run_name, run.info.status) for run in runs)

    return find
