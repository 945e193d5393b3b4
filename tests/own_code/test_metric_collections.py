"""A module that groups its torchmetrics objects trains and resumes as it does in Lightning."""

import pytest
from side_by_side import assert_resumes, assert_same_weights, overrides, stock

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def test_a_metric_collection_trains_and_resumes_in_mid_epoch(theirs, cli):
    module, _ = stock(theirs, "Collecting")
    options = [*overrides("Collecting"), "objective=train/loss"]
    whole = pipeline.train(options)
    assert_same_weights(whole, module)
    assert_resumes(cli, options, whole, saved_at=8)
