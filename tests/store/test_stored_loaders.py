"""A released warm start, stacked sweep and module with its own loaders go on as they began."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pipeline


@pytest.fixture(autouse=True)
def _stored(project):
    shutil.copytree(Path(__file__).with_name("format-2-loaders"), project, dirs_exist_ok=True)


def assert_ended_as(run, expected):
    """Not bit for bit, since another processor may have computed the expected values."""
    wanted = load_file(f"expected/{expected}.safetensors")
    torch.testing.assert_close(load_file(f"{run}/model.safetensors"), wanted, rtol=1e-4, atol=1e-6)
    found = pipeline.load(run).metrics
    for split, scores in json.loads(Path(f"expected/{expected}.json").read_text()).items():
        for name in ("loss", "rows"):
            assert found[split][name] == pytest.approx(scores[name], rel=1e-4)


def test_a_killed_warm_start_goes_on_with_the_splits_that_it_had(cli):
    outcome = cli("resume", "warm")
    assert (outcome.code, "from step 4" in outcome.out) == (0, True), outcome
    assert_ended_as("warm", "warm")


def test_a_finished_run_is_scored_on_the_splits_that_it_had(cli):
    assert f"{pipeline.load('parent').metrics['test']['loss']:.4f}" in cli("eval", "parent").out


def test_a_killed_stacked_sweep_goes_on(cli):
    outcome = cli("resume", "stacks")
    assert outcome.code == 0, outcome
    for trial in "01":
        assert "from step 4" in Path("stacks", trial, "output.log").read_text()
        assert_ended_as(f"stacks/{trial}", f"stacks-{trial}")


def test_a_module_killed_in_mid_epoch_goes_on_in_its_loaders_order(cli):
    outcome = cli("resume", "killed")
    assert (outcome.code, "from step 14" in outcome.out) == (0, True), outcome
    assert_ended_as("killed", "killed")


def test_a_finished_module_predicts_as_it_did_and_trains_on(cli):
    assert cli("predict", "finished", "rows.npy", "-o", "answers.csv").code == 0
    answers, expected = pd.read_csv("answers.csv"), pd.read_csv("expected/finished.csv")
    pd.testing.assert_frame_equal(answers[expected.columns], expected, atol=1e-5)
    outcome = cli("resume", "finished", "trainer.max_epochs=3")
    assert (outcome.code, "from step 20" in outcome.out) == (0, True), outcome
    assert_ended_as("finished", "killed")
