"""Kills runs, forks, sweeps and comparisons at seeded moments, and resumes them.

Each is compared with an unbroken one. Between the kill and the resume may come a sync, a move or
the loss of the server.

    python benchmarks/fault_campaign.py [--faults 300] [--seed 0] [--only grid search]

The weights, every metric, the ranking, the exports' answers and MLflow's copy must be the same,
bit for bit. No saved step may be trained again, and no process may outlive the kill. A fork
must leave its parent as it was.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", OMP_NUM_THREADS="1")

import fault_setups  # First, since it puts the tests' helpers on the path.

# isort: split
import fault_workflow
import numpy as np
import psutil
from mlflow import MlflowClient
from plain_training import assert_same_run
from processes import NO_CHARTS, Command

import pipeline
from pipeline.store.folder import RunFolder
from pipeline.store.tracking import shared_sender

EVENTS = ("nothing", "sync", "moved folder", "lost server")
PHASES = {"start": 1, "training": 7, "end": 2}
STEPS, PARENT = Path("steps"), Path("parent")
TIMEOUT_SECONDS = 1500
HOLD_STEPS = 8
"""How far training may run on past the chosen step, however late the kill is."""


class Fault(NamedTuple):
    setup: str
    phase: str
    moment: float
    """As a share of the phase."""
    event: str


class Scenario:
    def __init__(self, name: str) -> None:
        self._command, _, parent = fault_setups.SETUPS[name]
        if parent and not PARENT.exists():
            _complete(parent)
        self._parent_files = _parent_files() if parent else None
        self.whole = Path("whole", name.replace(" ", "-"))
        began = time.time()
        command = _start(self._command.format(self.whole))
        command.wait_until(_steps, TIMEOUT_SECONDS)
        self._seconds_to_start = time.time() - began
        assert command.wait(TIMEOUT_SECONDS) == 0, command.output
        self._steps, self._seconds_to_end = _steps(), time.time() - STEPS.stat().st_mtime
        self._own_steps = sum(map(_saved_steps, _runs(self.whole)))
        """Those of the runs themselves, without the replay that may come before a fork."""

    def suffer(self, fault: Fault, name: str, line: fault_setups.Line | None) -> str:
        """Returns where the kill fell, which is `after the end` if it came too late."""
        folder, settings = Path("cut", name), {"MLFLOW_EXPERIMENT_NAME": name}
        if fault.phase != "end":  # Only then can a kill fall on a chart, and drawing is slow.
            settings[NO_CHARTS] = "1"
        if line := line if fault.event == "lost server" else None:
            settings["MLFLOW_TRACKING_URI"] = line.uri
        is_late = self._kill(fault, folder, settings)
        place = "after the end" if is_late else self._place(folder)
        saved = sum(map(_saved_steps, _runs(folder)))
        exists = RunFolder(folder).record_file is not None
        if fault.event == "sync" and exists:
            _complete(f"sync {folder}", **settings)
        if fault.event == "moved folder" and exists:
            Path("moved").mkdir(exist_ok=True)
            folder = folder.rename(Path("moved", name))
        if line:
            line.is_cut = True
        _complete(f"resume {folder}" if exists else self._command.format(folder), **settings)
        left = self._own_steps - saved if exists else self._steps
        assert _steps() == left, f"{_steps()} steps after {saved} saved ones"
        assert self._parent_files is None or self._parent_files == _parent_files()
        if line:
            line.is_cut = False
            _complete(f"sync {folder}", **settings)
        self._compare(folder, MlflowClient(line.uri if line else None), name)
        shutil.rmtree(folder)
        return place

    def _kill(self, fault: Fault, folder: Path, settings: dict[str, str]) -> bool:
        """Returns whether the command had ended by then."""
        step = 1 + int(fault.moment * (self._steps - HOLD_STEPS - 2))
        step, delay, hold = {
            "start": (0, fault.moment * self._seconds_to_start, self._steps),
            "training": (step, 0, step + HOLD_STEPS),
            "end": (self._steps, fault.moment * self._seconds_to_end, self._steps),
        }[fault.phase]
        command = _start(self._command.format(folder), HOLD_AFTER=str(hold), **settings)
        command.wait_until(lambda: _steps() >= step, TIMEOUT_SECONDS)
        time.sleep(delay)
        family = []
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            family = psutil.Process(command.pid).children(recursive=True)
            command.send(signal.SIGKILL)
        code = command.wait(TIMEOUT_SECONDS)
        assert code in (0, -signal.SIGKILL), command.output
        _await_end(family)
        return code == 0

    def _place(self, folder: Path) -> str:
        if not _steps():
            return "before the first step"
        if _steps() < self._steps:
            return "in training"
        is_finished = RunFolder(folder).read_state().status == "finished"
        return "while uploading to MLflow" if is_finished else "while saving, scoring or exporting"

    def _compare(self, folder: Path, client: MlflowClient, experiment: str) -> None:
        runs = [path.relative_to(folder) for path in _runs(folder)]
        assert runs == [path.relative_to(self.whole) for path in _runs(self.whole)]
        assert _outcome(folder) == _outcome(self.whole)
        groups = [*folder.rglob("sweep.json"), *folder.glob("comparison.json")]
        groups += folder.glob("workflow.json")
        tracked = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        assert [run.info.status for run in tracked] == ["FINISHED"] * (len(runs) + len(groups))
        for place in runs:
            assert_same_run(folder / place, self.whole / place)
            run, whole = pipeline.load(folder / place), pipeline.load(self.whole / place)
            assert run.result.exports == whole.result.exports
            for name, path in run.exports.get("final", {}).items():
                assert _answers(path) == _answers(whole.exports["final"][name])
            for key, points in whole.history.items():
                logged = client.get_metric_history(run.run_id, key)
                assert sorted((metric.step, metric.value) for metric in logged) == points


class WorkflowScenario(Scenario):
    """The same command takes the place of `resume`, and a move is that of the whole project."""

    def __init__(self, name: str) -> None:
        self._project = fault_workflow.make_project(Path("whole", name))
        with contextlib.chdir(self._project):
            super().__init__(name)
        self.whole = fault_workflow.folder_in(self._project)

    def suffer(self, fault: Fault, name: str, line: fault_setups.Line | None) -> str:
        project = fault_workflow.make_project(Path("cut", name))
        settings = {"MLFLOW_EXPERIMENT_NAME": name}
        if line := line if fault.event == "lost server" else None:
            settings["MLFLOW_TRACKING_URI"] = line.uri
        with contextlib.chdir(project):
            is_late = self._kill(fault, Path(), settings)
            folder = fault_workflow.folder_in(project)
            place = "after the end" if is_late else self._place(folder)
            saved = sum(map(_saved_steps, _runs(project)))
            if fault.event == "sync" and folder:
                _complete(f"sync {folder}", **settings)
        if fault.event == "moved folder":
            project = project.rename(project.with_name(f"moved-{name}"))
        with contextlib.chdir(project):
            if line:
                line.is_cut = True
            _complete(self._command, **settings)
            assert _steps() == self._steps - saved, f"{_steps()} steps after {saved} saved ones"
            folder = fault_workflow.folder_in(project)
            if line:
                line.is_cut = False
                _complete(f"sync {folder}", **settings)
            self._compare(folder, MlflowClient(line.uri if line else None), name)
        assert fault_workflow.results_of(project) == fault_workflow.results_of(self._project)
        shutil.rmtree(project)
        return place


def _start(words: str, **settings: str) -> Command:
    for file in (STEPS, output := Path("output.txt").absolute()):
        file.unlink(missing_ok=True)
    return Command(words.split(), output, {"HOLD_AFTER": str(10**9)} | settings)


def _complete(words: str, **settings: str) -> None:
    command = _start(words, **settings)
    assert command.wait(TIMEOUT_SECONDS) == 0, command.output


def _steps() -> int:
    return STEPS.stat().st_size if STEPS.exists() else 0


def _runs(folder: Path) -> list[Path]:
    return sorted(file.parent for file in folder.rglob("result.json"))


def _saved_steps(run: Path) -> int:
    """Counts those that the run trained itself, and did not take from a parent or a trunk."""
    result = RunFolder(run).read_result()
    first = result.fork.step if result.fork else (result.trunk or {}).get("step", 0)
    saved = [int(file.stem.removeprefix("step-")) for file in run.glob("*/step-*.ckpt")]
    return max(saved, default=first) - first


def _parent_files() -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in PARENT.rglob("[!.]*") if file.is_file()}


def _outcome(folder: Path) -> list[object]:
    record = json.loads(RunFolder(folder).record_file.read_bytes())
    standings = [s for e in record.get("experiments", []) for s in e["optimizers"].values()]
    outcome = [record.get(key) for key in ("status", "failure_kind", "ranking", "verdicts")]
    return outcome + [(s["trials"], s["seeds"], s["test"]) for s in standings]


def _await_end(family: list[psutil.Process]) -> None:
    deadline = time.monotonic() + 60
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} outlives the kill"
                time.sleep(0.02)


def _answers(path: Path) -> list[list[float]]:
    import onnxruntime
    import torch

    x = np.load("rows.npz")["x"]
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["logits"], {"input": x})[0].tolist()
    return torch.export.load(path).module()(torch.from_numpy(x))["logits"].tolist()


def draw_faults(count: int, seed: int, names: Sequence[str]) -> list[Fault]:
    draw = random.Random(seed)
    setups = draw.choices(names, [fault_setups.SETUPS[name].share for name in names], k=count)
    phases = draw.choices(list(PHASES), list(PHASES.values()), k=count)
    pairs = zip(setups, phases, strict=True)
    return [Fault(setup, phase, draw.random(), draw.choice(EVENTS)) for setup, phase in pairs]


def campaign(faults: Sequence[Fault]) -> list[str]:
    """In the current folder. Returns where each kill fell, and raises at the first difference."""
    fault_setups.make_project()
    scenarios, places, prefix = {}, [], Path.cwd().name
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared_sender())
        needs_server = any(fault.event == "lost server" for fault in faults)
        line = stack.enter_context(fault_setups.server()) if needs_server else None
        for number, fault in enumerate(faults):
            kind = WorkflowScenario if fault.setup == "workflow" else Scenario
            scenario = scenarios[fault.setup] = scenarios.get(fault.setup) or kind(fault.setup)
            print(f"{number:>3}  {fault.setup}, {fault.event}: ", end="", flush=True)
            for attempt in range(100):  # A kill that comes too late is made earlier.
                earlier = fault._replace(moment=fault.moment / 2**attempt)
                place = scenario.suffer(earlier, f"{prefix}-{number}-{attempt}", line)
                if place != "after the end":
                    break
            print(f"killed {place}, and the same", flush=True)
            places.append(place)
            if len(places) % 10 == 0 or len(places) == len(faults):
                _show_tally(faults[: len(places)], places)
    return places


def _show_tally(faults: Sequence[Fault], places: list[str]) -> None:
    print(f"\n{len(places)} faults, with no loss and no difference:")
    for counted in (places, [fault.setup for fault in faults], [fault.event for fault in faults]):
        print(", ".join(f"{count} {what}" for what, count in Counter(counted).most_common()))
    print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=fault_setups.SETUPS)
    options = parser.parse_args()
    drawn = draw_faults(options.faults, options.seed, options.only or list(fault_setups.SETUPS))
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{project}/mlflow.db"
        campaign(drawn)
