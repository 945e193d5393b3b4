"""What a release stored must go on opening.

Add a folder for a new format with store_fixtures.py; edit none.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pipeline

FORMATS = sorted(Path(__file__).parent.glob("format-?"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name, autouse=True)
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
    assert (outcome.code, "1 of 3 trial(s) to run" in outcome.out) == (0, True)
    # After three steps that is so, and nothing may say that the sweep was edited.
    loses = "warning: the winner does not beat the constant baseline on validation/loss.\n"
    assert outcome.err == loses
    assert cli("report", "sweep").code == 0


def assert_weights(run, expected):
    """Not bit for bit, since another processor may have computed the expected ones."""
    wanted = load_file(f"expected/{expected}.safetensors")
    found = load_file(f"{run}/model.safetensors")
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(("run", "rows"), [("image", "photos"), ("text", ["one tw", "thr"])])
def test_images_and_text_predict_as_they_did_and_train_on(cli, run, rows):
    answers, expected = pipeline.load(run).predict(rows), pd.read_csv(f"expected/{run}.csv")
    answers = pd.read_csv(io.StringIO(answers.to_csv(index=False)))
    pd.testing.assert_frame_equal(answers[expected.columns], expected, atol=1e-5)
    outcome = cli("resume", run, "trainer.max_steps=6")
    assert (outcome.code, outcome.err, "from step 3" in outcome.out) == (0, "", True)
    assert_weights(run, run)


def test_a_module_killed_in_mid_epoch_goes_on_with_its_own_optimizer(cli):
    assert len(pipeline.load("module").predict(np.zeros((3, 1, 8, 8)))) == 3
    outcome = cli("resume", "module")
    assert (outcome.code, "from step 16" in outcome.out) == (0, True), outcome
    assert_weights("module", "module")


def test_a_killed_search_goes_on(cli):
    outcome = cli("resume", "search")
    assert (outcome.code, outcome.err) == (0, "")
    assert [t["status"] for t in read_json("search/sweep.json")["trials"]] == ["finished"] * 3
    assert "from step 4" in Path("search/1/output.log").read_text()
    assert_weights("search/1", "search")
    assert len(pipeline.load("search").predict(np.zeros((3, 2)))) == 3


@pytest.mark.slow
def test_a_killed_comparison_goes_on_to_the_verdict_that_it_would_have_had(cli):
    outcome = cli("resume", "comparison")
    assert outcome.code == 0, outcome
    assert "from step 4" in Path("comparison/tuning/1/output.log").read_text()
    found = read_json("comparison/comparison.json")
    expected = read_json("expected/comparison-record.json")
    assert (found["status"], found["verdicts"]) == ("finished", expected["verdicts"])
    assert cli("report", "comparison").code == 0


@pytest.mark.tracked
def test_the_plugins_that_new_wrote_still_work(cli):
    stored = pipeline.load("scaffolded")
    assert len(stored.predict(np.zeros((3, 2)))) == 3
    outcome = cli("resume", "scaffolded", "trainer.max_steps=6")
    assert (outcome.code, outcome.err, "from step 4" in outcome.out) == (0, "", True)
    assert list(pipeline.load("scaffolded").exports["final"]) == ["my_exporter"]
    overrides = ["trainer=my_trainer", "data=my_data", "trainer.max_epochs=3", "exporter=[]"]
    losses = pipeline.train(overrides).history["validation/loss"]
    assert losses[-1][1] < losses[0][1]


SINCE_FORMAT_2 = pytest.mark.parametrize(
    "_stored", FORMATS[1:], ids=lambda path: path.name, indirect=True
)


@SINCE_FORMAT_2
@pytest.mark.parametrize(("sweep", "trials"), [("stacks", 2), ("folds", 3)])
def test_killed_stacks_and_folds_go_on(cli, sweep, trials):
    outcome = cli("resume", sweep)
    assert outcome.code == 0, outcome
    found = [trial["status"] for trial in read_json(f"{sweep}/sweep.json")["trials"]]
    assert found == ["finished"] * trials
    assert "from step" in Path(sweep, "1/output.log").read_text()
    assert_weights(f"{sweep}/1", sweep)


@SINCE_FORMAT_2
def test_several_targets_predict_as_they_did_and_a_reference_is_read_again(cli, monkeypatch):
    assert cli("predict", "targets", "people.csv", "-o", "answers.csv").code == 0
    answers, expected = pd.read_csv("answers.csv"), pd.read_csv("expected/targets.csv")
    pd.testing.assert_frame_equal(answers[expected.columns], expected, atol=1e-5)
    monkeypatch.setenv("PEOPLE", "people.csv")
    outcome = cli("resume", "targets", "trainer.max_steps=6")
    assert (outcome.code, "from step 3" in outcome.out) == (0, True), outcome
    assert_weights("targets", "targets")
