"""The process that gets the exports ready during training."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from stored_runs import array_run

from pipeline.components.export import ahead
from pipeline.components.export.standalone import OnnxModel
from pipeline.components.export.write import write_exports
from pipeline.core.processes import is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs a fork.")
LABELS = np.resize(["a", "b"], 30)


def export(run, exports):
    return write_exports(run.folder, run.config, run.schema, run.model, "final", exports.write)


def train_a_little(model):
    with torch.no_grad():
        for weights in model.parameters():
            weights.add_(torch.randn_like(weights))


def test_the_other_process_writes_the_weights_that_it_is_given(project, monkeypatch):
    run, x = array_run(LABELS, "model=linear", "exporter=[onnx]")
    with closing(ahead.ExportsAhead()) as exports:
        exports.fork(run.config, run.data, run.model)
        monkeypatch.setattr(ahead, "write_checked", None)  # So this process cannot.
        train_a_little(run.model)
        exports.convert(run.model)
        for changes_afterwards in (False, True):
            if changes_afterwards:
                train_a_little(run.model)
            assert export(run, exports) == ({"onnx": "export/final/model.onnx"}, {})
            written = OnnxModel(run.path / "export/final/model.onnx")({"input": x})
            np.testing.assert_allclose(written["logits"], run.outputs(x), atol=1e-5)


@pytest.mark.parametrize("fault", ["killed", pytest.param("wrong", marks=pytest.mark.slow)])
def test_this_process_takes_over_and_reports_its_own_errors(project, fault):
    run, _ = array_run(LABELS, "model=linear", "exporter=[onnx]")
    with closing(ahead.ExportsAhead()) as exports:
        exports.fork(run.config, run.data, run.model)
        if fault == "killed":
            os.kill(exports._child.pid, signal.SIGKILL)
            assert export(run, exports) == ({"onnx": "export/final/model.onnx"}, {})
        else:
            next(run.model.parameters()).data.fill_(torch.nan)
            assert "answers NaN" in export(run, exports)[1]["onnx"]
            assert not list(run.folder.exports.rglob("*"))


def command(*overrides):
    train = [sys.executable, "-m", "pipeline", "train", "model.hidden=[4]", "hydra.run.dir=run"]
    return psutil.Popen([*train, *overrides], stdout=subprocess.DEVNULL)


needs_two_cores = pytest.mark.skipif(ahead.allowed_cores() < 2, reason="It needs a spare core.")


@pytest.mark.slow
@needs_two_cores
def test_the_command_gives_the_files_that_a_later_export_gives(cli):
    assert command("trainer.max_steps=5").wait() == 0
    result = json.loads(Path("run/result.json").read_text())
    assert list(result["exports"]["final"]) == ["torch", "onnx", "mlflow"]
    assert result["run_id"]
    file, x = Path("run/export/final/model.onnx"), np.ones((2, 1, 8, 8), np.float32)
    before = OnnxModel(file)({"input": x})["logits"]
    assert cli("export", "run", "exporter=onnx").code == 0
    np.testing.assert_array_equal(OnnxModel(file)({"input": x})["logits"], before)


@pytest.mark.slow
@needs_two_cores
def test_a_killed_command_leaves_no_process(project):
    process = command("trainer.max_epochs=100000", "~monitor.early_stopping")
    deadline = time.monotonic() + 240
    while len(children := process.children()) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    process.kill()
    process.wait()
    assert len(children) == 2  # The sender, and the process for the exports.
    while any(is_running(child.pid) for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
