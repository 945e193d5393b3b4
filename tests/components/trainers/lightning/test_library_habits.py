"""Habits of published Lightning libraries, each of which must work as it does in Lightning."""

import pytest
import torch
from side_by_side import assert_resumes, assert_same_weights, overrides, stock, train

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def test_a_metric_collection_trains_and_resumes_in_mid_epoch(theirs, cli):
    module, _ = stock(theirs, "Collecting", max_epochs=2)
    whole = train([*overrides("Collecting", max_epochs=2), "objective=train/loss"], saved_at=8)
    assert_same_weights(whole, module)
    assert_resumes(cli, whole, saved_at=8)


def test_a_hook_may_write_beside_the_logs_in_passes_that_are_only_ours(theirs):
    options = overrides("SavingPictures", check_val_every_n_epoch=3, num_sanity_val_steps=0)
    run = pipeline.train(options)  # The last weights and the test rows each get such a pass.
    assert "loss" in run.metrics["test"]
    (written,) = run.path.glob("lightning/**/epochs.txt")
    assert written.read_text() == "2\n"


def test_a_loader_may_read_a_module_that_a_function_makes(theirs):
    module, _ = stock(theirs, "make_net", "SizedByModule", max_epochs=1)
    run = pipeline.train(
        [*overrides("make_net", "SizedByModule", max_epochs=1), "objective=train/loss"]
    )
    assert_same_weights(run, module)


def test_a_predict_step_may_keep_dropout_on(theirs):
    run = pipeline.train(overrides("Sampling", max_epochs=1))
    assert len(run.predict(torch.zeros(2, 6))) == 2
