"""Kills runs with SIGKILL at random moments, resumes them, and compares each with an unbroken run.

    python benchmarks/fault_campaign.py [--kills 100] [--seed 0]

The weights, every metric, the exports' answers and MLflow's copy must be the same, bit for bit,
and no process may outlive the kill. The seed fixes each moment as a share of the run's time.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np  # noqa: E402
import psutil  # noqa: E402
import tables  # noqa: E402
from mlflow import MlflowClient  # noqa: E402
from PIL import Image  # noqa: E402
from plain_training import assert_same_run, save_rows  # noqa: E402
from processes import Command  # noqa: E402

import pipeline  # noqa: E402

COMMON = (
    "model.dropout=0.2 data.batch_size=8 checkpoint.every_n_steps=37 tracking.log_every_n_steps=3 "
    "trainer.max_steps=300 trainer.threads=1 trainer.accelerator=cpu exporter=[] "
    "monitor.early_stopping.patience=50"
)
ARRAYS = "data=arrays data.path=rows.npz"
SCENARIOS = {
    "accumulation": f"{ARRAYS} trainer.accumulate_grad_batches=3 model.batch_norm=true "
    "scheduler=cosine scheduler.warmup_steps=20 +monitor=phase",
    "early stopping": f"{ARRAYS} scheduler=plateau eval.validation.every_n_steps=7 "
    "monitor.early_stopping.patience=25",
    "augmentation": "data=images data.path=images data.crop=2 data.flip=true model=cnn",
    "loader workers": "data=custom data._target_=mine.Noisy data.workers=2 +data.count=800",
    "streamed table": "data=table data.path=people.csv data.target=label data.stream=true "
    "data.shuffle_pool=100",
    "exports": f"{ARRAYS} exporter=[torch,onnx]",
    "two ranks": f"{ARRAYS} trainer.devices=2 scheduler=one_cycle",
}
BEFORE_TRAINING = 0.15
"""The share of the kills that come before the first step."""


def make_data() -> None:
    save_rows(rows=300)
    tables.write(Path("people.csv"), tables.people(600))
    shutil.copy(TESTS / "run/users_project.py", "mine.py")
    for index, picture in enumerate(np.random.default_rng(0).integers(256, size=(90, 12, 12))):
        (folder := Path("images", "abc"[index % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.astype(np.uint8)).save(folder / f"{index}.png")


class Scenario:
    def __init__(self, name: str) -> None:
        self.name = name
        self.whole = Path(name.replace(" ", "-"), "whole")
        began = time.monotonic()
        command = self._train(self.whole)
        command.wait_until((self.whole / "metrics.jsonl").exists)
        self.seconds_to_start = time.monotonic() - began
        assert command.wait() == 0, command.output
        self.seconds_after = time.monotonic() - began - self.seconds_to_start

    def kill_and_resume(self, folder: Path, moment: float) -> str:
        """Returns where the kill fell, which is `after the end` if it came too late."""
        command = self._train(folder)
        if moment < BEFORE_TRAINING:
            time.sleep(moment / BEFORE_TRAINING * self.seconds_to_start)
        else:
            command.wait_until((folder / "metrics.jsonl").exists)
            time.sleep((moment - BEFORE_TRAINING) / (1 - BEFORE_TRAINING) * self.seconds_after)
        family = []
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            family = psutil.Process(command.pid).children(recursive=True)
            command.send(signal.SIGKILL)
        place = "after the end" if command.wait() == 0 else _place(folder)
        _await_end(family)
        is_run = (folder / "result.json").exists()
        command = _start("resume", folder) if is_run else self._train(folder)
        assert command.wait() == 0, command.output
        self._compare(folder)
        return place

    def _train(self, folder: Path) -> Command:
        overrides = [*COMMON.split(), *SCENARIOS[self.name].split()]
        return _start("train", *overrides, f"hydra.run.dir={folder}")

    def _compare(self, folder: Path) -> None:
        assert_same_run(folder, self.whole)
        run, whole = pipeline.load(folder), pipeline.load(self.whole)
        assert run.result.exports == whole.result.exports
        for name, path in run.exports.get("final", {}).items():
            assert _answers(path) == _answers(whole.exports["final"][name])
        client = MlflowClient()
        info = client.get_run(run.run_id).info
        assert info.status == "FINISHED"
        namesakes = client.search_runs([info.experiment_id], f"run_name = '{folder.name}'")
        assert len(namesakes) == 1
        for key, points in whole.history.items():
            logged = client.get_metric_history(run.run_id, key)
            assert sorted((metric.step, metric.value) for metric in logged) == points


def _start(*words: object) -> Command:
    Path("output.txt").unlink(missing_ok=True)
    return Command(words, Path("output.txt").absolute(), {})


def _place(folder: Path) -> str:
    if not (folder / "result.json").exists():
        return "before the run existed"
    if (result := pipeline.load(folder).result).status == "finished":
        return "while delivering to MLflow"
    if result.stopped:
        return "while scoring or exporting"
    return "in training" if any(folder.glob("checkpoints/*.ckpt")) else "before a checkpoint"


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


def campaign(kills: int, seed: int, names: list[str]) -> Counter[str]:
    """In the current folder. Raises at the first difference; a kill that is too late is redrawn."""
    make_data()
    draw, places = random.Random(seed), Counter()
    scenarios = [Scenario(name) for name in names]
    attempts = 0
    while places.total() < kills:
        scenario, moment = scenarios[places.total() % len(scenarios)], draw.random()
        attempts += 1
        place = scenario.kill_and_resume(scenario.whole.with_name(f"cut-{attempts}"), moment)
        print(f"{attempts:>3}  {scenario.name:<15} at {moment:.2f}, {place}: the same", flush=True)
        places.update([place] if place != "after the end" else [])
    return places


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{project}/mlflow.db"
        found = campaign(options.kills, options.seed, options.only)
    print(f"\n{found.total()} kills, with no loss and no difference:")
    print("\n".join(f"{count:>4} {place}" for place, count in found.most_common()))
