"""What an earlier release stored must go on opening. Add a folder for a new format; edit none."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import pipeline

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name, autouse=True)
def _stored(request, project):
    shutil.copytree(request.param, project, dirs_exist_ok=True)


def test_a_run_predicts_as_its_export_did_and_scores_as_before(cli):
    run, rows = pipeline.load("sweep"), pd.read_csv("people.csv", dtype=str)
    session = onnxruntime.InferenceSession(run.exports["final"]["onnx"])
    feeds = {
        column.name: rows[column.name].to_numpy("float32")
        if column.type == "tensor(float)"
        else rows[column.name].fillna("").to_numpy(object)
        for column in session.get_inputs()
    }
    (expected,) = session.run(["probabilities"], feeds)
    np.testing.assert_allclose(run.predict("people.csv").iloc[:, 1:], expected, atol=1e-5)
    assert f"{run.metrics['test']['loss']:.4f}" in cli("eval", "sweep").out


def test_a_checkpoint_resumes_and_a_sweep_goes_on(cli):
    assert "from step 3" in cli("resume", "sweep/0", "trainer.max_steps=5").out
    assert pipeline.load("sweep/0").steps == 5
    outcome = cli("resume", "sweep", "seed=0,1,2")
    assert (outcome.code, outcome.err, "1 of 3 trial(s) to run" in outcome.out) == (0, "", True)
    assert cli("report", "sweep").code == 0
