import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from components.optim import plain
from repository import ROOT
from safetensors.torch import load_file

import pipeline

PLUGINS = ROOT / "plugins"
RUN_NUMBERS = itertools.count()
CRASH = """
import os
from pipeline import Monitor, MonitorSpec, hookimpl

class Crashing(Monitor):
    def on_step(self, report):
        if str(report.step) == os.environ.get("CRASH_AT"):
            raise OSError("the power went")

class Crash(MonitorSpec):
    def build(self, context):
        return Crashing()

@hookimpl
def pipeline_components():
    return {"crash": Crash}
"""


class Lab:
    """Runs of `plain.Net` on `plain.X`, in the order of `plain.batches`."""

    def __init__(self, cli, monkeypatch):
        self.cli, self.monkeypatch = cli, monkeypatch

    def overrides(self, given):
        self.path = Path(f"run{next(RUN_NUMBERS)}")
        settings = [
            *("data=arrays", "data.path=rows.npz", "data.standardize=false", "data.shuffle=false"),
            *(
                "data.test=0",
                "data.batch_size=16",
                "model=custom",
                "model._target_=components.optim.plain.Net",
            ),
            *("trainer.max_steps=8", "objective=train/loss", "monitor=crash", "exporter=[]"),
            "baseline=none",
            *("eval=validation", "tracking.log_every_n_steps=1", f"hydra.run.dir={self.path}"),
            *given,
        ]
        return list({text.partition("=")[0]: text for text in settings}.values())

    def train(self, *overrides):
        """The last weights."""
        pipeline.train(self.overrides(overrides))
        return load_file(self.path / "model.safetensors")

    def crash_and_resume(self, *overrides):
        """Fails at step 6, and goes on from step 4."""
        with self.monkeypatch.context() as patch:
            patch.setenv("CRASH_AT", "6")
            with pytest.raises(OSError, match="the power went"):
                self.train(*overrides, "checkpoint.every_n_steps=4")
        assert [file.name for file in self.path.glob("checkpoints/*")] == ["step-000000004.ckpt"]
        return self.resume()

    def resume(self, *overrides):
        outcome = self.cli("resume", self.path, *overrides)
        assert (outcome.code, outcome.err) == (0, "")
        return load_file(self.path / "model.safetensors")

    def history(self, key):
        return [value for _, value in pipeline.load(self.path).history[key]]

    def refusal(self, *overrides):
        with pytest.raises(pipeline.UserError) as refused:
            self.train(*overrides)
        assert not (self.path / "result.json").exists()
        return str(refused.value)


@pytest.fixture(scope="session")
def _lab_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    held = {"x_validation": plain.X[:9], "y_validation": plain.Y[:9]}
    np.savez(folder / "rows.npz", x=plain.X, y=plain.Y, w=plain.WEIGHTS, **held)
    (folder / "plugins").mkdir()
    (folder / "plugins/crash.py").write_text(CRASH)
    for name in ("lion.py", "sam.py", "sophia.py"):
        shutil.copy(PLUGINS / name, folder / "plugins")
    return folder


@pytest.fixture
def lab(_lab_folder, cli, monkeypatch):
    """The tests share one project, so that its plugins are loaded once."""
    monkeypatch.chdir(_lab_folder)
    return Lab(cli, monkeypatch)
